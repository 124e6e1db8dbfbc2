"""Replaces a set of files in a directory as one transaction.

New files are written to a staging directory. Renaming the journal into place commits them. The old
files are then moved out and the new ones in, and the journal becomes the manifest. The next command
rolls forward a commit whose process was killed, and discards staged files that have no journal.

A file is deleted only if its digest shows that lit-adapt wrote it. Any other file at a destination path
moves to `previous/`.
"""

import filecmp
import logging
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from lit_adapt.storage.locks import acquire_lock
from lit_adapt.storage.manifest import (
    FORMAT,
    STATE_DIRECTORY,
    FileEntry,
    flush_to_disk,
    get_digest,
    get_signature,
    matches_entry,
    read_manifest,
    write_durably,
)
from lit_adapt.terminal import escape_control_characters

logger = logging.getLogger(__name__)

PREVIOUS_DIRECTORY = "previous"
_MANIFEST = f"{STATE_DIRECTORY}/manifest.json"
_JOURNAL = f"{STATE_DIRECTORY}/journal.json"
_LOCK = f"{STATE_DIRECTORY}/commit.lock"
_SCRATCH = f"{STATE_DIRECTORY}/scratch"
_STAGING = f"{_SCRATCH}/new"
_MIN_LINKED_BYTES = 2**20


def is_under(name: str, prefixes: Iterable[str]) -> bool:
    """Return whether the relative path `name` is one of `prefixes`, or lies in one."""
    return any(name == prefix or name.startswith(f"{prefix}/") for prefix in prefixes)


