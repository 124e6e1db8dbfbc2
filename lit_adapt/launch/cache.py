"""Lists and prunes the entries of a cache. Run directories are never modified."""

import logging
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lit_adapt.errors import UserError
from lit_adapt.formats.downloads import DOWNLOADS_DIRECTORY
from lit_adapt.formats.in_memory import IN_MEMORY_DIRECTORY
from lit_adapt.launch.ownership import is_run_directory_locked
from lit_adapt.launch.run_record import (
    RecordLink,
    get_stage_root,
    has_started,
    list_record_links,
    list_registered_runs,
    read_record,
)
from lit_adapt.launch.status import get_run_status
from lit_adapt.pipeline import store
from lit_adapt.pipeline.file_cache import FileCache
from lit_adapt.pipeline.overwrites import RUN_STATUS_FILE
from lit_adapt.pipeline.stage import KEY_LENGTH
from lit_adapt.storage.relocation import list_moved_locations
from lit_adapt.terminal import escape_control_characters

logger = logging.getLogger(__name__)

_MAX_SEARCH_DEPTH = 4
_SECONDS_PER_DAY = 86400


class CacheEntry(NamedTuple):
    """A stage's directory, or one of the cache's other directories."""

    directory: Path
    name: str
    size_bytes: int
    age_days: float
    """The time since its last modification."""
    run_dirs: list[Path]
    """The runs whose results or jobs refer to it."""
    is_stage: bool = True
    moved_run_dirs: Sequence[Path] = ()
    """The last known paths of runs that refer to it and still exist, but were not found."""


def list_cache(cache_dir: Path) -> list[CacheEntry]:
    """Return the entries of `cache_dir`, largest first."""
    run_dirs_by_stage: dict[str, list[Path]] = {}
    run_dirs = _find_runs(cache_dir)
    for run_dir in run_dirs:
        for stage in read_record(run_dir)["stages"]:
            run_dirs_by_stage.setdefault(Path(stage["dir"]).name, []).append(run_dir)
    links = [link for link in list_record_links(cache_dir) if _has_moved(link, run_dirs)]
    entries = [
        CacheEntry(
            directory,
            store.read_stage_name(directory),
            *_measure_size_and_age([directory]),
            run_dirs_by_stage.get(directory.name, []),
            moved_run_dirs=[link.run_dir for link in links if directory.name in link.stage_names],
        )
        for directory in store.Store(cache_dir).list_directories()
    ]
    non_stage_directories = {
        cache_dir / DOWNLOADS_DIRECTORY: "downloaded files",
        cache_dir / IN_MEMORY_DIRECTORY: "copies of in-memory data",
        FileCache(cache_dir).root: "digests of files",
    }
    entries += [
        CacheEntry(path, name, *_measure_size_and_age(paths), [], is_stage=False)
        for path, name in non_stage_directories.items()
        if (paths := _list_digest_paths(path))
    ]
    return sorted(entries, key=lambda entry: (-entry.size_bytes, entry.directory))


def prune_cache(
    cache_dir: Path, names: Sequence[str], *, remove_all: bool, min_age_days: float
) -> list[CacheEntry]:
    """Remove entries of `cache_dir` that are at least `min_age_days` old, and return them.

    It removes the entries `names`, or else all entries with `remove_all`, or else the stages that no run
    refers to. An entry that a queued or running run requires is never removed.
    """
    entries = list_cache(cache_dir)
    if unknown_names := set(names) - {entry.directory.name for entry in entries}:
        raise UserError(
            f"{cache_dir} has no {min(unknown_names)}. Give names from the first column of `lit-adapt cache`."
        )
    if any(
        entry.is_stage and not entry.run_dirs and store.is_stage_locked(entry.directory) for entry in entries
    ):
        raise UserError(
            "A selection, or a run whose directory has moved, is using the cache. Prune after it ends."
        )
    active_run_dirs = set(filter(_is_active, {run_dir for entry in entries for run_dir in entry.run_dirs}))
    removed_entries = []
    for entry in entries:
        is_unused = entry.is_stage and not (entry.run_dirs or entry.moved_run_dirs)
        is_selected = entry.directory.name in names if names else remove_all or is_unused
        is_in_use = active_run_dirs.intersection(entry.run_dirs) if entry.is_stage else active_run_dirs
        if is_selected and not is_in_use and entry.age_days >= min_age_days:
            if not entry.is_stage:
                for path in _list_digest_paths(entry.directory):
                    if path.is_dir():
                        shutil.rmtree(path)
                    else:
                        path.unlink()
            elif not store.remove_stage(entry.directory):
                continue
            removed_entries.append(entry)
    if not (names or remove_all):
        _log_deleted_runs(cache_dir, {entry.directory.name for entry in removed_entries})
    return removed_entries


