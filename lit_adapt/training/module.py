"""The base LightningModule: gradient accumulation, loss normalisation, clipping and logging."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal, Protocol

import lightning
import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from transformers import PreTrainedModel

from lit_adapt.config.steps import TrainingStep, TransformerStep
from lit_adapt.errors import UserError
from lit_adapt.metrics.scores import METRICS
from lit_adapt.nn.batch import IGNORE_INDEX, MicroBatch, get_attention_mask, pack_padded_inputs
from lit_adapt.nn.dropout import prepare_dropout
from lit_adapt.nn.forward import select_family
from lit_adapt.nn.linear import WeightCache
from lit_adapt.nn.lora import add_lora
from lit_adapt.training.optimizer import compute_lr_factor, make_optimizer


class UpdateRunner(Protocol):
    """Runs whole updates, including the optimizer's step. See `training.cuda_graphs`."""

    def supports_batch(self, batch: list[MicroBatch]) -> bool: ...
    def run_update(self, batch: list[MicroBatch]) -> Tensor: ...


def count_update_targets(batch: list[MicroBatch]) -> Tensor:
    """Return the numbers of targets and of auxiliary targets in `batch`, as floats on the host."""
    return torch.tensor([micro_batch.count_targets() for micro_batch in batch]).sum(dim=0).float()


