"""Format detection, and one reader of records for every format. Values are not converted or normalized."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from lit_adapt.errors import UserError
from lit_adapt.formats import limits
from lit_adapt.formats.annotations import PRODIGY_ANSWER, flatten_label_studio_task, skip_rejected
from lit_adapt.formats.arrow import read_arrow_rows
from lit_adapt.formats.cells import Record, are_positions, extract_values, find_columns
from lit_adapt.formats.delimited import has_header, read_delimited
from lit_adapt.formats.files import is_saved_dataset, list_files
from lit_adapt.formats.json_files import format_json_location, read_objects
from lit_adapt.formats.streams import get_format_suffix, read_blocks
from lit_adapt.formats.text_files import FASTTEXT_LABEL, read_directory, read_fasttext, read_plain_text
from lit_adapt.formats.workbooks import read_workbook

Format = Literal["json", "delimited", "workbook", "arrow", "fasttext", "directory", "plain"]

_FORMATS_BY_SUFFIX: dict[str, Format] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "delimited",
    ".tsv": "delimited",
    ".xlsx": "workbook",
    ".xlsm": "workbook",
    ".parquet": "arrow",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_COLUMNLESS_FORMATS = {
    "plain": "plain text",
    "fasttext": "fastText lines",
    "directory": "a directory of texts",
}
_JSON_START = re.compile(r'\s*\[?\s*\{\s*"[^"\n]*"\s*:')
_FASTTEXT_START = re.compile(r"\s*__label__[^\s,;]+[ \t]")
_DETECTION_SAMPLE_LINES = 50
_HEADER_SAMPLE_LINES = 5


def detect_format(path: Path, columns: Sequence[str] = ()) -> Format:
    """Return the format of `path` from its suffix or, for a name such as `train.txt`, from its first lines.

    A file of unknown format is a table if it has a header with `columns`.
    """
    if path.is_dir():
        return "arrow" if is_saved_dataset(path) else "directory"
    suffix_format = _FORMATS_BY_SUFFIX.get(get_format_suffix(path))
    if suffix_format and (suffix_format != "delimited" or are_positions(columns)):
        return suffix_format
    sample = next(read_blocks(path), "").lstrip("\n")
    if suffix_format:
        return "fasttext" if _FASTTEXT_START.match(sample) else suffix_format
    if _JSON_START.match(sample):
        return "json"
    lines = [
        line for line in sample.split("\n", _DETECTION_SAMPLE_LINES)[:_DETECTION_SAMPLE_LINES] if line.strip()
    ]
    if "__label__" in sample and 2 * sum(bool(FASTTEXT_LABEL.search(line)) for line in lines) >= len(lines):
        return "fasttext"
    return "delimited" if lines and _is_table(path, lines, columns) else "plain"


def _is_table(path: Path, lines: list[str], columns: Sequence[str]) -> bool:
    """Return whether `path`, which starts with `lines`, is a delimited file that has `columns`."""
    if are_positions(columns):
        return lines[0].count("\t") >= max(1, *map(int, columns))
    if len(columns) > 1:
        return has_header(path, columns)
    # Prose may contain a column's name between commas, but then a space follows each comma.
    rows = [re.split(r"[,;](?! )|\t", line) for line in lines[:_HEADER_SAMPLE_LINES]]
    headers = [[name.strip("\"'") for name in row] for row in rows if len(row) > 1]
    return any(not columns or find_columns(columns[0], names) for names in headers)


def read_records(
    path: Path,
    columns: Sequence[str],
    setting: str,
    *,
    label_column: str | None = None,
    all_columns: bool = True,
) -> Iterator[Record]:
    """Return a record for each row of `path` that is not blank.

    Args:
        path: A file of any supported format, a `save_to_disk` directory, or a directory of text files.
        columns: The names or positions of `Record.values`. With none, the values are all text in the row, and
            a table's header is a row too.
        setting: The setting that an error names if a column is missing.
        label_column: The column in `columns` that may hold lists. If set, rows that an annotator
            rejected are skipped.
        all_columns: If False, `Record.cells` may lack the columns that were not requested.

    Raises:
        UserError: If the file or one of its rows is invalid. The message gives the location.
    """
    match file_format := detect_format(path, columns):
        case "json":
            return _convert_to_records(path, read_objects(path), columns, setting, label_column)
        case "arrow":
            rows = read_arrow_rows(
                path, () if all_columns else columns, [PRODIGY_ANSWER] if label_column else ()
            )
            return _convert_to_records(path, rows, columns, setting, label_column)
        case "delimited" | "workbook":
            records = (read_delimited if file_format == "delimited" else read_workbook)(
                path, columns, setting
            )
            return skip_rejected(records, columns) if label_column else records
    labelled = file_format != "plain" and label_column in columns
    if len(columns) > 1 + labelled:
        if file_format == "plain" and not next(read_plain_text(path), None):
            return iter(())
        raise UserError(
            f"{path} is read as {_COLUMNLESS_FORMATS[file_format]}, which has no columns "
            f"{', '.join(columns)}. Give a table or JSON, or correct {setting}."
        )
    if file_format == "plain":
        return read_plain_text(path)
    return (read_directory if file_format == "directory" else read_fasttext)(path, labelled=labelled)


def _convert_to_records(
    path: Path,
    rows: Iterable[tuple[int, dict[str, Any]]],
    columns: Sequence[str],
    setting: str,
    label_column: str | None,
) -> Iterator[Record]:
    """Yield a record for each of `rows`, which are a row number and cells by column name."""
    for row_number, cells in skip_rejected(rows, columns) if label_column else rows:
        try:
            flat_cells = flatten_label_studio_task(cells, with_labels=bool(label_column))
            values = extract_values(flat_cells, columns, setting, label_column)
        except UserError as error:
            raise UserError(f"{format_location(path, row_number)}{error}") from None
        except ValueError as error:
            raise UserError(f"{format_location(path, row_number)}: {error}.") from None
        if sum(map(len, values)) > limits.MAX_RECORD_CHARACTERS:
            raise limits.make_size_error(format_location(path, row_number))
        yield Record(row_number, cells, values)


def format_location(path: Path, line: int) -> str:
    """Return the location, for a message, of the record of `path` at `line`. This may read the file again."""
    match detect_format(path):
        case "json":
            return format_json_location(path, line)
        case "directory":
            return str(list_files(path)[line - 1])
        case "workbook" | "arrow":
            return f"{path}, row {line}"
    return f"{path}, line {line}"
