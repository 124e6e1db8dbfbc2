"""Conversion of label cells to targets, for each task type.

A target is a label's name, a tuple of names (`multilabel`), a number (`regression`), or a tuple of
reference texts (`seq2seq`).
"""

import math
import re
import sys
from collections.abc import Sequence
from typing import Any

from lit_adapt.formats.label_sets import LabelCell, normalize_label, parse_label_list, read_label_sets

_INTEGER = re.compile(r"([-+\u2212]?)(\d++)(?:\.0+)?", re.ASCII)
# `None` is case-sensitive, because `none` and `NONE` are common class names.
_MISSING_VALUE = re.compile(r"(?i:n/?a|n\.a\.|nan|null|[<(](?:na|null)[>)])|None|NaT|\\N")
_SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"}
_NUMBER = re.compile(r"[+-]?(\d++\.?\d*+|\.\d++)([eE][+-]?\d++)?", re.ASCII)
_QUOTED_LIST = re.compile(r"""\s*(?:\[\s*\]|[\[{(]\s*['"].*[\]})])\s*""", re.DOTALL)


def read_targets(task_type: str, cells: Sequence[LabelCell], separator: str | None) -> list[Any]:
    """Return the target of each of `cells` for `task_type`. `separator` splits a multi-label cell."""
    if task_type == "multilabel":
        return read_label_sets(cells, separator)
    if task_type == "classification":
        return _parse_class_labels(cells)
    return list(map(_parse_number if task_type == "regression" else _parse_references, cells))


def canonicalize_label(label: str) -> str:
    """Return one notation for an integer or boolean `label`, whichever format wrote it."""
    if match := _INTEGER.fullmatch(label):
        return ("-" if match[1] in ("-", "\u2212") else "") + match[2]
    return label.lower() if label.lower() in ("true", "false") else label


def parse_single_label(cell: LabelCell) -> str:
    """Return the label of `cell`. Raise UserError if it has none or several."""
    is_text = isinstance(cell.value, str) and not _QUOTED_LIST.fullmatch(cell.value)
    if len(labels := (cell.value,) if is_text else parse_label_list(cell)) > 1:
        raise cell.make_error("the label holds several values. Give one, or set task.type=multilabel.")
    if not (label := normalize_label("".join(labels))):
        raise cell.make_error("the label is empty. Fill it in or remove the row.")
    if label in _SPREADSHEET_ERRORS:
        raise cell.make_error(f"the label is a spreadsheet's error, {label}. Fill it in or remove the row.")
    return label


def _parse_class_labels(cells: Sequence[LabelCell]) -> list[str]:
    """Return the label of each of `cells`.

    If all are integers, `1.0` and `+1` become `1`. Among other labels they may be codes, and are unchanged.
    """
    labels = list(map(parse_single_label, cells))
    distinct_labels = set(labels)
    if not all(map(_INTEGER.fullmatch, distinct_labels)):
        return list(map(sys.intern, labels))
    canonical_labels = {label: canonicalize_label(label) for label in distinct_labels}
    return [canonical_labels[label] for label in labels]


def _parse_number(cell: LabelCell) -> float:
    text = parse_single_label(cell).replace("\u2212", "-")
    if not _NUMBER.fullmatch(text) or not math.isfinite(value := float(text)):
        raise cell.make_error(f"{text[:40]!r} is not a number. Write it as in 1234.5, with no comma or unit.")
    return value


def _parse_references(cell: LabelCell) -> tuple[str, ...]:
    if isinstance(cell.value, dict):
        raise cell.make_error("the target is a JSON object. Give a text, or a list of texts.")
    values = cell.value if isinstance(cell.value, tuple) else (cell.value,)
    if not (texts := tuple(filter(None, map(normalize_label, values)))):
        raise cell.make_error("the target text is empty. Fill it in or remove the row.")
    return texts


def check_label_names(
    cells: Sequence[LabelCell], rows: Sequence[tuple[str, ...]], declared_labels: Sequence[str]
) -> None:
    """Raise UserError if a label of `rows` is not in `declared_labels` or, with none, means "no value"."""
    declared_names = {canonicalize_label(normalize_label(label)) for label in declared_labels}
    names = set().union(*rows)
    if declared_names:
        invalid_names = {name for name in names if canonicalize_label(name) not in declared_names}
    else:
        invalid_names = {
            name for name in names if _MISSING_VALUE.fullmatch(name) or name in _SPREADSHEET_ERRORS
        }
    for cell, row in zip(cells, rows, strict=True) if invalid_names else ():
        if name := min(invalid_names.intersection(row), default=None):
            if declared_names:
                raise cell.make_error(
                    f"label {name[:100]!r} is not in task.labels. Correct it, or add it there."
                )
            raise cell.make_error(
                f"the label is missing: {name!r} denotes no value. Fill it in or remove the row. If it is a "
                f"real label, list all labels, as in 'task.labels=[\"{name}\",...]'."
            )


def check_single_labels(cells: Sequence[LabelCell], labels: Sequence[str]) -> None:
    """Raise UserError if one of `labels` joins another with more, as doccano exports multiple labels."""
    names = set(labels)
    for name in sorted(names):
        # A class name often has a comma, so that counts only if every item is a class.
        delimited_labels = re.split(r"\s*[#|;]\s*", name)
        comma_separated_labels = re.split(r"\s*,\s*", name)
        if (len(delimited_labels) > 1 and all(delimited_labels) and names.intersection(delimited_labels)) or (
            len(comma_separated_labels) > 1 and names >= {*comma_separated_labels}
        ):
            raise cells[labels.index(name)].make_error(
                f"{name[:100]!r} joins several labels. Set task.type=multilabel or, if it is one class, "
                "list all classes in task.labels."
            )
