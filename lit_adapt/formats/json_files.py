"""A streaming reader of JSON Lines and JSON arrays."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lit_adapt.errors import UserError
from lit_adapt.formats import limits
from lit_adapt.formats.streams import read_blocks

_NON_WHITESPACE = re.compile(r"[^\s\ufeff]")
_SPACY_PAIR_START = re.compile(r'\[\s*"(?:[^"\\]++|\\.)*+"\s*,\s*\{\s*"(?:entities|cats|spans)"')
_MAX_TOKEN_LENGTH = 20  # such as -Infinity, or a surrogate pair of escapes
_decode_value = json.JSONDecoder().raw_decode


def read_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Return each row of `path` with its line number or, in an array (often one line), its item number."""
    return ((item_number or line, cells) for line, item_number, cells in _parse_rows(path))


def format_json_location(path: Path, row_number: int) -> str:
    """Return the location, for a message, of the row to which `read_objects` gives `row_number`."""
    for line, item_number, _ in _parse_rows(path):
        if not item_number:
            return f"{path}, line {row_number}"
        if item_number == row_number:
            return f"{path}, line {line}, item {item_number}"
    return str(path)


def _parse_rows(path: Path) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Yield the line number, the item number (0 outside an array) and the cells of each row of `path`."""
    scanner = _Scanner(path)
    if scanner.peek() != "[" or scanner.starts_with_pair():
        while scanner.peek():
            yield scanner.line, 0, scanner.parse_row()
        return
    item_number = 0
    while scanner.consume("["):  # concatenated files have several arrays
        while not scanner.consume("]"):
            item_number += 1
            yield scanner.line, item_number, scanner.parse_row()
            if not scanner.consume(",") and scanner.peek() != "]":
                raise scanner.make_syntax_error("a comma or ] is missing")
    if scanner.peek():
        raise scanner.make_syntax_error("extra data follows the array")


class _Scanner:
    """Buffers `path` and passes one row at a time to `json`. Streaming parsers report no line numbers."""

    def __init__(self, path: Path) -> None:
        self.line = 1
        self._path = path
        self._blocks = read_blocks(path)
        self._buffer = ""
        self._offset = 0

    def peek(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end of the file."""
        while not (match := _NON_WHITESPACE.search(self._buffer, self._offset)):
            self._advance_to(len(self._buffer))
            if not self._fill_buffer():
                return ""
        self._advance_to(match.start())
        return match[0]

    def starts_with_pair(self) -> bool:
        """Return whether the next value is spaCy's `[text, annotations]`, rather than an array of rows."""
        return bool(_SPACY_PAIR_START.match(self._buffer, self._offset))

    def consume(self, character: str) -> bool:
        """Skip the next character if it is `character`, and return whether it was."""
        if is_next := self.peek() == character:
            self._offset += 1
        return is_next

    def parse_row(self) -> dict[str, Any]:
        """Parse the next value as a row. A string is a row with the single column `text`."""
        value, end = self._decode_next_value()
        if end - self._offset > limits.MAX_RECORD_CHARACTERS:
            raise limits.make_size_error(self._location)
        bracket_count = self._buffer.count("{", self._offset, end) + self._buffer.count(
            "[", self._offset, end
        )
        if bracket_count > limits.MAX_NESTING_DEPTH and _compute_depth(value) > limits.MAX_NESTING_DEPTH:
            raise limits.make_nesting_error(self._location)
        if isinstance(value, list) and list(map(type, value)) == [str, dict]:  # spaCy's training pair
            value = {"text": value[0]} | value[1]
        elif isinstance(value, list) and list(map(type, value)) == [list, list, str]:  # C3 and DREAM
            value = dict(zip(("passage", "questions", "id"), value, strict=True))
        if not isinstance(value, dict | str):
            raise UserError(
                f"{self._location}: not a JSON object. Write each row as one, with named columns."
            )
        self._advance_to(end)
        return value if isinstance(value, dict) else {"text": value}

    def make_syntax_error(self, cause: str) -> UserError:
        """Return the error for invalid JSON, explained by `cause`, at the current line."""
        return UserError(
            f"{self._location}: not valid JSON ({cause}). Write one object per line, or an array of them."
        )

    @property
    def _location(self) -> str:
        return f"{self._path}, line {self.line}"

    def _decode_next_value(self) -> tuple[Any, int]:
        """Return the next value and its end offset, extending the buffer until it holds all of the value."""
        while True:
            try:
                return _decode_value(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._buffer) - _MAX_TOKEN_LENGTH
                if (is_near_end or error.msg.startswith("Unterminated")) and self._fill_buffer():
                    continue
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                if line_offset := self._buffer.count("\n", self._offset, error.pos):
                    cause = f"{cause}, at line {self.line + line_offset}"
                raise self.make_syntax_error(cause) from error
            except RecursionError:
                raise limits.make_nesting_error(self._location) from None
            except ValueError as error:
                raise self.make_syntax_error("a number is too long") from error

    def _advance_to(self, offset: int) -> None:
        self.line += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def _fill_buffer(self) -> bool:
        """Double the unread part of the buffer, and return False at the end of the file.

        With doubling, a long row is decoded only a logarithmic number of times.
        """
        if (unread_size := len(self._buffer) - self._offset) > limits.MAX_RECORD_CHARACTERS:
            raise limits.make_size_error(self._location)
        blocks = []
        remaining_size = min(unread_size, limits.MAX_RECORD_CHARACTERS - unread_size)
        for block in self._blocks:
            blocks.append(block)
            remaining_size -= len(block)
            if remaining_size < 0:
                break
        if blocks:
            self._buffer = "".join([self._buffer[self._offset :], *blocks])
            self._offset = 0
        return bool(blocks)


def _compute_depth(value: Any) -> int:
    """Return the nesting depth of the lists and dicts in `value`, without recursion."""
    depth = 0
    level_values = [value]
    while containers := [element for element in level_values if isinstance(element, list | dict)]:
        depth += 1
        level_values = [
            element
            for container in containers
            for element in (container.values() if isinstance(container, dict) else container)
        ]
    return depth
