"""The settings of `finetune` for classification, multi-label classification and regression."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from lit_adapt.config.learners import ClassifierStep, LongTextSettings
from lit_adapt.config.steps import Overflow, TransformerStep, keyed_unless, require, require_positive

_BASE_MODEL_LR = 3e-5
_BASE_MODEL_WIDTH = 768
_BASE_MODEL_DEPTH = 12
_MIN_DEFAULT_LR = 1e-5
_MAX_DEFAULT_LR = 1e-4
_WIDTH_KEYS = ("hidden_size", "dim", "d_model", "n_embd")
_DEPTH_KEYS = ("num_hidden_layers", "n_layers", "n_layer", "num_layers", "encoder_layers")


def compute_default_lr(model_config: Mapping[str, Any]) -> float:
    """Return a learning rate, to one digit, that is inversely proportional to the model's width x depth.

    `model_config` is the content of a transformers `config.json`. A size that it omits is a base model's.
    """
    width = next(filter(None, map(model_config.get, _WIDTH_KEYS)), _BASE_MODEL_WIDTH)
    depth = next(filter(None, map(model_config.get, _DEPTH_KEYS)), _BASE_MODEL_DEPTH)
    lr = _BASE_MODEL_LR * _BASE_MODEL_WIDTH * _BASE_MODEL_DEPTH / (width * depth)
    return float(f"{min(max(lr, _MIN_DEFAULT_LR), _MAX_DEFAULT_LR):.0e}")


@dataclass(frozen=True, kw_only=True)
class FinetuneStep(LongTextSettings, ClassifierStep, TransformerStep):
    """Fine-tuning a transformer with a new head."""

    training_function = "lit_adapt.methods.classification.stages:train_classifier"
    """The `module:name` of the function that trains a student with these settings."""

    auto_epochs: int = 5
    auto_min_steps: int = 300
    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate. Default: 3e-5 for 12 layers of width 768, and inversely proportional to layers
    x width, from 1e-5 to 1e-4."""
    weight_decay: float = 0.1
    mask_rate: float = field(default=0.0, metadata=keyed_unless(0.0))
    """The fraction of a training text's tokens that are replaced by the mask token, anew in each epoch."""
    drop_rate: float = field(default=0.0, metadata=keyed_unless(0.0))
    """The fraction of a training text's tokens that are deleted, anew in each epoch, which also saves time.
    With `long_texts=windows` they are masked."""
    layer_decay: float = field(default=1.0, metadata=keyed_unless(1.0))
    """Each layer's learning rate is this multiple of the next layer's. The last layer has `lr`."""
    head_lr_scale: float = field(default=1.0, metadata=keyed_unless(1.0))
    """The new head's learning rate is this multiple of `lr`."""
    ema_decay: float = field(default=0.0, metadata=keyed_unless(0.0))
    """Validate and export an exponential moving average of the weights, with this decay per update. 0
    disables it."""
    lm_weight: float = 0.0
    """The weight of an auxiliary language-model loss: a decoder's on the labelled texts, or an encoder's
    masked-LM loss on the task's texts and `task.unlabelled`. Not with `long_texts=windows`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("mask_rate", "drop_rate", "ema_decay"):
            require(self, name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")
        require(self, "layer_decay", 0 < self.layer_decay <= 1, "above 0 and at most 1")
        require_positive(self, "head_lr_scale")
        require(self, "lm_weight", 0 <= self.lm_weight < math.inf, "at least 0")
        require(self, "lm_weight", not self.lm_weight or self.long_texts != "windows", "0 with windows")

    @property
    def overflow(self) -> Overflow:
        return "chunks" if self.long_texts == "windows" else "truncate"

    @property
    def distillation_temperature(self) -> float:
        """The divisor of the logits in the loss on soft labels."""
        return 1.0

    def get_implied_defaults(self, overrides: dict[str, Any]) -> dict[str, Any]:
        return {} if self.lr is None else super().get_implied_defaults(overrides)

    def resolve_lr(self, model_config: Mapping[str, Any]) -> Self:
        """Return these settings with `lr`, if it is None, set to the default for `model_config`."""
        if self.lr is not None:
            return self
        resolved_settings = replace(self, lr=compute_default_lr(model_config))
        return replace(
            resolved_settings, **resolved_settings.get_implied_defaults({"lora_rank": self.lora_rank})
        )
