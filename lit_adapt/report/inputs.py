"""The terminal output of `lit-adapt inspect`."""

import json
from typing import Any

from lit_adapt.report.formatting import Table
from lit_adapt.report.render import print_lines, print_table

_MAX_PREVIEW_LENGTH = 100


def print_inputs(inputs: dict[str, dict[str, Any]]) -> None:
    """Print each split and corpus in `inputs`, as `inspect_inputs` returns them, and the label counts."""
    splits = {name: entry for name, entry in inputs.items() if "labels" in entry}
    for name, entry in inputs.items():
        print_lines(_format_split(name, entry) if name in splits else _format_corpus(name, entry))
    if labels := sorted({label for split in splits.values() for label in split["labels"]}):
        rows = [
            [label, *(f"{split['labels'].get(label, 0):,}" for split in splits.values())] for label in labels
        ]
        print_table(Table("Rows per label", ["label", *splits], rows))


def _format_corpus(name: str, corpus: dict[str, Any]) -> list[str]:
    return [
        f"{name}: {corpus['rows']:,} texts in {', '.join(corpus['files'])}",
        f"  matches with evaluation or excluded text: {corpus['evaluation_texts']:,}",
    ]


def _format_split(name: str, split: dict[str, Any]) -> list[str]:
    word_counts = split["words"]
    label = split["first"]["label"]
    formatted_label = label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)
    preview = " | ".join(text[:_MAX_PREVIEW_LENGTH] for text in split["first"]["text"])
    overlaps = "".join(
        f", {overlap_count:,} also in {other_split}"
        for other_split, overlap_count in split["also_in"].items()
    )
    return [
        f"{name}: {split['rows']:,} rows in {split['file']}",
        f"  columns: {', '.join(split['columns'])}",
        f"  words per row: {word_counts['min']} to {word_counts['max']}, median {word_counts['median']:g}",
        f"  texts: {split['repeated']:,} repeated{overlaps}",
        f"  first row: {preview} -> {formatted_label[:_MAX_PREVIEW_LENGTH]}",
    ]
