"""Terminal summary of a selection, with enough examples to check that it is plausible."""

from typing import Any

from lit_adapt.report.formatting import Table
from lit_adapt.report.render import print_lines, print_table

_MAX_TEXT_WIDTH = 140
_MAX_TOPICS = 8
_MAX_SOURCES = 20


def print_selection(selection: dict[str, Any]) -> None:
    """Print the topics, examples and counts of `selection`, the result of `lit_adapt.select`."""
    if topics := selection["topics"][:_MAX_TOPICS]:
        print_lines(["", "VAMPIRE's most coherent topics:", *(f"  - {topic}" for topic in topics)])
    for example in selection["examples"]:
        heading = f"For: {_shorten_text(example['query'])}" if example["query"] else "Top-ranked texts:"
        print_lines(["", heading, *(f"  - {_shorten_text(text)}" for text in example["picks"])])
    selected_count = selection["selected"]
    rows = [
        [file_name, f"{text_count:,}", f"{text_count / selected_count:.1%}"]
        for file_name, text_count in selection["sources"].items()
    ]
    print_table(Table("Selected texts by file", ["file", "texts", "fraction"], rows[:_MAX_SOURCES]))
    print_lines(
        [
            f"Excluded from the pool: {selection['duplicates']:,} duplicates, and "
            f"{selection['evaluation_texts_removed']:,} matches with evaluation or excluded text.",
            f"{selection['method']} selected {selected_count:,} of {selection['candidates']:,} texts "
            f"for {selection['queries']:,} task texts. They are in {selection['out']}",
        ]
    )


def _shorten_text(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _MAX_TEXT_WIDTH else f"{text[: _MAX_TEXT_WIDTH - 3]}..."
