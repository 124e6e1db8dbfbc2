"""The exceptions that the command line reports without a traceback."""

import difflib
import errno
import os
import re
import reprlib
from collections.abc import Iterable

_DISK_FULL_MESSAGE = "The disk is full, or a quota or file size limit is reached"
# NumPy, safetensors and torch report a failed write with their own messages, and no errno.
_FAILED_WRITE_PATTERN = re.compile(
    "|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))
    + r"|\d+ requested and \d+ written|file write failed|unexpected pos \d+ vs \d+"
)
_MAX_MESSAGE_LENGTH = 4000
_MAX_VALUE_LENGTH = 200
_VALUE_REPR = reprlib.Repr(maxlevel=3, maxlist=10, maxtuple=10, maxdict=6, maxstring=120, maxother=120)


class UserError(Exception):
    """Invalid settings or input. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        # A message may quote a value that is a complete data set.
        super().__init__(abbreviate_text(message, _MAX_MESSAGE_LENGTH))


class TrainingError(Exception):
    """Training failed although the settings and input were valid."""


def abbreviate_text(text: str, max_length: int = _MAX_VALUE_LENGTH) -> str:
    """Return `text`, with its middle replaced by `...` if it is longer than `max_length`."""
    return text if len(text) <= max_length else f"{text[: max_length // 2]}...{text[-max_length // 2 :]}"


def format_value(value: object) -> str:
    """Return the `repr` of `value` on one line, abbreviated for an error message."""
    return abbreviate_text(re.sub(r"\s*\n\s*", " ", _VALUE_REPR.repr(value)))


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the closest of `choices` to the misspelled `word`, or else lists them."""
    choices = list(choices)
    if matches := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {matches[0]}?"
    return f"Choose from: {', '.join(choices)}."


def describe_storage_error(error: BaseException) -> str | None:
    """Return the cause and the fix if `error` is a write to a full or read-only file system, else None."""
    detail = str(error).partition("\n")[0]
    if isinstance(error, UserError | TrainingError):
        return None
    if _FAILED_WRITE_PATTERN.search(detail):
        return f"{_DISK_FULL_MESSAGE} ({detail}). Free some space, and run the same command again."
    if getattr(error, "errno", None) == errno.EROFS:
        return f"The file system is read-only ({detail}). Set run_dir and cache_dir to writable directories."
    return None
