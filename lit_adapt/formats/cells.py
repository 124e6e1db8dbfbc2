"""The record that every reader yields, column lookup by name, and conversion of cell values."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from lit_adapt.errors import UserError
from lit_adapt.formats.streams import is_valid_unicode

CONSTRUCTORS = "array|tensor|list|frozenset|set|c"
"""The names that NumPy, PyTorch, Python and R print before the parenthesis of a list."""
_NUMPY_BOOLEANS = {"np.True_": "True", "np.False_": "False"}
_TOKEN = re.compile(
    rf"""(?P<ignored>\s+|,\s*(?:dtype|device)=(?:'[^']*'|[\w.]+))
      | (?P<opening>(?:(?:np\.\w+|{CONSTRUCTORS})?\(|[\[{{]))
      | (?P<closing>[)\]}}])
      | (?P<separator>[,:])
      | (?P<scalar>u?'(?:[^'\\]++|\\.)*+'|u?"(?:[^"\\]++|\\.)*+"|[^\s,:()\[\]{{}}]+|.)""",
    re.VERBOSE | re.DOTALL,
)


class Record(NamedTuple):
    """One row of a file of any format."""

    line: int
    """The 1-based line number, or the row number in a format without lines. See `records.format_location`."""
    cells: dict[str, Any]
    """All cells of the row, by column name."""
    values: tuple[Any, ...]
    """The requested columns, as text. In the label column a list is a tuple of texts and an object a dict."""


def are_positions(columns: Sequence[str]) -> bool:
    """Return whether `columns` are 0-based column indices rather than names."""
    return bool(columns) and all(column.isdecimal() and len(column) < 10 for column in columns)


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded and in NFC, without surrounding whitespace."""
    # In concatenated files, each file's BOM precedes its header.
    return unicodedata.normalize("NFC", name).lstrip("\ufeff").strip().casefold()


def format_column_names(names: Sequence[str]) -> str:
    """Return the first 20 `names`, quoted and truncated, for an error message."""
    return ", ".join(repr(name[:40]) for name in names[:20])


def find_columns(column: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the `names` that equal `column` exactly or, failing that, when normalized."""
    if exact_matches := [index for index, name in enumerate(names) if name == column]:
        return exact_matches
    normalized = normalize_column_name(column)
    return [index for index, name in enumerate(names) if normalize_column_name(name) == normalized]


def find_column(column: str, names: Sequence[str], location: str, setting: str) -> int:
    """Return the index of `column` in `names`.

    Raises UserError, naming `location` and the `setting` to change, unless exactly one name matches.
    """
    if len(indices := find_columns(column, names)) == 1:
        return indices[0]
    formatted_names = format_column_names(names)
    if indices:
        raise UserError(
            f"{location} has two columns named {column!r}, among {formatted_names}. "
            f"Rename one, or give its exact name in {setting}."
        )
    raise UserError(
        f"{location} has no column {column!r}; it has {formatted_names}. Name the right one with {setting}."
    )


def extract_values(
    cells: dict[str, Any], columns: Sequence[str], setting: str, label_column: str | None
) -> tuple[Any, ...]:
    """Return `Record.values` for the `cells` of a JSON or Arrow row: `columns`, or else every string.

    Only `label_column` may hold a list or an object. The caller prefixes an error with the row's location.
    """
    values: list[Any] = [] if columns else list(_iterate_strings(cells))
    for column in columns:
        if not isinstance(value := cells.get(column), str):
            if column not in cells:
                names = list(cells)
                value = cells[names[find_column(column, names, "", setting)]]
            if column == label_column and isinstance(value, list):
                value = tuple(_convert_to_text(label, column) for label in value)
            elif not (column == label_column and isinstance(value, dict)):
                value = _convert_to_text(value, column)
        values.append(value)
    for value in values:
        if not is_valid_unicode(value if isinstance(value, str) else "".join(value)):
            raise UserError(": contains a lone surrogate (an unpaired \\ud800-\\udfff escape). Remove it.")
    return tuple(values)


def _iterate_strings(value: Any) -> Iterator[str]:
    """Yield the strings in `value`, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for nested_value in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(nested_value)


def _convert_to_text(value: Any, column: str) -> str:
    """Return the scalar `value` as text. Raise UserError, naming `column`, for any other value."""
    if value is None or value != value:  # pandas writes NaN for a missing value
        raise UserError(f": {column!r} has no value. Fill it in or remove the row.")
    if isinstance(value, list | dict):
        raise UserError(f": {column!r} holds several values. Give one text or number.")
    if isinstance(value, bytes):
        raise UserError(f": {column!r} holds bytes. Save it as text.")
    return format_scalar(value)


def format_scalar(value: Any) -> str:
    """Return `value` as the same text in every format: 1.0 is `1`, and a boolean is `true` or `false`."""
    if isinstance(value, bool):
        return json.dumps(value)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def parse_list_cell(text: str) -> Any:
    """Parse `text` as JSON, or as Python or NumPy prints a value. Tuples, sets and arrays become lists.

    Raises ValueError for any other text, and for an array that NumPy has abbreviated with `...`.
    """
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        return json.loads(json.dumps(ast.literal_eval(_to_python_literal(text)), default=_convert_set))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise ValueError(f"{text[:40]!r} is not a list in JSON, Python or NumPy notation") from None


def _to_python_literal(text: str) -> str:
    """Return `text` without NumPy's constructor names, and with the commas that NumPy omits."""
    tokens = []
    follows_value = False
    for match in _TOKEN.finditer(text):
        if (kind := match.lastgroup) == "ignored":
            continue
        if follows_value and kind in ("opening", "scalar"):
            tokens.append(",")
        tokens.append(match[0][-1] if kind == "opening" else _NUMPY_BOOLEANS.get(match[0], match[0]))
        follows_value = kind in ("closing", "scalar")
    return "".join(tokens)


def _convert_set(value: Any) -> list[Any]:
    """Return a set as a list. Raise TypeError for any other value that JSON lacks, such as NumPy's `...`."""
    if not isinstance(value, set):
        raise TypeError
    return sorted(value)
