"""Callbacks that stop training: on a time limit, on divergence, and early with the best weights."""

import math
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from lit_adapt.errors import TrainingError
from lit_adapt.training.reporting import LOG_INTERVAL, ThroughputMeter


class TimeLimit(Callback):
    """Stops training when `meter` has counted `max_seconds`, including the time before any resume."""

    def __init__(self, max_seconds: float, meter: ThroughputMeter) -> None:
        self.max_seconds = max_seconds
        self.meter = meter

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        module.elapsed_time_fraction = self.meter.seconds / self.max_seconds

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self.on_train_start(trainer, module)
        trainer.should_stop |= module.elapsed_time_fraction >= 1


def _make_divergence_error(trainer: Trainer) -> TrainingError:
    hint = ", or set trainer.precision=32" if trainer.precision == "16-mixed" else ""
    return TrainingError(f"Training diverged by update {trainer.global_step}. Lower the step's lr{hint}.")


class DivergenceCheck(Callback):
    """Raises `TrainingError` if the loss or the final weights are not finite, so that nothing is exported.

    The fp16 gradient scaler cannot repair such a loss: it only skips overflows of the backward pass.
    """

    def __init__(self) -> None:
        self._losses: list[torch.Tensor] = []

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._losses.append(trainer.callback_metrics["train_loss"])
        # Reading the loss synchronises with a GPU, which logging does at this interval anyway.
        if module.device.type == "cpu" or trainer.global_step % LOG_INTERVAL == 0:
            self._check_finite(trainer, self._losses)
            self._losses.clear()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        weight_sums = [weight.detach().sum(dtype=torch.float32) for weight in module.parameters()]
        self._check_finite(trainer, [*self._losses, *weight_sums])

    @staticmethod
    def _check_finite(trainer: Trainer, scalars: list[torch.Tensor]) -> None:
        if not torch.stack(scalars).isfinite().all():
            raise _make_divergence_error(trainer)


class EarlyStoppingWithRestore(Callback):
    """Stops when `monitor` has not improved for `patience` validations, and restores the best weights.

    A tie in the metric is broken by the lower loss: ties are common on a small dev set, and should not stop
    a model that is still learning.
    """

    state_key = "BestWeights"  # stored in checkpoints

    def __init__(self, monitor: str, patience: int, *, higher_is_better: bool = True) -> None:
        self.monitor = monitor
        self.patience = patience
        self.sign = 1 if higher_is_better else -1
        self.history: list[dict[str, float]] = []
        self.best: dict[str, float] = {"update": 0, "score": -self.sign * math.inf, "loss": math.inf}
        self._best_weights: dict[str, torch.Tensor] = {}
        self._wait_count = 0

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # makes Lightning validate the last weights, even off schedule

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        score = float(trainer.callback_metrics[self.monitor])
        loss = float(trainer.callback_metrics["val_loss"])
        if not math.isfinite(loss):
            raise _make_divergence_error(trainer)
        self.history.append({"update": trainer.global_step, "score": score, "loss": loss})
        if (self.sign * score, -loss) > (self.sign * self.best["score"], -self.best["loss"]):
            self.best = self.history[-1]
            self._wait_count = 0
            self._best_weights.clear()
            if not trainer.should_stop:
                state = module.get_trained_state()
                self._best_weights = {name: weight.to("cpu", copy=True) for name, weight in state.items()}
        else:
            self._wait_count += 1
            trainer.should_stop |= self._wait_count >= self.patience

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        if self._best_weights:
            module.load_state_dict(module.add_frozen_weights(self._best_weights))
            self._best_weights.clear()

    def state_dict(self) -> dict[str, Any]:
        # These keys are in stored checkpoints.
        return {
            "history": self.history,
            "best": self.best,
            "_weights": self._best_weights,
            "_waited": self._wait_count,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]
        self.best = state_dict["best"]
        self._best_weights = state_dict["_weights"]
        self._wait_count = state_dict["_waited"]
