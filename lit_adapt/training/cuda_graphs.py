"""Each update as one CUDA graph: the forward and backward passes, gradient clipping and AdamW."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from lit_adapt.nn.batch import MicroBatch
from lit_adapt.nn.families import get_family
from lit_adapt.nn.hardware import Hardware
from lit_adapt.nn.kernels.cuda_graphs import MAX_PADDED_TOKENS, CudaGraphRunner, pad_to_buckets
from lit_adapt.nn.kernels.flash_attention import supports_flash_attention
from lit_adapt.training.module import BaseModule, count_update_targets

_MAX_MICRO_BATCHES = 2  # larger updates rarely repeat a combination of shapes
_GRADIENT_HOOKS = (
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
)


def can_use_cuda_graphs(module: BaseModule, hardware: Hardware) -> bool:
    """Return whether the updates of `module` can run as CUDA graphs on `hardware`."""
    settings = hardware.settings
    if not (settings.cuda_graphs and module.supports_cuda_graphs and module.uses_fast_path):
        return False
    # DDP's hooks, fp16's gradient scaler and the recomputation of dropout all run on the host.
    if settings.world_size > 1 or hardware.precision != "bf16-mixed" or settings.gradient_checkpointing:
        return False
    if hardware.device.type != "cuda" or not getattr(get_family(module.model), "supports_cuda_graphs", False):
        return False
    config = module.model.config
    device = torch.device("cuda", torch.cuda.current_device())
    return supports_flash_attention(device, torch.bfloat16, config.hidden_size // config.num_attention_heads)


class CudaGraphUpdates(Callback):
    """Runs a module's updates through a `CudaGraphRunner`, unless another callback needs the gradients.

    Updates of more than `max_captured_tokens` tokens get the same padding but run eagerly. Dropout masks
    depend on the padding, so results are thus independent of the free memory.
    """

    def __init__(self, max_captured_tokens: int) -> None:
        self.max_captured_tokens = max_captured_tokens

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if any(is_overridden(hook, callback) for callback in trainer.callbacks for hook in _GRADIENT_HOOKS):
            return
        self._module: BaseModule = module
        self._optimizer = trainer.optimizers[0]
        self._runner: CudaGraphRunner | None = CudaGraphRunner(self._apply_update, module.device)
        module.update_runner = self
        trainer.datamodule.is_host_batch = self.supports_batch

    def on_train_end(self, trainer: Any, module: Any) -> None:
        module.update_runner = None
        trainer.datamodule.is_host_batch = None
        self._runner = None  # frees the graphs' memory

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, module)

    def supports_batch(self, batch: list[MicroBatch]) -> bool:
        """Return whether `batch` is small, and has only the fields that `pad_to_buckets` pads."""
        return (
            len(batch) <= _MAX_MICRO_BATCHES
            and all(micro_batch.source is None and micro_batch.details is None for micro_batch in batch)
            and sum(micro_batch.count_tokens() for micro_batch in batch) <= MAX_PADDED_TOKENS
        )

    def run_update(self, batch: list[MicroBatch]) -> Tensor:
        """Update the parameters from `batch`, which is on the host, and return its loss."""
        assert self._runner
        has_token_targets = self._module.label_level == "token"
        return self._runner.run(
            [pad_to_buckets(micro_batch, has_token_targets=has_token_targets) for micro_batch in batch],
            count_update_targets(batch).clamp(min=1),
            torch.tensor([group["lr"] for group in self._optimizer.param_groups]),
            can_capture=max(micro_batch.count_tokens() for micro_batch in batch) <= self.max_captured_tokens,
        )

    def _apply_update(self, batch: list[MicroBatch], target_counts: Tensor, learning_rates: Tensor) -> Tensor:
        module = self._module
        losses = []
        with module.weight_cache.activate():
            for micro_batch in batch:
                loss = module.compute_mean_loss(micro_batch, target_counts)
                with torch.autocast(module.device.type, enabled=False):
                    loss.backward()
                losses.append(loss.detach())
        with (
            torch.autocast(module.device.type, enabled=False),
            _use_device_learning_rates(self._optimizer, learning_rates),
        ):
            module.configure_gradient_clipping(self._optimizer)
            self._optimizer.step()
            self._optimizer.zero_grad()
        return torch.stack(losses).sum()


@contextmanager
def _use_device_learning_rates(optimizer: torch.optim.Optimizer, learning_rates: Tensor) -> Iterator[None]:
    """Make `optimizer` read `learning_rates` on the device. Outside, its rates are still floats."""
    is_capturing = learning_rates.is_cuda and torch.cuda.is_current_stream_capturing()
    saved_groups = [dict(group) for group in optimizer.param_groups]
    for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
        group.update(lr=learning_rate, capturable=is_capturing)
    try:
        yield
    finally:
        for group, saved_group in zip(optimizer.param_groups, saved_groups, strict=True):
            group.update(saved_group)
