"""Streams of validated UTF-8 text from plain or compressed files."""

import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from lit_adapt.errors import UserError
from lit_adapt.formats import limits

# Module names, imported on use: `compression.zstd` exists only from Python 3.14.
_CODECS = {
    ".gz": "gzip",
    ".zst": "compression.zstd",
    ".zstd": "compression.zstd",
    ".bz2": "bz2",
    ".xz": "lzma",
}


def get_format_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path` before any compression suffix: `.csv` for `a.CSV.gz`."""
    return (Path(path.stem) if path.suffix.lower() in _CODECS else path).suffix.lower()


def _import_codec(path: Path) -> ModuleType:
    """Return the module whose `open` handles the compression that the suffix of `path` names."""
    return import_module(_CODECS.get(path.suffix.lower(), "io"))


def open_file(path: Path, mode: str, **options: Any) -> IO:
    """Open `path` with the compression that its suffix names. `mode` and `options` are those of `open`."""
    return _import_codec(path).open(path, mode, **options)


@contextmanager
def _open_text(path: Path, newline: str | None) -> Iterator[IO[str]]:
    """Open `path` to read text, and convert I/O and decompression errors in the block to UserError."""
    zstd_error = getattr(_import_codec(path), "ZstdError", OSError)
    try:
        with open_file(path, "rt", encoding="utf-8-sig", errors="surrogateescape", newline=newline) as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd_error) as error:
        raise UserError(
            f"Cannot read {path}: {error}. Check that the file is complete and readable."
        ) from error


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of `path` with their terminators. Unicode separators such as U+2028 end no line."""
    with _open_text(path, newline="") as file:
        lines = iter(partial(file.readline, limits.MAX_RECORD_CHARACTERS + 1), "")
        for line_number, line in enumerate(lines, start=1):
            if not _is_text(line):
                raise _make_encoding_error(path, line_number)
            if len(line) > limits.MAX_RECORD_CHARACTERS:
                raise limits.make_size_error(f"{path}, line {line_number}")
            yield line


def read_blocks(path: Path, size: int = 2**16, newline: str | None = None) -> Iterator[str]:
    """Yield the text of `path` in blocks of `size` characters. `newline` is that of `open`."""
    with _open_text(path, newline) as file:
        start_line = 1
        while block := file.read(size):
            if not _is_text(block):
                raise _make_encoding_error(
                    path, start_line + [*map(_is_text, block.split("\n"))].index(False)
                )
            start_line += block.count("\n")
            yield block


def is_valid_unicode(text: str) -> bool:
    """Return False if `text` has a lone surrogate, from an undecodable byte or an unpaired JSON escape."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _is_text(text: str) -> bool:
    return "\0" not in text and is_valid_unicode(text)


def _make_encoding_error(path: Path, line_number: int) -> UserError:
    return UserError(
        f"{path}, line {line_number}: not UTF-8 text. Save it as UTF-8. If it is a workbook, Parquet or "
        "Arrow file, give it the suffix .xlsx, .parquet or .arrow."
    )