def _has_moved(link: RecordLink, run_dirs: list[Path]) -> bool:
    """Return whether the record of `link` still exists, but not in any of `run_dirs`."""
    return link.is_linked and not any(link.path.samefile(run_dir / RUN_STATUS_FILE) for run_dir in run_dirs)


def _log_deleted_runs(cache_dir: Path, removed_names: set[str]) -> None:
    """Log the registered runs that have been deleted, and whose stages are among `removed_names`."""
    links = (link for link in list_record_links(cache_dir) if link.stage_names & removed_names)
    for run_dir in sorted({link.run_dir for link in links if not has_started(link.run_dir)}):
        logger.info(escape_control_characters(f"{run_dir} no longer exists, so its stages were removed."))


def _find_runs(cache_dir: Path) -> list[Path]:
    """Return the runs that may use `cache_dir`: those registered, and any moved or renamed nearby."""
    registered_dirs = list_registered_runs(cache_dir)
    moved_dirs = (
        path
        for run_dir in registered_dirs
        for path in list_moved_locations(run_dir, cache_dir, min_part_count=1)
    )
    run_dirs = set(filter(has_started, {*registered_dirs, *moved_dirs}))
    # A renamed run has no registration until a command opens it.
    roots = {Path.cwd(), cache_dir.parent, *(run_dir.parent for run_dir in (*registered_dirs, *run_dirs))}
    roots |= {Path(os.path.commonpath([cache_dir, run_dir])) for run_dir in registered_dirs}
    searched_depths: dict[Path, int] = {}
    for root in roots - {Path(cache_dir.anchor)}:
        nearby_run_dirs = _search_runs(root, _MAX_SEARCH_DEPTH, searched_depths)
        run_dirs.update(run_dir for run_dir in nearby_run_dirs if _may_use_cache(run_dir, cache_dir))
    return sorted({run_dir.resolve() for run_dir in run_dirs})


def _may_use_cache(run_dir: Path, cache_dir: Path) -> bool:
    """Return whether the run in `run_dir` is readable, and is not known to use another cache."""
    with suppress(UserError, OSError):
        stage_root = get_stage_root(run_dir)
        return not stage_root.is_dir() or stage_root.parent.samefile(cache_dir)
    return False


def _search_runs(directory: Path, depth: int, searched_depths: dict[Path, int]) -> Iterator[Path]:
    """Yield the runs up to `depth` levels below `directory`, skipping hidden directories."""
    if searched_depths.get(directory, -1) >= depth:
        return
    searched_depths[directory] = depth
    if has_started(directory):
        yield directory
    with suppress(OSError):
        for entry in list(os.scandir(directory)) if depth else ():
            if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                yield from _search_runs(Path(entry.path), depth - 1, searched_depths)


def _is_active(run_dir: Path) -> bool:
    """Return whether the run in `run_dir` is running or has queued jobs."""
    if is_run_directory_locked(run_dir):
        return True
    try:
        return any(status.state in ("running", "queued") for status in get_run_status(run_dir))
    except UserError:  # this machine cannot query the SLURM queue
        return not all(store.is_finished(Path(stage["dir"])) for stage in read_record(run_dir)["stages"])


def _list_digest_paths(directory: Path) -> list[Path]:
    """Return the paths in `directory` whose name is a digest. `cache_dir` may contain users' files too."""
    return [
        path
        for path in directory.glob("*")
        if re.fullmatch(rf"[0-9a-f]{{{KEY_LENGTH}}}(\.json|\.bin)?", path.name)
    ]


def _measure_size_and_age(paths: list[Path]) -> tuple[int, float]:
    """Return the total bytes under `paths`, and the days since their last modification."""
    size_bytes = 0
    last_mtime = 0.0
    for path in (path for root in paths for path in (root, *root.rglob("*"))):
        with suppress(FileNotFoundError):  # a running stage replaces its files
            file_stat = path.stat()
            size_bytes += file_stat.st_size * path.is_file()
            last_mtime = max(last_mtime, file_stat.st_mtime)
    return size_bytes, max(0, time.time() - last_mtime) / _SECONDS_PER_DAY
