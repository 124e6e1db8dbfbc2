"""Parsing of multi-label cells: a list, an object of flags, or names with a separator."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lit_adapt.errors import UserError
from lit_adapt.formats.cells import CONSTRUCTORS, format_scalar, parse_list_cell
from lit_adapt.formats.records import format_location
from lit_adapt.formats.streams import is_valid_unicode

_SEPARATORS = "|;,\n\uff0c\uff1b\u3001\u060c\u061b"  # with Chinese, Japanese and Arabic commas and semicolons
_AMBIGUOUS_SEPARATORS = "#/+&~\t "
"""Separators that also occur inside labels. doccano's CSV export uses `#`."""
_FLAGS = {"1": True, "true": True, "0": False, "false": False}
_INTEGRAL_FLOAT = re.compile(r"([-+\u2212]?\d++)\.0*", re.ASCII)
_NUMBER_SEQUENCE = re.compile(r"(?:\s*+(?:\d++\.?\d*+|True|False)(?!\S))*+\s*+")
_BRACKETED = re.compile(rf"(?:{CONSTRUCTORS})?\(.*\)|\[.*\]|\{{.*\}}", re.DOTALL)


class LabelCell(NamedTuple):
    """The label value of the record at `line` of `path`."""

    path: Path
    line: int
    value: Any
    """A text, a tuple of them from a JSON list or from several columns, or a JSON object."""

    def make_error(self, message: str) -> UserError:
        """Return an error with `message`, prefixed by the cell's location."""
        return UserError(f"{format_location(self.path, self.line)}: {message}")


def normalize_label(label: str) -> str:
    """Return `label` in NFC, without surrounding whitespace."""
    return unicodedata.normalize("NFC", label.strip())


def _remove_zero_fraction(name: str) -> str:
    """Return `1` for `1.0` and `1.`, as spreadsheets and NumPy write it, and any other `name` unchanged."""
    return match[1] if (match := _INTEGRAL_FLOAT.fullmatch(name)) else name


def _parse_flag(value: Any) -> bool | None:
    return _FLAGS.get(_remove_zero_fraction(str(value).strip().lower()))


def select_flagged(cell: LabelCell, names: Sequence[str], values: Sequence[Any]) -> tuple[str, ...]:
    """Return the `names` whose entry in `values` is 1 or true. Errors refer to `cell`."""
    flags = list(map(_parse_flag, values))
    if None in flags:
        index = flags.index(None)
        raise cell.make_error(f"{names[index]!r} is {str(values[index])[:40]!r}. Give 0 or 1.")
    return tuple(sorted(normalize_label(name) for name, flag in zip(names, flags, strict=True) if flag))


def parse_label_list(cell: LabelCell) -> tuple[str, ...]:
    """Return the labels of a `cell` that holds a list, spaCy's `cats` or Label Studio's `choices`."""
    if isinstance(value := cell.value, tuple):
        return value
    try:
        value = parse_list_cell(value) if isinstance(value, str) else value
    except ValueError:
        value = None
    if isinstance(value, dict):
        choices = value.get("choices")
        value = (
            choices if isinstance(choices, list) else list(select_flagged(cell, [*value], [*value.values()]))
        )
    if isinstance(value, list) and all(isinstance(label, str | int | float) for label in value):
        labels = tuple(map(format_scalar, value))
        if all(map(is_valid_unicode, labels)):
            return labels
    raise cell.make_error(f'{str(cell.value)[:40]!r} is not a list of labels. Write ["a", "b"], or a|b.')


def _unpack_cell(cell: LabelCell) -> str | tuple[str, ...]:
    """Return the labels of `cell`, or its text if that has yet to be split at a separator."""
    if not isinstance(cell.value, str):
        return parse_label_list(cell)
    if (text := cell.value.strip()) in ("()", "set()", "frozenset()", "character(0)"):
        return ()
    if not _BRACKETED.fullmatch(text):
        return text
    if re.search(r"""['"]|^\w|array\(|np\.\w|[\d.]e[-+]\d|\s\.\.\.\s""", text):
        return parse_label_list(cell)
    # Unquoted items, as in a Postgres array or any list of numbers. `(other)` is one label.
    content = text[1:-1]
    if text[0] == "(" and "," not in text:
        return text
    return tuple(content.split()) if _NUMBER_SEQUENCE.fullmatch(content) else content


def _find_separator(path: Path, texts: set[str]) -> str:
    """Return the separator of the label `texts`. Raise UserError if there are two candidates."""
    joined_text = "".join(texts)
    if len(matches := [candidate for candidate in _SEPARATORS if candidate in joined_text]) > 1:
        raise UserError(
            f"{path} has both {matches[0]!r} and {matches[1]!r} in its labels. "
            "Name the one that separates them with task.separator=."
        )
    if not matches and all(map(_NUMBER_SEQUENCE.fullmatch, texts)):
        return " "
    separator = matches[0] if matches else "|"
    names = {name.strip() for text in texts for name in text.split(separator)}
    for candidate in "#" if matches else _AMBIGUOUS_SEPARATORS:
        for name in sorted(names):
            labels = [label.strip() for label in name.split(candidate)]
            if (
                len(labels) > 1
                and all(labels)
                and (names.intersection(labels) or (candidate == "#" and not matches))
            ):
                raise UserError(
                    f"{path}: {name[:60]!r} may be one label or several. If {candidate!r} separates labels, "
                    f"set task.separator to {candidate!r}. If it is part of a label, set it to {separator!r}."
                )
    return separator


def read_label_sets(cells: Sequence[LabelCell], separator: str | None) -> list[tuple[str, ...]]:
    """Return the sorted labels of each of `cells`. With no `separator`, it is inferred."""
    unpacked_cells = list(map(_unpack_cell, cells))
    separator = separator or _find_separator(
        cells[0].path, {text for text in unpacked_cells if isinstance(text, str)}
    )
    rows = [
        [
            _remove_zero_fraction(name)
            for raw_label in (
                unpacked_cell.split(separator) if isinstance(unpacked_cell, str) else unpacked_cell
            )
            if (name := normalize_label(raw_label))
        ]
        for unpacked_cell in unpacked_cells
    ]
    for cell, row in zip(cells, rows, strict=True):
        if any(re.fullmatch(r"0?\.\d+", name) for name in row):
            raise cell.make_error("the labels are fractions. Give their names, or 0 or 1 for each.")
    return [tuple(sorted(set(row))) for row in _decode_multi_hot(cells, rows)]


def _decode_multi_hot(cells: Sequence[LabelCell], rows: list[list[str]]) -> list[list[str]]:
    """Return `rows` as label indices if they are multi-hot vectors: [0, 1, 1] means the labels 1 and 2."""
    flags = [list(map(_parse_flag, row)) for row in rows]
    widths = Counter(len(row) for row in rows if row)
    is_multi_hot = any(len(set(row)) < len(row) for row in flags) or set(widths) == {2}
    if any(None in row for row in flags):
        if len(widths) == 1 and min(widths) > 2 and len(names := sorted(set().union(*rows))) == 2:
            raise cells[0].make_error(
                f"each list holds the flags {names[0]!r} and {names[1]!r}. Write them as 0 and 1."
            )
        return rows
    if not is_multi_hot:
        return rows
    width = widths.most_common(1)[0][0]
    for cell, row in zip(cells, rows, strict=True):
        if len(row) not in (0, width):
            raise cell.make_error(
                f"{len(row)} flags, where other rows have {width}. Give one for each label."
            )
    return [[str(index) for index, flag in enumerate(row) if flag] for row in flags]
