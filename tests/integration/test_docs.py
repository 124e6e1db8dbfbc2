"""The examples in the README and the manual run."""

import re
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.support.examples import (
    find_code_blocks,
    read_documentation,
    run_command_examples,
    run_python_examples,
)

BLOCKS = {page: find_code_blocks(text) for page, text in read_documentation(ROOT).items()}


@pytest.mark.parametrize(
    "page", [page for page in BLOCKS if "lit-adapt " in "".join(BLOCKS[page].get("sh", []))]
)
def test_commands_run(page, example_directory, run_cli):
    Path("benchmarks").symlink_to(ROOT / "benchmarks")

    run_command_examples(BLOCKS[page], run_cli)


def test_python_examples_run(example_directory, monkeypatch, capsys):
    run_python_examples(BLOCKS["python"], monkeypatch)

    assert re.search(r"\[\{'label': '(World|Sports|Business|Sci/Tech)'", capsys.readouterr().out)
    assert Path("adapted/model.safetensors").exists()
