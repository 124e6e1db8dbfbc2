"""Atomic replacement of a single output file, which fails if the user has edited that file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lit_adapt.errors import UserError
from lit_adapt.formats.files import read_versioned_json
from lit_adapt.storage.locks import acquire_lock
from lit_adapt.storage.manifest import FORMAT, STATE_DIRECTORY, compute_digest, flush_to_disk, write_durably

_DIGESTS_FILE = "digests.json"


def check_replaceable(path: Path, *, overwrite: bool) -> list[str]:
    """Raise `UserError` unless `path` is absent, is an unedited output, or `overwrite` is set.

    Returns the digest of an unedited output as a list of one, and otherwise an empty list.
    """
    record_path = _get_state_directory(path) / _DIGESTS_FILE
    is_recorded = path.is_file() and record_path.is_file()
    if is_recorded and (digest := compute_digest(path)) in read_versioned_json(record_path, FORMAT)["sha256"]:
        return [digest]
    if path.exists() and not overwrite:
        cause = (
            "has changed since lit-adapt wrote it" if is_recorded else "exists and is not a recorded output"
        )
        raise UserError(f"{path} {cause}. Name another output, or add --overwrite to replace it.")
    return []


@contextmanager
def replace_output_file(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path with the name of `path`, and rename it to `path` if the block succeeds."""
    state_directory = _get_state_directory(path)
    scratch_directory = state_directory / "scratch"
    with acquire_lock(state_directory / "lock", f"Waiting for another command that is writing {path}."):
        shutil.rmtree(scratch_directory, ignore_errors=True)  # from a process that was killed
        try:
            scratch_directory.mkdir()
            staged_path = scratch_directory / path.name
            yield staged_path
            flush_to_disk(staged_path)
            # Both digests are recorded, since a kill before the rename leaves the old file.
            digests = [compute_digest(staged_path), *check_replaceable(path, overwrite=overwrite)]
            record = {"format": FORMAT, "sha256": digests}
            write_durably(state_directory / _DIGESTS_FILE, record, scratch_directory / "record")
            os.replace(staged_path, path)
        finally:
            shutil.rmtree(scratch_directory, ignore_errors=True)


def _get_state_directory(path: Path) -> Path:
    return path.parent / STATE_DIRECTORY / "outputs" / path.name