class Transaction:
    """The next set of files in `directory`: those written to `staging_directory`, copied or retained."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.staging_directory = directory / _STAGING
        self._old_files: dict[str, FileEntry] = read_manifest(directory / _MANIFEST)["files"]
        self._retained_files: dict[str, FileEntry] = {}
        self._source_signatures: dict[str, list[Any]] = {}
        self._archived_prefixes: list[str] = []
        self._untracked_directories: list[str] = []

    def is_tracked(self, name: str) -> bool:
        """Return whether the manifest lists the relative path `name`."""
        return name in self._old_files

    def list_files(self) -> list[str]:
        """Return the relative paths of the files that earlier transactions wrote."""
        return list(self._old_files)

    def track_files(self, names: Iterable[str]) -> None:
        """Track the files `names`, which no manifest lists. They may have been edited, so none is deleted."""
        for name in names:
            self._old_files.setdefault(name, {})

    def archive(self, prefixes: Iterable[str]) -> None:
        """Move the old files under `prefixes` to `previous/` instead of deleting them."""
        self._archived_prefixes += prefixes

    def retain(self, prefixes: Collection[str]) -> None:
        """Leave the old files under `prefixes` where they are, unless they are staged again."""
        self._retained_files |= {
            name: entry for name, entry in self._old_files.items() if is_under(name, prefixes)
        }

    def reserve_directory(self, name: str) -> None:
        """Move the directory `name` to `previous/` if none of its files is tracked.

        Otherwise the user's files and the new files would be merged in one directory.
        """
        has_tracked_file = any(
            is_under(old_name, [name]) and (not entry or matches_entry(self.directory / old_name, entry))
            for old_name, entry in self._old_files.items()
        )
        path = self.directory / name
        if not has_tracked_file and (path.is_file() or any(path.glob("*"))):
            self._untracked_directories.append(name)

    def copy_file(
        self, source: Path, name: str, source_id: str, transform: Callable[[Path], None] | None = None
    ) -> None:
        """Make `name` a copy of `source`, whose producer is `source_id`.

        Neither file is read if both are unchanged since the last transaction. `transform` edits the copy in
        place, and `source_id` must then identify it too.
        """
        target = self.directory / name
        entry = self._old_files.get(name, {})
        source_signature = [source_id, *(get_signature(source) or ())]
        signature = get_signature(target)
        if signature and not self._is_archived(name):
            if entry.get("source") == source_signature and entry["signature"] == signature:
                self._retained_files[name] = entry
                return
            if (
                not transform
                and signature[0] == source.stat().st_size
                and get_digest(target) == get_digest(source)
            ):
                self._retained_files[name] = {
                    "sha256": get_digest(target),
                    "signature": signature,
                    "source": source_signature,
                }
                return
        (self.staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, self.staging_directory / name)
        if transform:
            transform(self.staging_directory / name)
        self._source_signatures[name] = source_signature

    def is_unchanged(self, name: str) -> bool:
        """Return whether the staged content of `name` is what was last written there."""
        return not self._is_archived(name) and matches_entry(
            self.staging_directory / name, self._old_files.get(name)
        )

    def is_unedited(self, prefixes: Collection[str]) -> bool:
        """Return whether every old file under `prefixes` exists with the content that was written."""
        return all(
            matches_entry(self.directory / name, entry)
            for name, entry in self._old_files.items()
            if is_under(name, prefixes)
        )

    def unstage_if_unchanged(self, name: str) -> None:
        """Keep `name`, with any edits, if its staged content equals what was last written there."""
        if self.is_unchanged(name) and (self.directory / name).is_file():
            (self.staging_directory / name).unlink()
            self.retain([name])

    def _is_archived(self, name: str) -> bool:
        return is_under(name, self._archived_prefixes + self._untracked_directories)

    def commit(self, scope: Collection[str]) -> None:
        """Replace the old files under the prefixes in `scope` with the new set."""
        staged_files = {}
        for path in sorted(filter(Path.is_file, self.staging_directory.rglob("*"))):
            name = path.relative_to(self.staging_directory).as_posix()
            flush_to_disk(path)
            entry: FileEntry = {"sha256": get_digest(path), "signature": get_signature(path) or []}
            if name in self._source_signatures:
                entry["source"] = self._source_signatures[name]
            staged_files[name] = entry
        out_of_scope_files = {
            name: entry for name, entry in self._old_files.items() if not is_under(name, scope)
        }
        files = out_of_scope_files | self._retained_files | staged_files
        journal = {
            "format": FORMAT,
            "files": files,
            "staged": list(staged_files),
            "foreign": self._untracked_directories,
            "archived": self._archived_prefixes,
            "replaced": {
                name: entry
                for name, entry in self._old_files.items()
                if name in staged_files or name not in files
            },
        }
        # Hashing comes first, so that only renames lie between the old state and the new.
        moves = _plan_moves(self.directory, journal)
        write_durably(self.directory / _JOURNAL, journal, self.directory / _SCRATCH / "journal.json")
        try:
            _apply_moves(self.directory, journal, moves)
        except BaseException:
            if (self.directory / _JOURNAL).exists():
                _roll_back(self.directory, moves)
            raise


@contextmanager
def open_transaction(directory: Path) -> Iterator[Transaction]:
    """Lock `directory`, finish any interrupted commit, and yield a transaction for the caller to commit."""
    with acquire_lock(directory / _LOCK, f"Waiting for another command to finish writing {directory}."):
        if (directory / _JOURNAL).exists():
            journal = read_manifest(directory / _JOURNAL)
            _apply_moves(directory, journal, _plan_moves(directory, journal))
        shutil.rmtree(directory / _SCRATCH, ignore_errors=True)
        try:
            (directory / _STAGING).mkdir(parents=True)
            yield Transaction(directory)
        finally:
            if not (directory / _JOURNAL).exists():
                shutil.rmtree(directory / _SCRATCH, ignore_errors=True)


def recover_transaction(directory: Path) -> None:
    """Finish the commit in `directory` that is in progress or was interrupted, if there is one."""
    if os.path.exists(directory / _SCRATCH) and os.access(directory / STATE_DIRECTORY, os.W_OK):
        with open_transaction(directory):
            pass


def recover_export(model_directory: Path) -> None:
    """Finish any commit in the run directory of which `model_directory` is `models/ARM`."""
    recover_transaction(Path(os.path.abspath(model_directory)).parent.parent)


def write_state_file(directory: Path, name: str, content: dict[str, Any]) -> None:
    """Atomically write `content` to the JSON file `name` in `directory`, without listing it in the manifest.

    The temporary file is in the staging directory, so the next transaction removes it after a crash.
    """
    with open_transaction(directory) as transaction:
        write_durably(directory / name, content, transaction.staging_directory / name)


Move = tuple[Path, Path]
"""A source and a destination."""


def _plan_moves(directory: Path, journal: dict[str, Any]) -> list[Move]:
    """Return the outstanding moves of `journal`: all old files out, and then the new files in."""
    pending_names = [name for name in journal["staged"] if (directory / _STAGING / name).exists()]
    # Once a staged file has been moved in, a directory of that name holds the new files.
    untracked_names = journal["foreign"] if pending_names == journal["staged"] else []
    removed_names = [name for name in journal["replaced"] if name not in journal["files"]]
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    candidates = (directory / PREVIOUS_DIRECTORY / f"{timestamp}-{index}" for index in count(1))
    archive_directory = next(path for path in candidates if not path.exists())
    moves = [(directory / name, archive_directory / name) for name in untracked_names]
    for index, name in enumerate([*pending_names, *removed_names]):
        if not is_under(name, untracked_names):
            path = directory / name
            entries = journal["replaced"].get(name), journal["files"].get(name)
            if not is_under(name, journal["archived"]) and any(
                matches_entry(path, entry) for entry in entries
            ):
                moves.append((path, directory / _SCRATCH / f"old-{index}"))
            else:
                moves.append((path, archive_directory / name))
    moves = [move for move in moves if os.path.lexists(move[0])]
    return moves + [(directory / _STAGING / name, directory / name) for name in pending_names]


def _apply_moves(directory: Path, journal: dict[str, Any], moves: list[Move]) -> None:
    """Perform `moves`, and then rename `journal`'s file to the manifest of `directory`."""
    for source, destination in moves:
        _move_path(source, destination)
    os.replace(directory / _JOURNAL, directory / _MANIFEST)
    archive_moves = [move for move in moves if move[1].is_relative_to(directory / PREVIOUS_DIRECTORY)]
    _log_archived_files(directory, journal, archive_moves)
    for source, destination in archive_moves:
        with suppress(OSError):  # a file system without hard links keeps both copies
            _link_to_archived_copy(directory, source.relative_to(directory), destination)
    _remove_empty_parents(directory, [source for source, _ in moves])


