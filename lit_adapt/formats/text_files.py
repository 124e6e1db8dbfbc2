"""Formats without named columns: plain lines, fastText's labelled lines, and a directory of text files."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from lit_adapt.errors import UserError
from lit_adapt.formats import limits
from lit_adapt.formats.cells import Record
from lit_adapt.formats.files import list_files
from lit_adapt.formats.streams import get_format_suffix, read_blocks, read_lines

FASTTEXT_LABEL = re.compile(r"(?<![^\s\ufeff])__label__(\S*)")
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx", ".parquet", ".arrow", ".feather")
_BLOCK_SIZE = 2**20


def read_plain_text(path: Path) -> Iterator[Record]:
    """Return a record with the column `text` for each line of `path` that is not blank."""
    lines = enumerate((line.rstrip("\r\n") for line in read_lines(path)), start=1)
    return (Record(line_number, {"text": line}, (line,)) for line_number, line in lines if line.strip())


def read_fasttext(path: Path, *, labelled: bool) -> Iterator[Record]:
    """Yield a record for each line of `path`. Its values are the text and, if `labelled`, the labels."""
    for line_number, _, (line,) in read_plain_text(path):
        text = FASTTEXT_LABEL.sub("", line).strip()
        labels = tuple(FASTTEXT_LABEL.findall(line))
        if labelled and not (labels and all(labels)):
            raise UserError(
                f"{path}, line {line_number}: the label is missing. Begin the line with __label__NAME."
            )
        cells: dict[str, Any] = {"text": text, "label": labels[0] if len(labels) == 1 else list(labels)}
        yield Record(line_number, cells, (text, labels) if labelled else (text,))


def read_directory(directory: Path, *, labelled: bool, preserve_whitespace: bool = False) -> Iterator[Record]:
    """Yield a record for each file under `directory`. If `labelled`, its subdirectory is its label.

    `preserve_whitespace` keeps line endings and surrounding whitespace, so that character offsets are valid.
    """
    for file_number, path in enumerate(list_files(directory), start=1):
        relative_path = path.relative_to(directory)
        if get_format_suffix(path) in _TABLE_SUFFIXES:
            raise UserError(f"{directory} contains {relative_path}, which is not one text. Name that file.")
        if labelled and len(relative_path.parts) == 1:
            raise UserError(f"{path} has no label. Move it into its label's subdirectory, or remove it.")
        blocks = read_blocks(path, _BLOCK_SIZE, "" if preserve_whitespace else None)
        text = "".join(islice(blocks, 1 + limits.MAX_RECORD_CHARACTERS // _BLOCK_SIZE))
        if len(text) > limits.MAX_RECORD_CHARACTERS:
            raise limits.make_size_error(str(path))
        if not preserve_whitespace:
            text = text.strip()
        cells = {"file": relative_path.as_posix(), "text": text}
        yield Record(file_number, cells, (text, relative_path.parts[0]) if labelled else (text,))
