"""Settings shared by the steps that train on labelled rows."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from lit_adapt.config.steps import Step, ValidatedStep, require, require_one_of, require_positive

LABEL_TYPES: tuple[str, ...] = ("classification", "multilabel", "regression")
"""The task types whose prediction is computed from one row of logits per example."""
SPAN_TYPES = ("ner", "qa")
"""The task types whose targets are spans of the input text."""


@dataclass(frozen=True, kw_only=True)
class LossSettings(Step):
    """The loss function and its class weights."""

    loss: str = "cross_entropy"
    """Or `focal`, `dice`, `dsc`, `tversky`. For a reader, Dice sums over a window's positions."""
    class_weights: Any = None
    """`balanced`, or a map from labels to weights, where omitted labels have weight 1. Not for readers."""
    focal_gamma: float = 2.0
    """The exponent in `focal`."""
    dice_smoothing: float = 1.0
    """Added to the numerator and the denominator in `dice`, `dsc` and `tversky`."""
    dice_squared: bool = True
    """Square the terms of the denominator, in `dice` and `dsc`."""
    dsc_alpha: float = 0.01
    """The exponent in `dsc`."""
    tversky_beta: float = 0.7
    """The weight of false negatives in `tversky`. False positives have weight 1 - `tversky_beta`."""

    @property
    def has_plain_loss(self) -> bool:
        """Whether the loss is unweighted cross-entropy."""
        return self.loss == "cross_entropy" and self.class_weights is None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_of(self, "loss", "cross_entropy", "focal", "dice", "dsc", "tversky")
        require_positive(self, "dice_smoothing")
        for name in ("focal_gamma", "dsc_alpha"):
            require(self, name, 0 <= getattr(self, name) < math.inf, "at least 0")
        require(self, "tversky_beta", 0 <= self.tversky_beta <= 1, "from 0 to 1")
        require(self, "class_weights", self._are_weights_valid(), "balanced, or a map such as {rare: 5}")

    def _are_weights_valid(self) -> bool:
        if not isinstance(self.class_weights, dict):
            return self.class_weights in (None, "balanced")
        try:
            return all(0 < float(weight) < math.inf for weight in self.class_weights.values())
        except (TypeError, ValueError):
            return False


@dataclass(frozen=True, kw_only=True)
class LongTextSettings(Step):
    """The truncation strategy for texts that exceed `max_length`."""

    long_texts: str = "truncate"
    """`truncate` keeps the start of the text, `head_tail` its start and end, and `windows` all of it."""
    max_windows: int = 8
    """The maximum number of windows per text. A longer text gets this many, evenly spaced."""

    @property
    def truncation_options(self) -> dict[str, Any]:
        """These settings as keyword arguments of `encode_examples`."""
        return {"long_texts": self.long_texts, "max_windows": self.max_windows}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_of(self, "long_texts", "truncate", "head_tail", "windows")
        require_positive(self, "max_windows")


@dataclass(frozen=True, kw_only=True)
class ClassifierStep(LossSettings, ValidatedStep):
    """Training for classification, multi-label classification or regression."""

    is_learner = True
    task_types: ClassVar[tuple[str, ...] | None] = LABEL_TYPES