def _link_to_archived_copy(directory: Path, name: Path, path: Path) -> None:
    """Replace the large file `path` with a hard link to an identical `previous/*/name`, if there is one."""
    if path.is_symlink() or path.stat().st_size < _MIN_LINKED_BYTES:
        return
    for archived_path in (archive / name for archive in (directory / PREVIOUS_DIRECTORY).iterdir()):
        if (
            archived_path != path
            and archived_path.is_file()
            and not archived_path.is_symlink()
            and filecmp.cmp(archived_path, path, shallow=False)
        ):
            os.link(archived_path, directory / _SCRATCH / "link")
            os.replace(directory / _SCRATCH / "link", path)
            return


def _roll_back(directory: Path, moves: list[Move]) -> None:
    """Revert the completed `moves`. If that fails too, the journal remains for the next command."""
    for source, destination in reversed(moves):
        if os.path.lexists(destination) and not os.path.lexists(source):
            _move_path(destination, source)
        _remove_empty_parents(directory, [destination])
    (directory / _JOURNAL).unlink()


def _move_path(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        shutil.move(source, destination)  # a rename, unless a subdirectory links to another file system
    except BaseException:
        if source.is_file():
            destination.unlink(missing_ok=True)  # a partial copy
        raise


def _remove_empty_parents(directory: Path, paths: list[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            for parent in path.relative_to(directory).parents[:-1]:
                (directory / parent).rmdir()


def _log_archived_files(directory: Path, journal: dict[str, Any], moves: list[Move]) -> None:
    """Log the names that `moves` transferred to `previous/`, with one name per archived prefix."""
    if not moves:
        return
    names = []
    for source, _ in moves:
        name = source.relative_to(directory).as_posix()
        names.append(next((prefix for prefix in journal["archived"] if is_under(name, [prefix])), name))
    timestamp = moves[0][1].relative_to(directory / PREVIOUS_DIRECTORY).parts[0]
    archive_directory = directory / PREVIOUS_DIRECTORY / timestamp
    message = f"Moved old or edited files to {archive_directory}: {', '.join(dict.fromkeys(names))}"
    logger.info(escape_control_characters(message))
