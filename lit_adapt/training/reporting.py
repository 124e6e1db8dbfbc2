"""Callbacks that measure throughput, show progress and log metrics."""

import time
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from lit_adapt.progress import create_progress_bar

LOG_INTERVAL = 10


class ThroughputMeter(Callback):
    """Counts the tokens and seconds of the training loop, with data loading but not validation or saving.

    All ranks hold the same values, so decisions based on them agree.
    """

    state_key = "Meter"  # stored in checkpoints

    def __init__(self) -> None:
        self.token_count = 0
        self.seconds = 0.0
        self._start_time = 0.0
        self._pause_time = 0.0

    def on_train_start(self, *_: Any) -> None:
        self._start_time = time.perf_counter()

    def on_validation_end(self, *_: Any) -> None:
        self._start_time = time.perf_counter()
        self._pause_time = self._pause_time and self._start_time

    def pause_timer(self) -> None:
        """Exclude the time until the next update starts."""
        self._pause_time = self._pause_time or time.perf_counter()

    def on_save_checkpoint(self, *_: Any) -> None:
        self.pause_timer()

    def on_train_batch_start(self, *_: Any) -> None:
        if self._pause_time:
            self._start_time += time.perf_counter() - self._pause_time
            self._pause_time = 0.0

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        token_count = sum(micro_batch.count_tokens() for micro_batch in batch)
        seconds = time.perf_counter() - self._start_time
        self._start_time += seconds
        if trainer.world_size > 1:
            local_values = [token_count, seconds / trainer.world_size]
            tokens_and_seconds = torch.tensor(local_values, dtype=torch.float64, device=module.device)
            token_count, seconds = trainer.strategy.reduce(tokens_and_seconds, reduce_op="sum").tolist()
        self.token_count += int(token_count)
        self.seconds += seconds

    def state_dict(self) -> dict[str, Any]:
        return {"tokens": self.token_count, "seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.token_count = state_dict["tokens"]
        self.seconds = state_dict["seconds"]


class ProgressCallback(Callback):
    """Shows one progress bar for all updates, with the remaining time."""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._bar = create_progress_bar("train", trainer.max_steps, "updates", initial=trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # Reading the loss synchronises with the GPU, so it is read only when the bar has been redrawn.
        if self._bar.update():
            self._bar.set_postfix(loss=f"{trainer.callback_metrics['train_loss']:.3f}", refresh=False)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        batch_count = int(sum(trainer.num_val_batches))
        self._validation_bar = create_progress_bar("validate", batch_count, "batches", delay=10)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._validation_bar.update()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._validation_bar.close()

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()


class MetricsLoggingCallback(Callback):
    """Sends the first, the last and every tenth update, and each validation, to the Trainer's loggers.

    The step is the number of completed updates. Lightning's own logging would omit the first and the last.
    """

    def __init__(self, meter: ThroughputMeter) -> None:
        self.meter = meter

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        module.writes_to_loggers = False
        self._logged_token_count = self.meter.token_count
        self._logged_seconds = self.meter.seconds

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        module.writes_to_loggers = True

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._learning_rate = trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        update = trainer.global_step
        if not trainer.loggers or (update % LOG_INTERVAL and update not in (1, trainer.max_steps)):
            return
        token_count = self.meter.token_count - self._logged_token_count
        metrics = {
            "train_loss": float(trainer.callback_metrics["train_loss"]),
            "lr": self._learning_rate,
            "tokens_per_second": token_count / (self.meter.seconds - self._logged_seconds),
            "total_updates": trainer.max_steps,
        }
        self._logged_token_count = self.meter.token_count
        self._logged_seconds = self.meter.seconds
        self._log_metrics(trainer, metrics)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        metrics = trainer.callback_metrics
        self._log_metrics(
            trainer, {name: float(metrics[name]) for name in metrics if name.startswith("val_")}
        )

    @staticmethod
    def _log_metrics(trainer: Trainer, metrics: dict[str, float]) -> None:
        for logger in trainer.loggers:
            logger.log_metrics(metrics, trainer.global_step)
