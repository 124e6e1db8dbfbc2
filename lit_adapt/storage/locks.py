"""Inter-process file locks, which the operating system releases when their process ends."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lit_adapt.terminal import escape_control_characters

logger = logging.getLogger(__name__)


@contextmanager
def acquire_lock(path: Path, waiting_message: str) -> Iterator[None]:
    """Hold the lock file `path`. If another process holds it, log `waiting_message` and block."""
    from filelock import FileLock, Timeout  # slow to import, and `plan` and `status` seldom need it

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        logger.info(escape_control_characters(waiting_message))
        lock.acquire(poll_interval=0.5)
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    """Return whether a process holds the lock file `path`. An unreadable file counts as unlocked."""
    if not path.exists():
        return False
    from filelock import FileLock, Timeout

    try:
        with FileLock(path, timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)
