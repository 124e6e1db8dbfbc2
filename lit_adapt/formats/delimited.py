"""CSV and TSV. The header determines the delimiter, and CleverCSV detects what a header cannot show."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from lit_adapt.errors import UserError
from lit_adapt.formats import limits
from lit_adapt.formats.cells import Record, are_positions
from lit_adapt.formats.streams import get_format_suffix, read_lines
from lit_adapt.formats.tables import Header, Rows, find_header, make_missing_header_error, parse_table

_DELIMITERS = ",;\t"
_QUOTED_CELLS = {quote: re.compile(f"{quote}(?:[^{quote}]++|{quote}{quote})*+{quote}") for quote in "\"'"}
_LONG_WORD = re.compile(r"""[^\s,;"']{40,}""")
_LAYOUT_SAMPLE_LINES = 2000
_QUOTING_SAMPLE_LINES = 200
_SNIFFER_SAMPLE_LINES = 100
_SNIFFER_SAMPLE_CHARACTERS = 20_000

csv.field_size_limit(limits.MAX_RECORD_CHARACTERS)


class _Dialect(NamedTuple):
    delimiter: str
    quote: str = '"'
    skip_initial_space: bool = False
    """Whether a space follows each delimiter, as in a typed `text, label`."""

    def make_reader(self, lines: Iterable[str], *, strict: bool = True) -> Any:
        """Return a `csv.reader` of `lines` in this dialect."""
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=self.quote,
            skipinitialspace=self.skip_initial_space,
            strict=strict,
        )


_DIALECTS = [_Dialect(delimiter, quote) for quote in _QUOTED_CELLS for delimiter in _DELIMITERS]


def read_delimited(path: Path, columns: Sequence[str], setting: str) -> Iterator[Record]:
    """Return the records of the CSV or TSV file `path`. The arguments are those of `read_records`."""
    if not columns:
        return _read_in_all_dialects(path)
    dialects = _DIALECTS
    if are_positions(columns):
        is_csv = get_format_suffix(path) == ".csv"
        dialects = [_Dialect(_detect_delimiter(path, max(map(int, columns)) + 1) if is_csv else "\t")]
    if not (layout := _find_layout(path, columns, dialects)):
        dialect = max(dialects, key=lambda dialect: _score_dialect(path, dialect))
        raise make_missing_header_error(path, _read_sample(path, dialect), columns, setting)
    dialect, header = layout
    # Sniff only after an irregular row: a sniffer may take a standard file's apostrophes for quotes, and
    # merge its rows.
    if dialect.quote == '"' and (line := _find_irregular_row(path, dialect, header)):
        header_lines = [dialect.delimiter.join(header.names) + "\n"] if header.line else []
        sample = chain(header_lines, islice(read_lines(path), line - 1, None))
        if _has_only_single_quoting(path, dialect) or _sniff_dialect(sample, dialect.delimiter).quote == "'":
            dialect = dialect._replace(quote="'")
            header = find_header(_read_sample(path, dialect), columns) or header
    hint = f'Put "quotes" around a text that contains {dialect.delimiter!r} or a line break.'
    return parse_table(path, _read_rows(path, dialect, len(header.names)), header, columns, setting, hint)


def has_header(path: Path, columns: Sequence[str]) -> bool:
    """Return whether `path` has, in any dialect, a header that names all `columns`."""
    return not are_positions(columns) and _find_layout(path, columns, _DIALECTS) is not None


def _read_in_all_dialects(path: Path) -> Iterator[Record]:
    """Return the rows of `path` once per dialect, because only column names identify the dialect."""
    unquoted_rows = enumerate(([line, *line.split("\t")] for line in read_lines(path)), start=1)
    dialects = [dialect._replace(skip_initial_space=dialect.delimiter != "\t") for dialect in _DIALECTS]
    rows = chain(unquoted_rows, *(_read_rows(path, dialect) for dialect in dialects))
    return (Record(line, {}, tuple(row)) for line, row in rows)


