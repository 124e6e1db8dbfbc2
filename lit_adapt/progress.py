"""Output on standard error: progress bars, log messages, and the relayed output of workers."""

import logging
import os
import sys
import threading
from typing import Any, Self

from tqdm import tqdm

from lit_adapt.terminal import escape_control_characters

REDRAW_SECONDS_VARIABLE = "LIT_ADAPT_REDRAW_SECONDS"
"""Set for a worker process, whose standard error is a pipe even when its parent's is a terminal."""


class _ProgressBar(tqdm):
    # tqdm's default is a multiprocessing lock, which starts a resource tracker process.
    _lock = threading.RLock()


def create_progress_bar(
    description: str | None, total: int | None, unit: str, *, initial: int = 0, delay: float = 0
) -> tqdm:
    """Return a progress bar on stderr for `total` items of `unit`, starting at `initial`.

    It is disabled if `description` is None, and hidden for the first `delay` seconds. If stderr is not a
    terminal, it is redrawn every 30 seconds instead of every 0.1.
    """
    redraw_seconds = float(os.environ.get(REDRAW_SECONDS_VARIABLE, 0.1 if sys.stderr.isatty() else 30))
    return _ProgressBar(
        desc=description and escape_control_characters(description),
        disable=description is None,
        total=total,
        initial=initial,
        unit=f" {unit}",
        delay=delay,
        mininterval=redraw_seconds,
        maxinterval=60,
        smoothing=0.05,
        dynamic_ncols=True,
    )


def _print_line(line: str) -> None:
    """Print `line` on standard error, above any bars, without interleaving it with another thread's."""
    _ProgressBar.write(line, file=sys.stderr)


class OutputRelay:
    """Prints a worker process's output with `prefix` before each line.

    The unterminated last line, which is the worker's progress bar, gets a row of its own in a terminal. In a
    log file each redraw is a line.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = escape_control_characters(prefix)
        self._partial_line = b""
        self._status_bar = _ProgressBar(
            bar_format="{desc}", leave=False, dynamic_ncols=True, disable=not sys.stderr.isatty()
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._status_bar.close()

    def write(self, chunk: bytes) -> None:
        """Print the complete lines in `chunk`, and buffer its unterminated last line."""
        *lines, partial_line = (self._partial_line + chunk).split(b"\n")
        for line in filter(None, map(self._format_line, lines)):
            _print_line(line)
        _, carriage_return, last_redraw = partial_line.rpartition(b"\r")
        self._partial_line = carriage_return + last_redraw
        if not self._status_bar.disable:
            self._status_bar.set_description_str(self._format_line(partial_line))
        elif carriage_return and (line := self._format_line(partial_line)):
            _print_line(line)

    def _format_line(self, line: bytes) -> str:
        text = line.rpartition(b"\r")[2].decode(errors="replace").rstrip()
        return text and f"{self._prefix}: {escape_control_characters(text)}"


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which notebooks and progress bars replace after import."""

    def emit(self, record: logging.LogRecord) -> None:
        _print_line(self.format(record))


def configure_logging() -> None:
    """Send the package's INFO messages to stderr, unless the root logger has a handler, as Lightning does."""
    logger = logging.getLogger("lit_adapt")
    logger.setLevel(logging.INFO)
    if not logging.getLogger().hasHandlers():
        logger.addHandler(_StderrHandler())
        logger.propagate = False
