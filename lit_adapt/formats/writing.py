"""Writers of rows as JSON Lines, CSV, TSV or an Excel workbook."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from lit_adapt.errors import UserError
from lit_adapt.formats.files import replace_atomically
from lit_adapt.formats.streams import get_format_suffix, open_file
from lit_adapt.formats.workbooks import format_cell, write_workbook

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"\s*+[=+\-@][\s=+\-@]*+.")
_NUMBER = re.compile(r"[+-]?\d++([.,]\d++)?([eE][+-]?\d++)?")
# Many readers treat some of these as line terminators, and terminals treat others as control sequences.
_UNSAFE_CHARACTER = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def is_workbook(path: Path) -> bool:
    """Return whether an output named `path` is written as an Excel workbook."""
    return path.suffix.lower() == ".xlsx"


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    """Raise UserError if `path` cannot be written, or is or lies inside one of `inputs`."""
    is_supported = get_format_suffix(path) in (".jsonl", ".ndjson", ".json", *_DELIMITERS) or is_workbook(
        path
    )
    if not is_supported or path.is_dir():
        raise UserError(f"Cannot write {path}. Name a file that ends in .jsonl, .csv, .tsv or .xlsx.")
    existing_paths = [candidate for candidate in (path, *path.resolve().parents) if candidate.exists()]
    ancestor = next(candidate for candidate in existing_paths if candidate != path)
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise UserError(f"Cannot write {path}: {ancestor} is not a writable directory.")
    for input_path in inputs:
        if any(map(input_path.samefile, existing_paths)):
            relation = "lies in the input" if input_path.is_dir() else "is also an input,"
            raise UserError(f"{path} {relation} {input_path}. Name another output.")


def write_json_lines(file: IO[str], rows: Iterable[dict[str, Any]]) -> None:
    """Write each of `rows` to `file` as one line of JSON."""
    encode_json = json.JSONEncoder(ensure_ascii=False, default=str).encode
    for row in rows:
        file.write(_UNSAFE_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", encode_json(row)) + "\n")


def write_rows(path: Path, rows: Iterable[dict[str, Any]], columns: Iterable[str] = ()) -> None:
    """Write `rows` to `path` atomically, in the format that its suffix names.

    A table's header is `columns`, followed by any other keys of the first row.
    """
    if is_workbook(path) or get_format_suffix(path) in _DELIMITERS:
        write_table(path, _convert_to_table(rows, columns))
        return
    with replace_atomically(path) as temporary_path, _open_output(temporary_path) as file:
        write_json_lines(file, rows)


def write_table(path: Path, rows: Iterable[list[Any]]) -> None:
    """Write `rows`, the header included, to the CSV, TSV or workbook `path` atomically."""
    with replace_atomically(path) as temporary_path:
        if is_workbook(path):
            write_workbook(temporary_path, rows)
            return
        with _open_output(temporary_path) as file:
            writer = csv.writer(file, delimiter=_DELIMITERS[get_format_suffix(path)])
            writer.writerows(map(_escape_formula, row) for row in rows)


def _open_output(path: Path) -> IO[str]:
    return open_file(path, "wt", encoding="utf-8", errors="backslashreplace", newline="")


def _convert_to_table(rows: Iterable[dict[str, Any]], columns: Iterable[str]) -> Iterator[list[Any]]:
    """Yield a header that starts with `columns`, and then the cells of each of `rows`."""
    rows = iter(rows)
    first_row = next(rows)
    header = list(dict.fromkeys([*columns, *first_row]))
    yield header
    yield from ([row.get(name) for name in header] for row in chain([first_row], rows))


def _escape_formula(value: Any) -> str:
    """Return `value` as cell text, with a leading apostrophe if a spreadsheet would evaluate it."""
    text = format_cell(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
