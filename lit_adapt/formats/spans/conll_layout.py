"""Detection of a token-per-line file's delimiter, header, token column and sentence ids."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from lit_adapt.formats.cells import normalize_column_name
from lit_adapt.formats.spans.tags import OUTSIDE_TAGS, detect_notation, parse_tag
from lit_adapt.formats.streams import get_format_suffix, read_lines

TOKEN_LIST_KEYS = ("tokens", "words")
_TOKEN_NAMES = (*TOKEN_LIST_KEYS, "token", "word", "form")
_TAG_NAMES = re.compile(r"((ner|ne|bio|iob|entity)[-_ ]?)?(tags?|labels?)|ner?|bio|iob2?|entity|entities")
_ID_NAMES = re.compile(r"sent|doc|id$|^$")
_PHRASE_TYPES = {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP"}
_METADATA = re.compile(
    r"""\ufeff?"?(?:\#[ ]\w[\w.:\ -]*= | \#[ ]\w+[ ]\S+\t
    | \#\w[\w.]*=(?!.*[ ,;](?:O|[BIESLU]-\S+)\s*$)[^\t]*\s*$  # unless it is a hashtag with its tag
    )""",
    re.VERBOSE,
)
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")+)"')
_TAG_CELL = re.compile(r'(?<![^\s,;"])(O|[BIESLUMW][-_:]\S+|\w+[-_][BIES])(?![^\s,;"])')
_LINE_SAMPLE_SIZE = 1000
_PRECHECK_SAMPLE_SIZE = 50
_PRECHECK_LINE_LENGTH = 300


class Line(NamedTuple):
    """One line of a token-per-line file."""

    line_number: int
    cells: list[str]
    is_delimited: bool
    """False if spaces separate its cells, so that a token with a space looks like two."""


class Layout(NamedTuple):
    """The structure of a token-per-line file."""

    delimiter: str | None
    """None stands for tabs, or for spaces in a line that has no tab."""
    names: list[str]
    """The header, or else the 0-based positions."""
    token_column: int = 0
    id_columns: Sequence[int] = ()
    """A sentence starts where the value of one of these columns changes."""
    index_column: int | None = None
    """A sentence starts where the value of this column does not increase."""
    ignores_blank_lines: bool = False
    has_numeric_ids: bool = False


def _split_line(line: str, delimiter: str | None) -> list[str]:
    """Return the cells of `line`, without trailing empty ones. `delimiter` is as in `Layout`."""
    line = line.lstrip("\ufeff").rstrip("\r\n")
    if delimiter:
        cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter), [])
    elif "\t" in line.rstrip():
        # A spreadsheet quotes the cells that hold a quote or a comma, or else all cells.
        is_quoted = '""' in line or "," in line or line.endswith('"')
        cells = [
            match[1].replace('""', '"') if is_quoted and (match := _QUOTED_CELL.fullmatch(cell)) else cell
            for cell in line.split("\t")
        ]
    else:
        cells = re.findall("^(?= )|[^ \t]+", line)  # a leading space may be a whitespace token
    cells = [cell.strip(" ") for cell in cells]
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def read_line_blocks(lines: Iterable[str], delimiter: str | None) -> Iterator[list[Line]]:
    """Yield each run of token lines, without the metadata comments and document markers."""
    block: list[Line] = []
    for line_number, line in enumerate(lines, start=1):
        cells = _split_line(line, delimiter)
        if cells and not _METADATA.match(line) and "-DOCSTART-" not in cells[:3]:
            block.append(Line(line_number, cells, bool(delimiter) or "\t" in line.rstrip()))
        elif block:
            yield block
            block = []
    if block:
        yield block


def score_tag_column(values: Sequence[str]) -> int:
    """Return the confidence that `values` are entity tags, from 0 (none) to 3."""
    notation = detect_notation(values)
    entity_tags = [parse_tag(value, notation) for value in values if value not in OUTSIDE_TAGS]
    outside_count = sum(value == "O" for value in values)
    if not entity_tags:
        return 2 if outside_count else 0
    if 2 * entity_tags.count(None) > len(entity_tags) and 2 * outside_count <= len(values):
        return 0
    if notation in ("B-PER", "PER-B"):
        types = {tag[2:] for tag in entity_tags if tag}
        return 1 if types <= _PHRASE_TYPES else 3  # CoNLL-2003 has syntactic chunks beside its entities
    return 3 if 5 * outside_count >= len(values) else 0


def detect_layout(path: Path, text_column: str) -> tuple[Layout, list[list[str]]]:
    """Return the layout of `path` and the cells of the lines sampled. `text_column` selects the tokens."""
    lines = list(islice(read_lines(path), _LINE_SAMPLE_SIZE))
    delimiter = _detect_delimiter(lines) if get_format_suffix(path) == ".csv" else None
    blocks = list(read_line_blocks(lines, delimiter))
    rows = [line.cells for block in blocks for line in block]
    rows = [cells for cells in rows if not cells[0].startswith("#")] or rows
    width_counts = Counter(map(len, rows)).items()
    # Wider lines have a token with a space in it, and narrower ones are malformed.
    width = min(
        (row_width for row_width, row_count in width_counts if row_width > 1 and 5 * row_count >= len(rows)),
        default=2,
    )
    rows = [cells for cells in rows if len(cells) == width]
    names = [str(index) for index in range(width)]
    header = [normalize_column_name(cell) for cell in blocks[0][0].cells] if blocks else []
    token_names = (normalize_column_name(text_column), *_TOKEN_NAMES)
    token_column = next((header.index(name) for name in token_names if name in header), None)
    # A type may be named like a header, but then other tokens have it too.
    other_tags = {
        normalize_column_name(cell)
        for cells in rows
        if list(map(normalize_column_name, cells)) != header
        for cell in cells[1:]
    }
    tag_names = [name for name in header if _TAG_NAMES.fullmatch(name)]
    has_header = token_column is not None or set(tag_names) & set(header[1:]) - other_tags
    if len(header) == width and tag_names and has_header:
        names = blocks[0][0].cells
        rows = [cells for cells in rows if cells != names]
    else:
        token_column = int(text_column) if text_column.isdecimal() else None
    columns = list(zip(*rows, strict=True)) if len(rows) > 1 else []
    if token_column is None:
        token_column = _detect_token_column(columns)
    return _add_sentence_ids(Layout(delimiter, names, token_column), columns, blocks), rows


def _detect_delimiter(lines: list[str]) -> str | None:
    """Return the delimiter of the CSV `lines`, or None if spaces separate their columns."""
    line_counts = {character: sum(character in line for line in lines) for character in ",;\t "}
    delimiter = max(",;\t", key=line_counts.__getitem__)
    return None if 2 * line_counts[delimiter] < line_counts[" "] else delimiter


def _detect_token_column(columns: Sequence[Sequence[str]]) -> int:
    """Return the index of the first of `columns` that holds neither ids nor tags."""
    index = 0
    while index + 2 < len(columns) and (
        _has_numeric_suffixes(columns[index]) or _has_id_runs(columns[index], allows_restart=True)
    ):
        index += 1
    return index + (index + 1 < len(columns) and _is_tag_column(columns[index], allows_bare_types=False))


def _add_sentence_ids(layout: Layout, columns: Sequence[Sequence[str]], blocks: list[list[Line]]) -> Layout:
    """Return `layout` with those of `columns` that hold sentence ids or token indices."""
    for index, values in enumerate(columns):
        is_leading = index < layout.token_column
        is_id_name = layout.names[index].isdecimal() or _ID_NAMES.search(
            normalize_column_name(layout.names[index])
        )
        if index == layout.token_column or not is_id_name:
            continue
        if _has_id_runs(values, allows_restart=is_leading) and (is_leading or _has_numeric_suffixes(values)):
            # With fewer ids than blocks, they are document ids.
            if sum(1 for _ in groupby(filter(None, values))) >= len(blocks):
                layout = layout._replace(id_columns=[*layout.id_columns, index])
        elif is_leading and len(blocks) == 1 and all(map(str.isdecimal, values)):
            layout = layout._replace(index_column=index)
    ids = [value for index in layout.id_columns for value in columns[index] if value]
    return layout._replace(
        ignores_blank_lines=any(_has_id_change(block, layout) for block in blocks),
        has_numeric_ids=sum(map(str.isdecimal, ids)) > 0.8 * len(ids),
    )


def _has_id_change(block: list[Line], layout: Layout) -> bool:
    """Return whether a sentence id changes within `block`, so blank lines do not delimit sentences."""
    rows = [
        line.cells for line in block if len(line.cells) == len(layout.names) and line.cells != layout.names
    ]
    return any(len({cells[column] for cells in rows} - {""}) > 1 for column in layout.id_columns)


def _has_numeric_suffixes(values: Sequence[str]) -> bool:
    return all(value[-1].isdecimal() for value in values if value)


def _has_id_runs(values: Sequence[str], *, allows_restart: bool) -> bool:
    """Return whether `values` could be sentence ids, which repeat, or fill only a sentence's first row.

    With `allows_restart`, numbered ids may start again, as in files that were concatenated.
    """
    repeat_count = sum(value in (previous, "") for previous, value in pairwise(values))
    runs = [value for value, _ in groupby(filter(None, values))]
    is_unique = len(set(runs)) == len(runs) or (allows_restart and _has_numeric_suffixes(runs))
    return 3 * repeat_count >= len(values) and bool(runs) and is_unique


def is_conll(path: Path) -> bool:
    """Return whether most of the first lines of `path` are a token and its tags."""
    # This runs on every corpus file, so a regex check rejects most files before layout detection.
    has_tag = [
        bool(_TAG_CELL.search(line[:_PRECHECK_LINE_LENGTH]))
        for line in islice(read_lines(path), _PRECHECK_SAMPLE_SIZE)
    ]
    if 10 * sum(has_tag) <= len(has_tag):
        return False
    layout, rows = detect_layout(path, "text")
    line_count = sum(
        1
        for line in islice(read_lines(path), _LINE_SAMPLE_SIZE)
        if line.strip(" \t\r\n,;") and line[0] != "#"
    )
    is_prose = 5 * sum(any(cell.count(" ") > 1 for cell in cells) for cells in rows) > len(rows)
    if 2 * len(rows) <= line_count - 1 or is_prose or not rows:
        return False
    has_header = not layout.names[0].isdecimal()
    columns = (values for index, values in enumerate(zip(*rows, strict=True)) if index != layout.token_column)
    return any(
        _is_tag_column(values, allows_bare_types=has_header or not layout.delimiter) for values in columns
    )


def _is_tag_column(values: Sequence[str], *, allows_bare_types: bool) -> bool:
    """Return whether `values` are tags. With `allows_bare_types`, they need no position letter.

    This is stricter than `score_tag_column`, as a sentence may end in `I-95.` and a table may list
    blood types.
    """
    tag_count = sum(
        value == "O"
        or (
            bool(parse_tag(value, "B-PER") or parse_tag(value, "PER-B"))
            and not re.search(r"[.!?]$|^.-\d", value)
        )
        for value in values
    )
    if not allows_bare_types and detect_notation(values) not in ("B-PER", "PER-B"):
        return False
    return score_tag_column(values) > 0 and 5 * tag_count >= len(values)
