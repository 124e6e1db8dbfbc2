"""Regularizers: layer-wise learning rates, weight averaging and an auxiliary masked-LM head."""

import re
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lit_adapt.nn.batch import PackedBatch
from lit_adapt.nn.forward import (
    compute_token_states,
    compute_vocabulary_logits,
    select_family,
    select_kernels,
)
from lit_adapt.nn.pretrained import is_class_head

_LAYER_INDEX = re.compile(r"\.(\d+)\.")
_EMBEDDING_NAME = re.compile(r"embed|\b(wte|wpe|shared)\b")


def find_last_layer_index(model: nn.Module) -> int:
    """Return the highest layer index in the parameter names of `model`."""
    matches = (_LAYER_INDEX.search(name) for name, _ in model.named_parameters())
    return max((int(match[1]) for match in matches if match), default=0)


def compute_lr_scale(
    parameter_name: str, last_layer_index: int, layer_decay: float, head_lr_scale: float
) -> float:
    """Return the learning-rate multiplier of the parameter `parameter_name`.

    The classification head has `head_lr_scale` and the last layer has 1. Each earlier layer, and then the
    embeddings, have `layer_decay` times the multiplier of the next (Howard and Ruder 2018).
    """
    if is_class_head(parameter_name):
        return head_lr_scale
    if match := _LAYER_INDEX.search(parameter_name):
        return layer_decay ** (last_layer_index - int(match[1]))
    return layer_decay ** (last_layer_index + 1) if _EMBEDDING_NAME.search(parameter_name) else 1.0


class WeightAveraging(Callback):
    """Validates and ends training on an exponential moving average of the trainable weights.

    The average is bias-corrected, so it excludes the initial weights. Lightning's `WeightAveraging`
    restores the raw weights before `on_validation_end`, where early stopping copies the best ones. Here the
    average stays in the module until the next update starts, and so no order of callbacks is assumed.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self._inactive_weights: list[Tensor] = []
        """The average or, while the module holds the average, the raw weights."""
        self._is_average_active = False
        self._averaged_updates = 0

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._synchronize_weights(trainer, module, use_average=False)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._synchronize_weights(trainer, module, use_average=True)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._synchronize_weights(trainer, module, use_average=True)

    @torch.no_grad()
    def _synchronize_weights(self, trainer: Trainer, module: LightningModule, *, use_average: bool) -> None:
        """Add the last update to the average, then put the average or the raw weights into `module`."""
        if not trainer.global_step:
            return
        weights: list[Tensor] = [weight for weight in module.parameters() if weight.requires_grad]
        # A checkpoint's tensors are loaded on the CPU.
        self._inactive_weights = [tensor.to(module.device) for tensor in self._inactive_weights]
        if not self._inactive_weights:
            self._inactive_weights = [weight.clone() for weight in weights]
        elif trainer.global_step > self._averaged_updates:
            fraction = (1 - self.decay) / (1 - self.decay**trainer.global_step)
            torch._foreach_lerp_(self._inactive_weights, weights, fraction)
        self._averaged_updates = trainer.global_step
        if use_average != self._is_average_active:
            for weight, inactive_weight in zip(weights, self._inactive_weights, strict=True):
                active_weight = weight.clone()
                weight.copy_(inactive_weight)
                inactive_weight.copy_(active_weight)
            self._is_average_active = use_average

    def state_dict(self) -> dict[str, Any]:
        return {
            "inactive_weights": self._inactive_weights,
            "is_average_active": self._is_average_active,
            "averaged_updates": self._averaged_updates,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._inactive_weights = state_dict["inactive_weights"]
        self._is_average_active = state_dict["is_average_active"]
        self._averaged_updates = state_dict["averaged_updates"]


class MaskedLMHead(nn.Module):
    """The head of `masked_lm` on the encoder of `classifier`.

    The head is frozen, except for output embeddings that are tied to the encoder's input embeddings. It is
    discarded after training, and under DDP every trainable weight then has a gradient in the labelled pass.
    """

    def __init__(self, masked_lm: Any, classifier: Any) -> None:
        super().__init__()
        masked_lm.requires_grad_(False)
        self._family = select_family(masked_lm)
        output_embeddings = masked_lm.get_output_embeddings()
        if output_embeddings.weight is masked_lm.get_input_embeddings().weight:
            output_embeddings.weight = classifier.get_input_embeddings().weight
        setattr(masked_lm, masked_lm.base_model_prefix, classifier.base_model)
        # Only the head is registered, so that checkpoints hold the encoder once.
        self.layers = nn.ModuleList(
            child for child in masked_lm.children() if child is not classifier.base_model
        )
        self._unregistered = {"masked_lm": masked_lm}
        self.layers.train()

    def forward(self, classifier: Any, batch: PackedBatch, token_indices: Tensor) -> Tensor:
        """Return the (len(token_indices), vocab_size) logits of `batch`."""
        masked_lm = self._unregistered["masked_lm"]
        if self._family is None:
            return compute_vocabulary_logits(masked_lm, batch, token_indices)
        # `classifier` carries the options for gradient checkpointing and compilation.
        states = compute_token_states(classifier, batch, token_indices)
        with select_kernels(classifier):
            return self._family(masked_lm, batch).apply_vocabulary_head(states)
