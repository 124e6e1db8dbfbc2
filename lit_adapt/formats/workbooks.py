"""Streaming reader and writer of Excel workbooks."""

import datetime
import json
import math
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from lit_adapt.errors import UserError
from lit_adapt.formats import limits
from lit_adapt.formats.cells import Record, format_scalar
from lit_adapt.formats.tables import Rows, find_header, make_missing_header_error, parse_table

# Excel's own limits.
_MAX_ROWS = 1_048_576
_MAX_COLUMNS = 16_384
_MAX_CELL_CHARACTERS = 32_767


class _NumericText(str):
    """The text of a numeric cell, which `write_workbook` writes as a number again."""


class _ErrorText(str):
    """The text of an error value such as #N/A, or of a formula without a saved result."""


def read_workbook(path: Path, columns: Sequence[str], setting: str) -> Iterator[Record]:
    """Yield the records of the visible sheet with `columns`, or of all sheets if `columns` is empty."""
    with (
        _convert_read_errors(path),
        closing(_open_workbook(path)) as formula_workbook,
        closing(_open_workbook(path, data_only=True)) as value_workbook,
    ):

        def read_sheet(title: str) -> Rows:
            return _read_sheet_rows(formula_workbook[title], value_workbook[title])

        sheets = formula_workbook.worksheets
        if not columns:
            for sheet in sheets:
                yield from (Record(row_number, {}, tuple(row)) for row_number, row in read_sheet(sheet.title))
            return
        titles = [sheet.title for sheet in sheets if sheet.sheet_state == "visible"]
        headers = {title: header for title in titles if (header := find_header(read_sheet(title), columns))}
        if not headers:
            rows = (row for title in titles for row in read_sheet(title))
            raise make_missing_header_error(path, rows, columns, setting)
        titles_with_data = [
            title
            for title, header in headers.items()
            if any(row_number > header.line for row_number, _ in read_sheet(title))
        ]
        if len(titles_with_data) > 1:
            raise UserError(
                f"{path} has the columns in the sheets {titles_with_data[0]!r} and {titles_with_data[1]!r}. "
                "Save each sheet in its own file."
            )
        title = (titles_with_data or list(headers))[0]
        for record in parse_table(path, read_sheet(title), headers[title], columns, setting, None):
            if errors := [value for value in record.values if isinstance(value, _ErrorText)]:
                raise UserError(
                    f"{path}, row {record.line}: {errors[0][:40]!r} is an error, or a formula with no "
                    "saved result. Give the cell a value, or format it as text."
                )
            yield record._replace(values=tuple(map(str, record.values)))


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    """Check the unpacked size of `path`, and convert any exception in the block to UserError."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > limits.MAX_WORKBOOK_BYTES:
                raise UserError(
                    f"{path} unpacks to over the limit of {limits.MAX_WORKBOOK_BYTES:,} bytes. "
                    "Save it as CSV."
                )
        warnings.filterwarnings("ignore", module="openpyxl")  # warnings about styles and non-text features
        yield
    except UserError:
        raise
    except Exception as error:  # the zip and XML readers raise many unrelated types
        raise UserError(
            f"Cannot read {path} ({type(error).__name__}). Save it again as .xlsx, with no password."
        ) from error


def _open_workbook(path: Path, **options: bool) -> Any:
    import openpyxl

    return openpyxl.load_workbook(path, read_only=True, keep_links=False, **options)


def _read_sheet_rows(formula_sheet: Any, value_sheet: Any) -> Rows:
    """Yield the rows of a sheet as text, with each formula replaced by its saved result.

    openpyxl exposes either formulas or results, so `value_sheet` is read too, up to the last formula.
    """
    for sheet in (formula_sheet, value_sheet):
        sheet.reset_dimensions()  # some programs declare wrong dimensions
    value_rows = enumerate(value_sheet.iter_rows(), start=1)
    for row_number, cells in enumerate(formula_sheet.iter_rows(), start=1):
        if row_number > _MAX_ROWS:
            raise OverflowError
        row = list(map(_get_cell_text, cells))
        if any(cell.data_type == "f" for cell in cells):
            value_cells = next(
                row_cells for value_row_number, row_cells in value_rows if value_row_number == row_number
            )
            row = [
                text if cell.value is None and cell.data_type == "n" else _get_cell_text(cell)
                for text, cell in zip(row, value_cells, strict=True)
            ]
        while row and not row[-1]:  # empty but formatted cells to the right of the table
            row.pop()
        if any(map(str.strip, row)):
            yield row_number, row


def _get_cell_text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    if (value := cell.value) is None:
        return ""
    if cell.data_type in ("e", "f"):
        return _ErrorText(getattr(value, "text", value))
    if isinstance(value, str):
        text = unescape(value)  # such as _x000D_
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") if text != value else text
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return _NumericText(format_scalar(value)) if cell.data_type == "n" else format_scalar(value)


def write_workbook(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Write `rows` to one sheet of `path`. Strings are written as strings, never as formulas or links."""
    import xlsxwriter

    options = {"constant_memory": True, "tmpdir": str(path.parent), "use_zip64": True}
    try:
        with xlsxwriter.Workbook(path, options) as workbook:
            sheet = workbook.add_worksheet()
            for row_index, row in enumerate(rows):
                check_row_fits(row_index, row)
                for column_index, value in enumerate(row):
                    _write_cell(sheet, row_index, column_index, value)
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None


def _write_cell(sheet: Any, row_index: int, column_index: int, value: Any) -> None:
    if isinstance(value, _NumericText) or (isinstance(value, float) and math.isfinite(value)):
        sheet.write_number(row_index, column_index, float(value))
    elif type(value) is int and abs(value) < 10**15:  # Excel would round a longer id
        sheet.write_number(row_index, column_index, value)
    elif (text := format_cell(value)).startswith("<r>"):  # XlsxWriter would treat it as rich-text XML
        sheet.write_rich_string(row_index, column_index, "<", "r", text[2:])
    elif text:
        sheet.write_string(row_index, column_index, text)


def check_row_fits(row_index: int, row: Sequence[Any]) -> None:
    """Raise UserError if `row`, at `row_index` of a sheet, exceeds one of Excel's limits."""
    if (
        row_index >= _MAX_ROWS
        or len(row) > _MAX_COLUMNS
        or any(len(format_cell(value)) > _MAX_CELL_CHARACTERS for value in row)
    ):
        raise UserError(
            f"Row {row_index:,} does not fit in a workbook, which holds {_MAX_ROWS:,} rows and "
            f"{_MAX_CELL_CHARACTERS:,} characters in a cell. Name a .csv or .jsonl output."
        )


def format_cell(value: Any) -> str:
    """Return `value` as the text of a table cell: JSON for a container or a boolean, and empty for None."""
    if isinstance(value, list | tuple | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
