"""Escaping of control characters in users' text."""

import re

# Control characters, and bidirectional overrides, which reorder the text after them.
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_control_characters(text: str) -> str:
    """Return `text` with each control character replaced by its Python escape sequence."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
