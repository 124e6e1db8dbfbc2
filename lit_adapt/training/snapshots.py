"""Snapshots of the model at evenly spaced points of training."""

from collections.abc import Callable
from typing import Any

from lightning import Callback

from lit_adapt.training.reporting import ThroughputMeter


class SnapshotCallback(Callback):
    """Calls `save_snapshot` with each index from 1 to `count`, evenly spaced before the end of training.

    `records` survives a resume. For each call it has the `update`, the `tokens` trained on until then, and
    the call's result under `kept`.
    """

    state_key = "Snapshots"  # stored in checkpoints

    def __init__(self, count: int, save_snapshot: Callable[[int], Any]) -> None:
        self.count = count
        self.save_snapshot = save_snapshot
        self.records: list[dict[str, Any]] = []

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        for index in range(len(self.records) + 1, self.count + 1):
            is_due = trainer.global_step >= trainer.max_steps * index // (self.count + 1)
            if is_due or module.elapsed_time_fraction >= index / (self.count + 1):
                meter = next(
                    callback for callback in trainer.callbacks if isinstance(callback, ThroughputMeter)
                )
                meter.pause_timer()
                snapshot_result = self.save_snapshot(index)
                self.records.append(
                    {"update": trainer.global_step, "tokens": meter.token_count, "kept": snapshot_result}
                )

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self.records}  # this key and `kept` are in stored checkpoints

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.records = state_dict["taken"]
