"""Translates recorded absolute paths after a run directory, or the project around it, has moved."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

_DEFAULT_STAGE_ROOTS = (Path(".cache/stages"), Path("runs/.cache/stages"))


def rebase_path(path: str, old_root: str | Path, new_root: str | Path) -> str:
    """Return `path` under `new_root` if it lies in `old_root`, and otherwise unchanged."""
    if not Path(path).is_relative_to(old_root):
        return path
    return str(Path(new_root, Path(path).relative_to(old_root)))


def list_moved_locations(recorded_path: Path, reference_path: Path, min_part_count: int) -> Iterator[Path]:
    """Yield the candidate locations of `recorded_path` if it moved with `reference_path`, nearest first.

    Each is a suffix of `recorded_path` with at least `min_part_count` components, joined to an ancestor of
    `reference_path`.
    """
    parts = recorded_path.parts[1:]
    for ancestor in (reference_path, *reference_path.parents):
        for start_index in range(len(parts) - min_part_count + 1):
            yield ancestor.joinpath(*parts[start_index:])


def locate_stage_root(stage_directories: Collection[str], run_dir: Path, *, has_moved: bool) -> Path:
    """Return the directory that now holds the recorded `stage_directories` of the run in `run_dir`.

    If `has_moved`, a cache that was moved or copied with the run takes precedence over the recorded one.
    """
    recorded_root = Path(next(iter(stage_directories))).parent
    if not has_moved and os.path.isdir(recorded_root):
        return recorded_root
    names = [Path(directory).name for directory in stage_directories]
    candidates = [
        *list_moved_locations(recorded_root, run_dir, min_part_count=2),
        *(parent / root for parent in run_dir.parents for root in _DEFAULT_STAGE_ROOTS),
    ]
    for root in filter(os.path.isdir, candidates):
        if any(os.path.isdir(root / name) for name in names):
            return root
    return recorded_root
