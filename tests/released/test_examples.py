"""The commands and the Python code in the documentation of release 0.1.0 still run."""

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

from .workspace import read_pins

pytestmark = pytest.mark.slow

RELEASED_BLOCKS = {
    page: {language: ["\n".join([*lines, ""]) for lines in blocks] for language, blocks in languages.items()}
    for page, languages in read_pins("examples").items()
}
CURRENT_BLOCKS = {page: find_code_blocks(text) for page, text in read_documentation(ROOT).items()}


def skip_if_still_documented(page, *languages):
    current_blocks = CURRENT_BLOCKS.get(page, {})
    if all(current_blocks.get(language) == RELEASED_BLOCKS[page].get(language) for language in languages):
        pytest.skip("the current page has the same examples, which integration/test_docs.py runs")


@pytest.mark.parametrize(
    "page",
    [page for page, blocks in RELEASED_BLOCKS.items() if "lit-adapt " in "".join(blocks.get("sh", []))],
)
def test_released_commands_run(page, example_directory, run_cli):
    skip_if_still_documented(page, "sh", "yaml")

    run_command_examples(RELEASED_BLOCKS[page], run_cli)


def test_released_python_examples_run(example_directory, monkeypatch, capsys):
    skip_if_still_documented("python", "python")

    run_python_examples(RELEASED_BLOCKS["python"], monkeypatch)

    assert re.search(r"\[\{'label': '(World|Sports|Business|Sci/Tech)'", capsys.readouterr().out)
    assert Path("adapted/model.safetensors").exists()
