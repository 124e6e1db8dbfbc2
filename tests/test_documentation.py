"""The README and the manual are consistent with the code. integration/test_docs.py runs their examples."""

import re
import runpy
from pathlib import Path

import pytest
import yaml

from lit_adapt.config.loader import load_config
from tests.conftest import ROOT
from tests.support.examples import find_code_blocks, read_documentation, split_commands

PAGES = read_documentation(ROOT)
OTHER_PROGRAMS = ("cd", "git", "hf", "pip", "shuf", "wandb")


def test_the_settings_reference_is_that_of_the_dataclasses():
    assert runpy.run_path(str(ROOT / "docs" / "make_settings.py"))["render_page"]() == PAGES["settings"], (
        "run make docs"
    )


@pytest.mark.parametrize("page", PAGES)
def test_links_point_to_existing_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        assert (ROOT / ("" if page == "README" else "docs") / path).exists(), path
        headings = re.findall(r"^#+ (.*)", PAGES.get(Path(path).stem or page, ""), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert anchor in ("", *anchors), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_commands_name_existing_scripts_and_make_targets(page):
    make_targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for program, *arguments in split_commands(find_code_blocks(PAGES[page]).get("sh", [])):
        if program == "python":
            assert (ROOT / arguments[0]).is_file()
        elif program == "make":
            assert arguments[0] in make_targets
        else:
            assert program in ("lit-adapt", *OTHER_PROGRAMS)


def test_the_pattern_example_is_valid_settings():
    blocks = find_code_blocks(PAGES["few-shot"])["yaml"]
    example = next(block for block in blocks if block.startswith("patterns:"))

    assert load_config(None, {"steps.pet": yaml.load(example, yaml.BaseLoader)}).steps["pet"].patterns
