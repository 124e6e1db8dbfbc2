"""Checkpoints within a stage, from which the same command resumes exactly."""

import errno
import logging
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_adapt import interrupts
from lit_adapt.errors import TrainingError, UserError
from lit_adapt.formats.files import replace_atomically
from lit_adapt.nn.embedding_subset import SUBSET_PARAMETER

logger = logging.getLogger(__name__)

_FORMAT = 2
"""Format 2 may omit frozen weights and unused embedding rows. Format 1 is identical but omits neither."""
_RETAINED_CHECKPOINT_COUNT = 2


def _list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints in `directory`, newest first."""
    return sorted(directory.glob("update-*.ckpt"), reverse=True)


def _load_checkpoint(path: Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def has_embedding_subset(path: Path) -> bool:
    """Return whether the checkpoint at `path` holds an `EmbeddingSubset` instead of the full table."""
    return any(name.endswith(SUBSET_PARAMETER) for name in _load_checkpoint(path)["state_dict"])


def find_checkpoint(directory: Path) -> tuple[Path | None, int]:
    """Return the newest readable checkpoint in `directory` and its update count, or `(None, 0)`."""
    for path in _list_checkpoints(directory):
        try:
            checkpoint = _load_checkpoint(path)
        except Exception as error:  # the exception type depends on where the file is corrupt
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise  # a file system error must not discard the progress
            logger.warning("Skipping %s, which cannot be read (%s).", path.name, type(error).__name__)
            continue
        if checkpoint.get("format") not in (1, _FORMAT):
            raise UserError(
                f"{path} has an unknown format. Upgrade lit-adapt, or remove it to restart the stage."
            )
        return path, checkpoint["global_step"]
    return None, 0


class AtomicCheckpointIO(TorchCheckpointIO):
    """Saves by an atomic rename. Lightning's plugin copies across file systems and ignores some errors."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path = Path(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            previous_paths = _list_checkpoints(path.parent)
            fallback = (
                f"The previous checkpoint, {previous_paths[0].name}, is kept"
                if previous_paths
                else "There is no previous checkpoint"
            )
            raise TrainingError(
                f"Could not save {path} ({cause}). {fallback}. Free some disk space or fix the permissions, "
                "then run the command again."
            ) from error


class PreemptionCheckpoint(Callback):
    """Saves checkpoints to `directory`, and raises `Interrupted` after a signal.

    Both happen only between updates, after any validation, when all ranks agree. A checkpoint is due every
    `interval_updates` updates, every `interval_minutes` minutes, and after a signal. Each update's dropout is
    seeded from `seed`, so a checkpoint needs no random state.
    """

    def __init__(
        self, directory: Path | None, interval_updates: int | None, interval_minutes: float, seed: int
    ) -> None:
        self.directory = directory
        self.interval_updates = interval_updates
        self.interval_minutes = interval_minutes
        self.seed = seed
        self._is_saving = False

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        interrupts.install_handlers()  # replaces Lightning's handler, which can deadlock and saves nothing
        self._saved_update = trainer.global_step
        self._saved_time = time.monotonic()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        update = trainer.global_step
        signal_number = interrupts.received_signal
        is_overdue = time.monotonic() - self._saved_time >= 60 * self.interval_minutes
        if trainer.world_size > 1:
            stop_and_save_flags = torch.tensor([signal_number, int(is_overdue)], device=module.device)
            torch.distributed.all_reduce(stop_and_save_flags, torch.distributed.ReduceOp.MAX)
            signal_number, is_overdue = stop_and_save_flags.tolist()
        is_scheduled = self.interval_updates and update % self.interval_updates == 0
        if (signal_number or is_overdue or is_scheduled) and self.directory and update > self._saved_update:
            self._save_checkpoint(trainer, self.directory / f"update-{update:09}.ckpt")
        if signal_number:
            raise interrupts.Interrupted(signal_number)
        seed = int(np.random.SeedSequence([self.seed, update, trainer.global_rank]).generate_state(1)[0])
        _seed_generators(seed, module.device)

    def _save_checkpoint(self, trainer: Trainer, path: Path) -> None:
        self._is_saving = True
        trainer.save_checkpoint(path, weights_only=False)
        self._is_saving = False
        self._saved_update = trainer.global_step
        self._saved_time = time.monotonic()
        if trainer.is_global_zero:
            # A checkpoint newer than `path` is corrupt, and `find_checkpoint` has skipped it.
            paths = [other_path for other_path in _list_checkpoints(path.parent) if other_path <= path]
            for old_path in paths[_RETAINED_CHECKPOINT_COUNT:]:
                old_path.unlink()

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not self._is_saving:  # a user's ModelCheckpoint
            return
        checkpoint["format"] = _FORMAT
        # Lightning has already counted the batch that it is about to train on.
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        for counts in (progress["total"], progress["current"]):
            counts["ready"] = counts["completed"]
        progress["is_last_batch"] = False


def _seed_generators(seed: int, device: torch.device) -> None:
    """Like `torch.manual_seed`, which also formats a stack trace for each unused backend and so is slow."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