def _detect_delimiter(path: Path, min_width: int) -> str:
    """Return the delimiter of `path`, a CSV file with no header and at least `min_width` columns."""

    def is_plausible(dialect: _Dialect) -> bool:
        rows = [row for _, row in islice(_read_sample(path, dialect), _SNIFFER_SAMPLE_LINES)]
        widths = set(map(len, rows))
        # In prose a space follows each comma, which would otherwise be selected if all texts have as many.
        has_unspaced_cell = any(cell[:1] != " " for row in rows for cell in row[1:])
        return len(widths) == 1 and min(widths) >= min_width and has_unspaced_cell

    candidates = "".join(dict.fromkeys(dialect.delimiter for dialect in filter(is_plausible, _DIALECTS)))
    if len(candidates) == 1 and min_width > 1:
        return candidates
    return _sniff_dialect(read_lines(path), _DELIMITERS).delimiter or ","


def _read_sample(path: Path, dialect: _Dialect) -> Rows:
    return _read_rows(path, dialect, max_lines=_LAYOUT_SAMPLE_LINES)


def _score_dialect(path: Path, dialect: _Dialect) -> int:
    """Return a score that grows with the number of rows that `dialect` splits into several cells."""
    return sum(min(2, len(row)) for _, row in _read_sample(path, dialect))


def _find_layout(
    path: Path, columns: Sequence[str], dialects: list[_Dialect]
) -> tuple[_Dialect, Header] | None:
    """Return the one of `dialects` in which a header with `columns` occurs earliest, and that header."""
    layouts = []
    for dialect in dialects:
        if header := find_header(_read_sample(path, dialect), columns):
            layouts.append((dialect, header))
            if header.line <= 1:
                break
    if not layouts:
        return None
    dialect, header = min(layouts, key=lambda layout: layout[1].line)
    if dialect.delimiter != "\t" and {name[:1] for name in header.names[1:]} == {" "}:
        names = [name.lstrip(" ") for name in header.names]
        return dialect._replace(skip_initial_space=True), Header(header.line, names)
    return dialect, header


def _find_irregular_row(path: Path, dialect: _Dialect, header: Header) -> int:
    """Return the line number of the first sampled row that a file in `dialect` would not have, or 0."""
    line = header.line
    try:
        for line, row in islice(_read_rows(path, dialect, len(header.names)), _LAYOUT_SAMPLE_LINES):
            quoted_cells = [cell for cell in row if cell[:1] == "'" and _QUOTED_CELLS["'"].fullmatch(cell)]
            has_single_quoting = any(line == 1 or "''" in cell for cell in quoted_cells)
            if line > header.line and (has_single_quoting or len(row) != len(header.names)):
                return line
    except UserError:
        return line + 1
    return 0


def _has_only_single_quoting(path: Path, dialect: _Dialect) -> bool:
    """Return whether `path` escapes only single quotes, as in `'it''s'`, and is regular if they quote.

    A sniffer misses this if the texts also contain quotations.
    """
    lines = list(islice(read_lines(path), _LAYOUT_SAMPLE_LINES))
    cells = [cell for line in lines for cell in line.rstrip("\r\n").split(dialect.delimiter)]
    has_escapes = {
        quote: any(2 * quote in cell[1:-1] and pattern.fullmatch(cell) for cell in cells)
        for quote, pattern in _QUOTED_CELLS.items()
    }
    widths = {len(row) for _, row in _read_sample(path, dialect._replace(quote="'"))}
    return has_escapes["'"] and not has_escapes['"'] and len(widths) == 1


def _sniff_dialect(lines: Iterable[str], delimiters: str) -> _Dialect:
    """Detect the dialect of `lines` among `delimiters`. An undetected delimiter or quote is empty."""
    import clevercsv

    sample = ""
    for line in islice(lines, _SNIFFER_SAMPLE_LINES):
        sample += line
        if len(sample) > _SNIFFER_SAMPLE_CHARACTERS:
            break
    # CleverCSV's time is quadratic in the length of a word.
    sample = _LONG_WORD.sub("word", sample[: 2 * _SNIFFER_SAMPLE_CHARACTERS])
    detected = clevercsv.Sniffer().sniff(sample, delimiters=list(delimiters))
    return _Dialect(detected.delimiter or "", detected.quotechar or "") if detected else _Dialect("", "")


