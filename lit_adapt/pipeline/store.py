"""The stage store: one directory per stage, addressed by key and shared between runs."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_adapt.errors import UserError
from lit_adapt.formats.files import read_versioned_json, write_json, write_text
from lit_adapt.pipeline.stage import KEY_LENGTH, SNAPSHOT_DIRECTORY, Stage, Summary, get_stage_directory
from lit_adapt.storage.locks import acquire_lock, is_locked
from lit_adapt.training.loggers.history import METRICS_FILE, WANDB_ID_FILE

_MANIFEST_FILE = "manifest.json"
_FAILURE_FILE = "failure.txt"
_STALLS_FILE = "stalls.json"
_CHECKPOINT_PATTERN = "update-*.ckpt"
_RESUME_STATE_NAMES = (METRICS_FILE, WANDB_ID_FILE, SNAPSHOT_DIRECTORY, _STALLS_FILE)
_FORMAT = 1


def is_finished(directory: Path) -> bool:
    """Return whether the stage `directory` has a manifest."""
    return (directory / _MANIFEST_FILE).exists()


def read_failure(directory: Path) -> str | None:
    """Return the error of the last attempt in the stage `directory`, if it failed."""
    return (
        (directory / _FAILURE_FILE).read_text(encoding="utf-8")
        if (directory / _FAILURE_FILE).exists()
        else None
    )


def is_stage_locked(directory: Path) -> bool:
    """Return whether a process holds the lock on the stage `directory`."""
    return directory.exists() and is_locked(directory.with_suffix(".lock"))


def read_stage_name(directory: Path) -> str:
    """Return the name in the manifest of the stage `directory`, or `unfinished`."""
    with suppress(UserError, OSError):  # so that a damaged stage can be listed and removed
        return read_versioned_json(directory / _MANIFEST_FILE, _FORMAT)["name"]
    return "unfinished"


def remove_stage(directory: Path) -> bool:
    """Delete the stage `directory`, and return True. Return False if a process has locked it."""
    from filelock import FileLock, Timeout

    with suppress(Timeout), FileLock(directory.with_suffix(".lock"), timeout=0):
        # The manifest is deleted first, so that a partly deleted stage is not read as finished.
        (directory / _MANIFEST_FILE).unlink(missing_ok=True)
        shutil.rmtree(directory)
        return True
    return False


class Store:
    """The stage directories in `cache_dir/stages`."""

    def __init__(self, cache_dir: Path) -> None:
        self.root = cache_dir / "stages"

    def get_directory(self, stage: Stage) -> Path:
        """Return the directory of `stage`, which may not exist."""
        return get_stage_directory(self.root, stage)

    def list_directories(self) -> list[Path]:
        """Return the directories of all stored stages, finished or not."""
        paths = self.root.glob("*-" + "[0-9a-f]" * KEY_LENGTH)
        return [path for path in paths if path.is_dir() and not path.is_symlink()]

    def read_summary(self, stage: Stage) -> Summary | None:
        """Return the summary of `stage`, or None if it has not finished."""
        directory = self.get_directory(stage)
        return (
            read_versioned_json(directory / _MANIFEST_FILE, _FORMAT)["summary"]
            if is_finished(directory)
            else None
        )

    def read_failure(self, stage: Stage) -> str | None:
        """Return the error of the last attempt of `stage`, if it failed."""
        return read_failure(self.get_directory(stage))

    def find_arguments_by_name(self, stage: Stage) -> list[dict[str, Any]]:
        """Return the keyed arguments of each finished stage with the name of `stage`."""
        manifests = (
            read_versioned_json(path, _FORMAT) for path in self.root.glob(f"{stage.kind}-*/{_MANIFEST_FILE}")
        )
        return [manifest["arguments"] for manifest in manifests if manifest["name"] == stage.name]

    def lock_stage(self, stage: Stage) -> Any:
        """Return a context manager that waits for the lock on `stage` and holds it."""
        return acquire_lock(
            self.get_directory(stage).with_suffix(".lock"), "Waiting for another run that has this stage."
        )

    def lock_submission(self) -> Any:
        """Return a context manager in which no other process submits jobs for this store."""
        return acquire_lock(self.root / "submit.lock", "Waiting for another submission to end.")

    def prepare_directory(self, stage: Stage) -> None:
        """Empty the directory of `stage`, except for the files that resuming needs."""
        directory = self.get_directory(stage)
        directory.mkdir(exist_ok=True)
        for path in directory.iterdir():
            if path.match(_CHECKPOINT_PATTERN) or path.name in _RESUME_STATE_NAMES:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def write_manifest(self, stage: Stage, summary: Summary) -> None:
        """Mark `stage` as finished with `summary`, and delete its checkpoints."""
        directory = self.get_directory(stage)
        # Without fsync, a machine crash could leave a manifest beside partly written weights.
        for path in directory.rglob("*"):
            if path.is_file():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        write_json(
            directory / _MANIFEST_FILE,
            {"format": _FORMAT, "name": stage.name, **stage.description, "summary": summary},
        )
        for path in (*directory.glob(_CHECKPOINT_PATTERN), directory / _STALLS_FILE):
            path.unlink(missing_ok=True)

    def write_failure(self, stage: Stage, reason: str) -> None:
        """Record `reason` as the error of the last attempt of `stage`."""
        with suppress(OSError):  # the reason may be a full disk, and the log has it too
            write_text(self.get_directory(stage) / _FAILURE_FILE, reason)

    def clear_failure(self, stage: Stage) -> None:
        """Delete the recorded error of `stage`."""
        (self.get_directory(stage) / _FAILURE_FILE).unlink(missing_ok=True)

    def record_stalled_attempt(self, stage: Stage) -> int:
        """Record a timeout of `stage`. Return how many consecutive attempts wrote no checkpoint."""
        path = self.get_directory(stage) / _STALLS_FILE
        latest_checkpoint = max((file.name for file in path.parent.glob(_CHECKPOINT_PATTERN)), default="")
        previous_record = read_versioned_json(path, _FORMAT) if path.exists() else {}
        stall_count = (
            previous_record.get("count", 0) + 1
            if previous_record.get("newest", "") == latest_checkpoint
            else 0
        )
        write_json(path, {"format": _FORMAT, "newest": latest_checkpoint, "count": stall_count})
        return stall_count