class BaseModule(lightning.LightningModule, ABC):
    """Trains `model` on sequences of token ids. A subclass implements `compute_loss_sum`.

    A batch is a whole update: a list of micro-batches, or a padded batch from a transformers collator. The
    loss is the mean over all of its targets, regardless of how they are divided.
    """

    task_type: str | None = None
    """If set, validation computes this task type's metrics from `batch_statistics`."""
    label_level: Literal["sequence", "token"] | None = None
    """What each entry of a padded batch's `labels` refers to. None if the module needs its own DataModule."""
    supports_cuda_graphs: bool = False
    """Whether `compute_loss_sum` accepts the padding of `pad_to_buckets`, never synchronises with the host,
    and reads no Python state that changes between updates. A subclass does not inherit it."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.supports_cuda_graphs = vars(cls).get("supports_cuda_graphs", False)

    def __init__(
        self, model: Any, settings: TrainingStep, dropout: float | None = None, new_tokens: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.uses_fast_path = isinstance(model, PreTrainedModel) and select_family(model.float()) is not None
        self.weight_cache = WeightCache()
        self._merge_adapters = None
        if isinstance(settings, TransformerStep) and settings.lora_rank:
            self._merge_adapters = add_lora(
                model.float(),
                settings.lora_rank,
                settings.lora_alpha,
                new_head=getattr(settings, "new_head", False),
                new_tokens=new_tokens,
            )
        # `from_pretrained` returns a model in evaluation mode, and Lightning would preserve that.
        self.model = model.float().train()
        self.settings = settings
        self.batch_statistics: list[Any] = []
        """What `compute_loss_sum` has recorded for each micro-batch of the current validation."""
        self.elapsed_time_fraction = 0.0
        """The fraction of `max_time` that has passed, which `TimeLimit` updates."""
        self.writes_to_loggers = True
        """False if `MetricsLoggingCallback` forwards the logged metrics instead."""
        self.update_runner: UpdateRunner | None = None
        self._is_update_complete = False
        prepare_dropout(model, dropout)
        # Only JSON types, so that checkpoints load with `weights_only=True`. `save_hyperparameters`
        # would compare them here with the constructor's arguments, which raises for an array.
        self.hparams.update(json.loads(json.dumps(asdict(self.settings), default=str)))

    def setup(self, stage: str) -> None:
        self.save_hyperparameters(dict(self.hparams))  # so that Lightning also sends them to loggers

    @abstractmethod
    def compute_loss_sum(self, micro_batch: MicroBatch) -> Tensor:
        """Return the loss summed over the targets. With auxiliary targets, return both sums: (2,)."""

    def compute_mean_loss(self, micro_batch: MicroBatch, target_counts: Tensor) -> Tensor:
        """Return the contribution of `micro_batch` to the loss of an update with `target_counts` targets."""
        loss_sums = self.compute_loss_sum(micro_batch).reshape(-1)
        return (loss_sums / target_counts[: len(loss_sums)]).sum()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call `model` with these arguments, and return its output."""
        return self.model(*args, **kwargs)

    @property
    def has_adapters(self) -> bool:
        return self._merge_adapters is not None

    @property
    def reads_all_embeddings(self) -> bool:
        """Whether the loss can depend on the embeddings of tokens that are not in the batch."""
        return self.model.get_output_embeddings() is not None

    def get_trained_state(self) -> dict[str, Tensor]:
        """Return `state_dict()` without the weights that LoRA freezes, which the initial model has."""
        frozen_names = self._get_frozen_names()
        return {name: tensor for name, tensor in self.state_dict().items() if name not in frozen_names}

    def add_frozen_weights(self, trained_state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `trained_state` with the frozen weights that `get_trained_state` omits."""
        state = self.state_dict()
        return {name: state[name] for name in self._get_frozen_names()} | trained_state

    def _get_frozen_names(self) -> set[str]:
        parameters = self.named_parameters(remove_duplicate=False) if self.has_adapters else ()
        return {name for name, parameter in parameters if not parameter.requires_grad}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.get_trained_state()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.add_frozen_weights(checkpoint["state_dict"])

    def finish(self) -> None:
        """Merge any LoRA adapters after training, so that `model` can be saved for plain transformers."""
        if self._merge_adapters:
            self._merge_adapters(True)
            self._merge_adapters = None

    def get_merged_model(self) -> Any:
        """Return `model`, or a copy with its LoRA adapters merged. Training can continue afterwards."""
        return self._merge_adapters(False) if self._merge_adapters else self.model

    def convert_padded_batch(self, inputs: Mapping[str, Tensor]) -> MicroBatch:
        """Return the micro-batch for `inputs`, a batch with `labels` from a transformers collator."""
        if self.label_level is None:
            raise UserError(f"{type(self).__name__} does not take padded batches. Use its DataModule.")
        tokens = pack_padded_inputs(inputs)
        labels = inputs["labels"]
        if self.label_level == "token":
            labels = labels[get_attention_mask(inputs)]
            indices = (labels != IGNORE_INDEX).nonzero()[:, 0]
            return MicroBatch(tokens, labels[indices], indices)
        if self.task_type in ("regression", "multilabel"):
            labels = labels.float().reshape(len(labels), -1)
        return MicroBatch(tokens, labels, tokens.start_indices)

    def get_micro_batches(self, batch: Any) -> list[MicroBatch]:
        """Return `batch` if it is a list of micro-batches, and otherwise convert it as a padded batch."""
        if isinstance(batch, list) and all(isinstance(item, MicroBatch) for item in batch):
            return batch
        if not isinstance(batch, Mapping) or not {"input_ids", "labels"} <= batch.keys():
            contents = (
                f"the keys {list(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
            )
            raise UserError(
                f"A batch must be a mapping with input_ids and labels, got {contents}. "
                "Give the DataLoader a transformers collator as collate_fn."
            )
        return [move_data_to_device(self.convert_padded_batch(batch), self.device)]

    def teardown(self, stage: str) -> None:
        self.weight_cache = WeightCache()  # its copies are on the device that the module has just left

    def on_train_start(self) -> None:
        self.weight_cache = WeightCache()  # an interrupted fit has no teardown

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = self.get_micro_batches(batch)
        if self.update_runner and self.update_runner.supports_batch(batch):
            loss = self.update_runner.run_update(batch)
            self._is_update_complete = True
        else:
            loss = self._accumulate_gradients(batch)
        self.log("train_loss", loss, batch_size=1, sync_dist=True, logger=self._get_logger_option())
        return loss

    def _accumulate_gradients(self, batch: list[MicroBatch]) -> Tensor:
        """Backpropagate all micro-batches of `batch` but the last, and return the loss of the update."""
        target_counts = count_update_targets(batch).to(self.device, non_blocking=True)
        # Ranks average their gradients, so each divides by the mean count.
        target_counts = self.trainer.strategy.reduce(target_counts, reduce_op="mean")
        target_counts = torch.where(target_counts > 0, target_counts, 1.0)
        accumulated_loss = torch.zeros((), device=self.device)
        with self.weight_cache.activate():
            for micro_batch in batch[:-1]:
                loss = self.compute_mean_loss(micro_batch, target_counts)
                with torch.autocast(self.device.type, enabled=False):
                    self.trainer.strategy.backward(loss / self.trainer.accumulate_grad_batches, None)
                accumulated_loss += loss.detach()
            # Lightning runs the last backward pass, which is the one that synchronises ranks.
            return accumulated_loss + self.compute_mean_loss(batch[-1], target_counts)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if not self._is_update_complete:
            super().backward(loss, *args, **kwargs)

    def _get_logger_option(self) -> bool | None:
        return None if self.writes_to_loggers else False  # True would warn if the Trainer has no logger

    def on_validation_epoch_start(self) -> None:
        self._loss_sums = torch.zeros(2, device=self.device)
        self._target_counts = torch.zeros(2)
        self.batch_statistics = []

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        for micro_batch in self.get_micro_batches(batch):
            if not micro_batch.is_dummy:
                loss_sums = self.compute_loss_sum(micro_batch).reshape(-1)
                self._loss_sums[: len(loss_sums)] += loss_sums
                self._target_counts += torch.tensor(micro_batch.count_targets())

    def concatenate_statistics(self, batch_statistics: list[Any]) -> np.ndarray:
        """Return one row per example from the `batch_statistics` of all ranks."""
        return np.concatenate(batch_statistics)

    def compute_validation_metrics(self) -> dict[str, float]:
        """Return the metrics other than the loss, over all ranks. It is called once per validation."""
        if self.task_type is None:
            return {}
        shards = [self.batch_statistics] * self.trainer.world_size
        if len(shards) > 1:
            torch.distributed.all_gather_object(shards, self.batch_statistics)
        statistics = self.concatenate_statistics(
            [micro_batch_statistics for shard in shards for micro_batch_statistics in shard]
        )
        is_finite = np.isfinite(statistics).all()  # if False, the loss is also non-finite and training fails
        return {
            f"val_{name}": metric(statistics) if is_finite else np.nan
            for name, metric in METRICS[self.task_type].items()
        }

    def on_validation_epoch_end(self) -> None:
        # Reduced here and not by `log`, which hangs if a rank has nothing to log.
        totals = torch.stack([self._loss_sums, self._target_counts.to(self.device)])
        totals = self.trainer.strategy.reduce(totals, reduce_op="sum")
        (loss_sum, auxiliary_loss_sum), (target_count, auxiliary_count) = totals.tolist()
        if not target_count:
            return
        metrics = {"val_loss": loss_sum / target_count}
        if auxiliary_count:
            metrics["val_auxiliary_loss"] = auxiliary_loss_sum / auxiliary_count
        metrics |= self.compute_validation_metrics()
        if self.trainer.testing:
            metrics = {name.replace("val_", "test_", 1): value for name, value in metrics.items()}
        self.log_dict(metrics, logger=self._get_logger_option())

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, batch: Any, batch_idx: int) -> None:
        """Evaluate `batch` as validation does. The metrics' names start with `test_`."""
        self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def predict_step(self, batch: Mapping[str, Tensor], batch_idx: int) -> Tensor:
        """Return the predictions for `batch`, a padded batch from a transformers tokenizer or collator."""
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            # A DataModule's micro-batches are sorted by length, so their rows would be out of order.
            raise UserError(
                "predict_step needs a mapping with input_ids, in the order of your examples. "
                "Give it a DataLoader with a transformers collator as collate_fn, not a DataModule's loader."
            )
        return self.predict_padded_batch({name: tensor for name, tensor in batch.items() if name != "labels"})

    def predict_padded_batch(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the logits for `inputs`, or their argmax if the labels are per token."""
        logits = self(**inputs)[0]
        return logits.argmax(dim=-1) if self.label_level == "token" else logits.float()

    def get_lr_scale(self, parameter_name: str) -> float:
        """Return the factor of `settings.lr` for the parameter of `model` named `parameter_name`."""
        return 1.0

    def configure_optimizers(self) -> Any:
        # The fused kernel unscales fp16 gradients itself, which would be after they are clipped.
        is_fused = self.trainer.precision != "16-mixed"
        optimizer = make_optimizer(self.model, self.settings, fused=is_fused, get_lr_scale=self.get_lr_scale)
        total_updates = self.trainer.estimated_stepping_batches
        decays = self.settings.schedule == "linear"
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer,
            lambda update: compute_lr_factor(
                update, total_updates, self.settings.warmup, self.elapsed_time_fraction, decays=decays
            ),
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        if self._is_update_complete:
            return
        # Lightning's own clipping rejects fused optimizers under mixed precision.
        clip_threshold = gradient_clip_val or self.settings.max_grad_norm
        if gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(self.parameters(), clip_threshold)
        else:
            torch.nn.utils.clip_grad_norm_(
                self.parameters(), clip_threshold, foreach=self.device.type != "mps"
            )

    def optimizer_zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: Lightning calls it after `training_step`, which has already accumulated gradients."""

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        optimizer.step(closure=optimizer_closure)
        optimizer.zero_grad()
        self._is_update_complete = False