def _read_rows(path: Path, dialect: _Dialect, width: int | None = None, max_lines: int | None = None) -> Rows:
    """Return the rows in the first `max_lines` of `path`.

    Without the `width` of a row, `dialect` is only a candidate, so malformed quoting is not an error.
    """
    lines = islice(read_lines(path), max_lines)
    is_csv = get_format_suffix(path) == ".csv"
    if dialect.delimiter == "\t" and not is_csv:
        rows = _parse_tsv_rows(path, lines, dialect, width)
    else:
        rows = _parse_csv_rows(path, dialect.make_reader(lines, strict=width is not None))
    # In a CSV file of one column, `""` is an empty text and not a blank line.
    return ((line, row) for line, row in rows if any(map(str.strip, row)) or (is_csv and row == [""]))


def _parse_csv_rows(path: Path, reader: Any) -> Rows:
    start_line = 1
    try:
        for row in reader:
            yield start_line, row
            start_line = reader.line_num + 1
    except csv.Error as error:
        raise _convert_csv_error(path, start_line, error) from error


def _convert_csv_error(path: Path, line: int, error: csv.Error) -> UserError:
    if "field limit" in str(error):
        return limits.make_size_error(f"{path}, line {line}")
    return UserError(f'{path}, line {line}: {error}. Close the quote, and write a quote inside a cell as "".')


def _parse_tsv_rows(path: Path, source: Iterable[str], dialect: _Dialect, width: int | None) -> Rows:
    """Yield the rows of the lines in `source`, which have `width` cells if that is known.

    Much TSV is written with no quoting, so a quote character is text unless a writer must have added it.
    """
    (lines,) = tee(source, 1)  # an iterator that can be copied for lookahead
    quote = dialect.quote
    quoted_cell = _QUOTED_CELLS[quote]
    line_number = 0
    quotes_all = None
    quotes_commas = width is not None and _has_quoted_commas(
        islice(copy(lines), _QUOTING_SAMPLE_LINES), quote
    )

    def unquote_cell(cell: str) -> str:
        is_writer_quoting = quotes_all or 2 * quote in cell or (quotes_commas and "," in cell)
        return cell[1:-1].replace(2 * quote, quote) if cell[:1] == quote and is_writer_quoting else cell

    for line in lines:
        line_number += 1
        start_line = line_number
        row = line.rstrip("\r\n").split("\t")
        if quotes_all is None and len(row) >= (width or 1) and row[-1]:
            quotes_all = quote in line and all(
                quoted_cell.fullmatch(cell) or not cell.strip("0123456789.-") for cell in row
            )
        cells_with_opening_quote = [cell for cell in row if cell[:1] == quote] if quote in line else []
        if all(map(quoted_cell.fullmatch, cells_with_opening_quote)):
            yield start_line, list(map(unquote_cell, row)) if cells_with_opening_quote else row
            continue
        is_complete = len(row) == width and not quotes_all
        reader = dialect.make_reader(_iterate_row_lines(line, copy(lines), width if is_complete else None))
        try:
            if len(cells := next(reader)) == (width or len(cells)):
                row = cells
                line_number += sum(1 for _ in islice(lines, reader.line_num - 1))
        except csv.Error as error:
            if quotes_all and width:
                raise _convert_csv_error(path, start_line, error) from error
        del reader  # otherwise its copy of `lines` would buffer all later lines
        yield start_line, row


def _has_quoted_commas(lines: Iterable[str], quote: str) -> bool:
    """Return whether no unquoted cell of `lines` has a comma or `quote`, which is how Excel writes TSV."""
    sample = "".join(line[:10_000] for line in lines)
    unquoted = re.sub(rf"(?<![^\t\r\n]){_QUOTED_CELLS[quote].pattern}(?![^\t\r\n])", "", sample)
    return "," not in unquoted and quote not in unquoted


def _iterate_row_lines(first_line: str, next_lines: Iterable[str], width: int | None) -> Iterator[str]:
    """Yield `first_line`, and the `next_lines` that may continue its row.

    `width` is given if `first_line` has that many cells. If the next line has too, each is a row of its own.
    """
    yield first_line
    for line in next_lines:
        if line.strip():
            if line.count("\t") + 1 == width:
                return
            width = None
        yield line
