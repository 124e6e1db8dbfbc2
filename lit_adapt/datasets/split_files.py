"""Reading a labelled file as a split, and detection of rows that are not examples."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from lit_adapt.datasets.split import Split
from lit_adapt.datasets.targets import check_label_names, check_single_labels, read_targets
from lit_adapt.errors import UserError
from lit_adapt.formats import limits
from lit_adapt.formats.label_sets import LabelCell, select_flagged
from lit_adapt.formats.records import format_location, read_records
from lit_adapt.formats.spans.files import read_span_rows
from lit_adapt.formats.spans.records import SpanOptions

_LABEL_HEADERS = ("label", "tag", "target", "summary", "translation", "output", "reference", "tgt")
_TOTALS_CAPTION = re.compile(r"\s*((grand )?totals?|sum|average|mean):?\s*", re.IGNORECASE)


def read_split(
    path: Path,
    text_columns: Sequence[str],
    label_column: str,
    task_type: str = "classification",
    *,
    label_columns: Sequence[str] = (),
    separator: str | None = None,
    declared_labels: Sequence[str] = (),
) -> Split:
    """Read the labelled file `path`, with its texts in NFC. The other arguments are settings of `TaskConfig`.

    Raises UserError, with the location, for the first invalid row.
    """
    columns = [*text_columns, *(label_columns or [label_column])]
    text_count = len(text_columns)
    texts = []
    cells = []
    for line, _, values in read_records(
        path, columns, "task.text= or task.label=", label_column=label_column, all_columns=False
    ):
        texts.append(tuple(unicodedata.normalize("NFC", text) for text in values[:text_count]))
        cells.append(LabelCell(path, line, values[text_count:] if label_columns else values[text_count]))
    if not cells:
        raise UserError(f"{path} is empty: it has no labelled rows. Give a file with texts and labels.")
    labels = (
        [select_flagged(cell, label_columns, cell.value) for cell in cells]
        if label_columns
        else read_targets(task_type, cells, separator)
    )
    if not all(any(map(str.strip, column)) for column in zip(*texts, strict=True)):
        raise UserError(f"{path}: every text is empty in a column. Name the right one with task.text=.")
    split = Split(path, texts, labels, [cell.line for cell in cells], task_type)
    if label_column.isdecimal():
        _check_no_header_row(split, cells[0])
    _check_no_summary_rows(split)
    if not label_columns:
        check_label_names(cells, split.class_names, declared_labels)
    if task_type == "classification" and not declared_labels:
        check_single_labels(cells, split.labels)
    _check_label_count(split)
    return split


def read_span_split(path: Path, options: SpanOptions, task_type: str) -> Split:
    """Read the span file `path` with `options`. Raise UserError unless its rows are of `task_type`."""
    rows = read_span_rows(path, options)
    if rows[0].type != task_type:
        raise UserError(f"{path} holds {rows[0].type} rows, and task.type is {task_type}. Give another file.")
    split = Split(
        path,
        texts=[row.texts for row in rows],
        labels=[row.spans for row in rows],
        line_numbers=[row.line for row in rows],
        type=task_type,
        descriptions=dict(query for row in rows for query in row.queries),
    )
    _check_label_count(split)
    return split


def _check_no_header_row(split: Split, first_cell: LabelCell) -> None:
    """Raise UserError if the first row of `split`, read by column positions, is probably a header."""
    first_label = split.labels[0]
    if split.labels.count(first_label) > 1:
        return
    is_column_name = str(first_cell.value).strip().lower().removesuffix("s") in _LABEL_HEADERS
    if is_column_name and all(len(text.split()) <= 2 for text in split.texts[0]):
        raise UserError(
            f"{format_location(split.path, first_cell.line)} looks like a header. "
            "Give column names instead of positions."
        )
    if split.type == "classification" and len(split) > 10 and [*Counter(split.labels).values()].count(1) == 1:
        raise UserError(
            f"{format_location(split.path, first_cell.line)} looks like a header: no other row has the label "
            f"{first_label!r}. Give column names instead of positions, or move the row down if it is "
            "an example."
        )


def _check_no_summary_rows(split: Split) -> None:
    """Raise UserError if `split` has numeric labels, and starts with a row of units or ends with totals."""
    is_regression = split.type == "regression"
    if not (is_regression or str(split.labels[len(split) // 2]).lstrip("-").isdecimal()):
        return
    for index, content in ((0, "units"), (-1, "totals")):
        texts = split.texts[index]
        has_caption = content == "totals" and any(map(_TOTALS_CAPTION.fullmatch, texts))
        is_blank = not "".join(texts).strip()
        if (is_blank or has_caption) and (is_regression or split.labels.count(split.labels[index]) == 1):
            raise UserError(
                f"{format_location(split.path, split.line_numbers[index])} looks like a row of {content}. "
                "Remove it, or move it among the others if it is an example."
            )


def _check_label_count(split: Split) -> None:
    if (label_count := len({name for names in split.class_names for name in names})) > limits.MAX_LABELS:
        raise UserError(
            f"{split.path} has {label_count:,} different labels, over the limit of {limits.MAX_LABELS:,}. "
            "Check that task.label= names the right column."
        )
