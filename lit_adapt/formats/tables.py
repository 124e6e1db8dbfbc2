"""Header detection and row validation, shared by delimited files and worksheets."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice
from pathlib import Path
from typing import NamedTuple

from lit_adapt.errors import UserError
from lit_adapt.formats.cells import (
    Record,
    are_positions,
    find_column,
    find_columns,
    format_column_names,
    normalize_column_name,
)

Rows = Iterable[tuple[int, list[str]]]
"""The line or row number and the cells of each row that is not blank."""

_HEADER_SEARCH_ROWS = 50
_MAX_FULL_TITLE_ROWS = 3
_DATA_CELL = re.compile(r"[\d.,-]+|.{60,}", re.DOTALL)
"""A number or a sentence, which a header would not contain."""


class Header(NamedTuple):
    """The column names of a table."""

    line: int
    """The line or row number of the header, or 0 if the file has none."""
    names: list[str]


def find_header(rows: Rows, columns: Sequence[str]) -> Header | None:
    """Return the first of `rows` that names all `columns`. For positions, the first row gives the width."""
    rows = islice(rows, _HEADER_SEARCH_ROWS)
    max_filled_count = 0
    for line, row in rows:
        if are_positions(columns):
            return Header(0, [str(position) for position in range(len(row))])
        filled_count = _count_filled_cells(row)
        # Below an equally full row, a row with numbers or sentences is data, even if it has a column name.
        if _has_columns(row, columns) and not (1 < filled_count <= max_filled_count and _has_data(row)):
            if filled_count < len(row) or filled_count == 1:  # it may be a caption over groups of columns
                next_line, next_row = next(rows, (0, []))
                has_more_cells = _count_filled_cells(next_row) > filled_count
                if has_more_cells and _has_columns(next_row, columns) and not _has_data(next_row):
                    return Header(next_line, next_row)
            return Header(line, row)
        max_filled_count = max(max_filled_count, filled_count)
    return None


def _count_filled_cells(row: list[str]) -> int:
    return sum(map(bool, row))


def _has_columns(row: list[str], columns: Sequence[str]) -> bool:
    return all(find_columns(column, row) for column in columns)


def _has_data(row: list[str]) -> bool:
    return any(map(_DATA_CELL.fullmatch, row))


def make_missing_header_error(path: Path, rows: Rows, columns: Sequence[str], setting: str) -> UserError:
    """Return the error for `rows` in which no header has `columns`. It lists the most probable header."""

    def score_header(row: list[str]) -> tuple[int, int]:
        match_count = sum(bool(find_columns(column, row)) for column in columns)
        return match_count % len(columns), min(2, _count_filled_cells(row))

    if not (candidates := [row for _, row in islice(rows, _HEADER_SEARCH_ROWS)]):
        return UserError(f"{path} is empty. Give a file with at least one row.")
    names = max(candidates, key=score_header)
    missing_columns = " or ".join(repr(column) for column in columns if not find_columns(column, names))
    return UserError(
        f"{path} has no column {missing_columns}; it has {format_column_names(names)}. "
        f"Name the right one with {setting}, or give 0-based positions if there is no header."
    )


def _find_positions(path: Path, header: Header, columns: Sequence[str], setting: str) -> list[int]:
    """Return the index in `header` of each of `columns`, which are names or, without a header, positions."""
    if header.line:
        return [find_column(column, header.names, str(path), setting) for column in columns]
    positions = list(map(int, columns))
    if max(positions) >= len(header.names):
        raise UserError(
            f"{path} has {len(header.names)} columns, so none at position {max(positions)}. Change {setting}."
        )
    return positions


def parse_table(
    path: Path, rows: Rows, header: Header, columns: Sequence[str], setting: str, width_hint: str | None
) -> Iterator[Record]:
    """Yield a record with `columns` for each of `rows` below `header`.

    `width_hint` ends the error for a row with the wrong number of cells. It is None for a worksheet, whose
    rows may have any width.
    """
    names = header.names
    width = len(names)
    unit = "line" if width_hint else "row"
    positions = _find_positions(path, header, columns, setting)
    keys = _make_unique_keys(names)
    normalized_names = list(map(normalize_column_name, names))
    requested_names = [normalized_names[position] for position in positions]
    max_name_length = 2 * len(requested_names[-1]) + 20  # a longer cell skips the header comparison
    misplaced_header_message = (
        f"{path} has rows of data above its header, {unit} {header.line}. Put the header first."
    )
    labels_above_header: list[str] = []
    for line, row in rows:
        if line <= header.line:
            is_full = len(row) > max(1, *positions) and _count_filled_cells(row) == _count_filled_cells(names)
            if is_full and line < header.line:
                labels_above_header.append(row[positions[-1]])
            if len(labels_above_header) > _MAX_FULL_TITLE_ROWS:
                raise UserError(misplaced_header_message)
            continue
        if len(row) < width and not (width_hint and any(names[len(row) :])):
            row += [""] * (width - len(row))
        if len(row) != width and width_hint and (len(row) < width or any(row[width:])):
            raise UserError(f"{path}, line {line}: {len(row)} cells where {width} are expected. {width_hint}")
        values = tuple([row[position] for position in positions])
        may_be_header = header.line and width > 1 and len(values[-1]) < max_name_length
        if may_be_header and normalize_column_name(values[-1]) == requested_names[-1]:
            # Concatenated files repeat their header.
            if list(map(normalize_column_name, row[:width])) == normalized_names:
                continue
            if labels_above_header:
                raise UserError(misplaced_header_message)
            if len(values) > 1 and list(map(normalize_column_name, values)) == requested_names:
                raise UserError(f"{path}, {unit} {line} is another header. Give each table a file.")
        if labels_above_header and len(values) > 1 and values[-1] in labels_above_header:
            raise UserError(misplaced_header_message)
        row_keys = keys if width_hint else chain(keys, (f"_{index}" for index in count(width)))
        yield Record(line, dict(zip(row_keys, row, strict=False)), values)


def _make_unique_keys(names: list[str]) -> list[str]:
    """Return `names` with the column index appended to each empty or repeated name."""
    keys = []
    name_counts = Counter[str]()
    reserved_names = set(names)
    for index, name in enumerate(names):
        name_counts[name] += 1
        key = name
        if not name or name_counts[name] > 1:
            while key in reserved_names:
                key = f"{key}_{index}"
        keys.append(key)
    return keys
