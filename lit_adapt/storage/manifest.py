"""The manifest of an output directory: the files that lit-adapt wrote there, and their digests."""

import hashlib
import json
import os
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, TypedDict

from lit_adapt.errors import UserError
from lit_adapt.formats.files import read_versioned_json

STATE_DIRECTORY = ".lit-adapt"
"""The subdirectory of an output directory that holds its manifest, locks and staged files."""
FORMAT = 1
_MIN_CACHED_DIGEST_BYTES = 2**20


class FileEntry(TypedDict, total=False):
    """One written file. An empty entry is a file of unknown content, which is never deleted."""

    sha256: str
    signature: list[int]
    """Its size and modification time when it was written."""
    source: list[Any]
    """The identifier, size and modification time of the file that it is a copy of."""


def read_manifest(path: Path) -> dict[str, Any]:
    """Return the manifest or journal at `path`, or an empty one. `files` has entries by relative path."""
    if not path.is_file():
        return {"files": {}}
    manifest = read_versioned_json(path, FORMAT)
    names = [name for key in ("files", "staged", "replaced", "foreign") for name in manifest.get(key, ())]
    for name in names:
        relative_path = PurePosixPath(name)
        if relative_path.is_absolute() or ".." in relative_path.parts or not relative_path.parts:
            raise UserError(f"{path} names {name!r}, which is outside its directory. Remove {path}.")
    return manifest


def write_durably(path: Path, content: dict[str, Any], temporary_path: Path) -> None:
    """Atomically replace `path` with `content` as JSON, by renaming `temporary_path`."""
    try:
        temporary_path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        flush_to_disk(temporary_path)
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Call `fsync` on the file `path`."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def get_signature(path: Path) -> list[int] | None:
    """Return the size and modification time of `path`, or None if it is not a file."""
    if not path.is_file():
        return None
    file_stat = path.stat()
    return [file_stat.st_size, file_stat.st_mtime_ns]


def compute_digest(path: Path) -> str:
    """Read `path` and return its SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_digest(path: Path) -> str:
    """Return the SHA-256 of `path`. A large file is read again only if its inode has changed."""
    file_stat = path.stat()
    if file_stat.st_size < _MIN_CACHED_DIGEST_BYTES:
        return compute_digest(path)
    return _get_cached_digest(
        path, file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
    )


@lru_cache(maxsize=1024)
def _get_cached_digest(path: Path, *inode_state: int) -> str:
    return compute_digest(path)


def matches_entry(path: Path, entry: FileEntry | None) -> bool:
    """Return whether `path` is a regular file with exactly the content that `entry` records."""
    if not entry or path.is_symlink() or not path.is_file():
        return False
    return path.stat().st_size == entry["signature"][0] and get_digest(path) == entry["sha256"]
