"""The settings that steps share (`steps.NAME.*`), their validation, and how they enter stage keys."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from lit_adapt.errors import UserError, format_value

UNKEYED = {"keyed": False}
"""Field metadata that excludes a setting from stage keys: it cannot change a result, or the planner turns
it into an argument that is keyed by content."""
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MIN_VALIDATION_INTERVAL = 50

type Overflow = Literal["truncate", "chunks", "blocks"]
"""What happens to tokens past `max_length`: they are dropped, become further examples, or join the next
text's."""


def keyed_unless(neutral_value: Any) -> dict[str, Any]:
    """Return field metadata that excludes the field from stage keys while it equals `neutral_value`.

    A field that is added with this metadata leaves the keys of stored stages unchanged.
    """
    return {"unkeyed_values": (neutral_value,)}


def keyed_as(key_name: str) -> dict[str, Any]:
    """Return field metadata that puts the field in stage keys under `key_name`, as stored stages have it."""
    return {"key_name": key_name}


def require(settings: Any, name: str, condition: bool, expected: str) -> None:
    """Unless `condition` holds, raise a `UserError` saying that the field `name` must be `expected`."""
    if not condition:
        raise UserError(f"{name} must be {expected}, got {format_value(getattr(settings, name))}.")


def require_one_of(settings: Any, name: str, *choices: str) -> None:
    """Raise a `UserError` unless the field `name` of `settings` is in `choices`."""
    require(settings, name, getattr(settings, name) in choices, f"one of {', '.join(choices)}")


def require_positive(settings: Any, *names: str) -> None:
    """Raise a `UserError` unless each field in `names` is None, or finite and positive."""
    for name in names:
        value = getattr(settings, name)
        require(settings, name, value is None or 0 < value < math.inf, "above 0")


@dataclass(frozen=True, kw_only=True)
class Step:
    """The base of every step's settings. Its class attributes and methods are the planner's hooks."""

    is_learner = False
    """Whether it ends a chain with a predictor."""
    is_first = False
    """Whether it would ignore any step before it."""
    is_few_shot = False
    """Whether it needs every labelled row, so that no dev split is held out by default."""
    creates_model = True
    needs_lm_head = False
    removes_lm_head = False
    task_types: ClassVar[tuple[str, ...] | None] = None
    """The only values of `task.type` that it supports. None is all."""
    parent_field: ClassVar[str | None] = None
    """A field that names the step whose settings this one inherits. See `can_inherit_from`."""

    like: str | None = field(default=None, metadata=UNKEYED)
    """The step that this one copies, with that step's overrides."""
    sweep: Any = field(default=None, metadata=UNKEYED)
    """A grid over this step's settings, such as `{lr: [3e-5, 1e-4]}`, or a list of combinations. Each arm
    uses the one that scores best on dev."""

    def __post_init__(self) -> None:
        """Validate the settings. Subclasses extend this."""

    def can_inherit_from(self, other: "Step") -> bool:
        """Return whether `parent_field` may name a step whose defaults are `other`."""
        return False

    def get_implied_defaults(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """Return the defaults that change because of `overrides`."""
        return {}

    def list_nested_learners(self) -> tuple[str, ...]:
        """Return the learners that this step plans after the same prefix. Their sweeps are decided first."""
        return ()

    def list_input_files(self) -> list[str]:
        """Return the paths that the step reads, other than data files. A run never overwrites them."""
        return []

    def shrink_for_debug(self) -> Self:
        """Return these settings, and any nested step's, at the size of a `debug=true` run."""
        nested = {name: value for name, value in vars(self).items() if isinstance(value, Step)}
        overrides: dict[str, Any] = {name: step.shrink_for_debug() for name, step in nested.items()}
        return replace(self, **overrides)


@dataclass(frozen=True, kw_only=True)
class TrainingStep(Step):
    """The settings of every step that updates weights. Adam's defaults are RoBERTa's."""

    epochs: int | None = None
    """Passes over the data."""
    max_steps: int | None = None
    """Updates. If `epochs` is also set, the lower limit applies."""
    auto_epochs: int = 1
    """Passes over the data when neither `epochs` nor `max_steps` is set."""
    auto_min_steps: int = 0
    """The minimum number of updates when neither `epochs` nor `max_steps` is set. A few epochs of a small
    task are too few updates to learn from."""
    max_time: str | None = None
    """A limit on training time: `90s`, `30m`, `2h` or `[DD:]HH:MM:SS`, counted across resumes, without
    validation or saving. The learning-rate schedule follows the elapsed time if that is ahead of the
    updates."""
    batch_size: int = 16
    """Examples per update, across all devices."""
    lr: float = 1e-4
    """The peak learning rate of AdamW (betas 0.9 and 0.98, epsilon 1e-6)."""
    warmup: float = 0.06
    """The fraction of training over which the learning rate rises."""
    schedule: str = "linear"
    """After warm-up, the learning rate decays to zero (`linear`) or is `constant`."""
    weight_decay: float = 0.01
    """For matrices, not biases or normalisation weights."""
    max_grad_norm: float = 1.0
    """Gradients are clipped to this norm."""
    max_length: int | None = None
    """Tokens per example, special ones included, or words for `vampire`. Default: 512, or the model's limit
    if lower."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "epochs", "max_steps", "auto_epochs", "batch_size", "lr", "max_grad_norm")
        require(self, "warmup", 0 <= self.warmup < 1, "at least 0 and below 1")
        require_one_of(self, "schedule", "linear", "constant")
        require(self, "weight_decay", 0 <= self.weight_decay < math.inf, "at least 0")
        require(self, "max_length", self.max_length is None or self.max_length >= 8, "at least 8")
        require(self, "max_time", self.max_seconds != 0, "a time such as 90s, 30m, 2h or 01:30:00")

    @property
    def max_seconds(self) -> float | None:
        """`max_time` in seconds, or 0 if it is not a valid time."""
        if self.max_time is None:
            return None
        if match := re.fullmatch(r"(\d+\.?\d*)([smhd]?)", self.max_time):
            return float(match[1]) * _SECONDS_PER_UNIT[match[2] or "s"]
        if re.fullmatch(r"\d{1,9}(:\d{1,9}){2,3}", self.max_time):
            components = map(int, reversed(self.max_time.split(":")))
            return sum(
                component * unit
                for component, unit in zip(components, _SECONDS_PER_UNIT.values(), strict=False)
            )
        return 0

    @property
    def overflow(self) -> Overflow:
        """How texts longer than `max_length` are handled, for estimates of time and memory."""
        return "truncate"

    def count_updates_per_epoch(self, example_count: int) -> int:
        """Return the number of batches in `example_count` examples."""
        return math.ceil(example_count / self.batch_size)

    def count_updates(self, example_count: int) -> int:
        """Return the planned number of updates for `example_count` training examples."""
        updates_per_epoch = self.count_updates_per_epoch(example_count)
        limits = [
            limit for limit in (self.max_steps, self.epochs and self.epochs * updates_per_epoch) if limit
        ]
        return min(limits) if limits else max(self.auto_epochs * updates_per_epoch, self.auto_min_steps)

    def shrink_for_debug(self) -> Self:
        return replace(
            super().shrink_for_debug(), epochs=None, max_steps=2, batch_size=min(self.batch_size, 4)
        )


@dataclass(frozen=True, kw_only=True)
class TransformerStep(TrainingStep):
    """Training that starts from a pretrained transformer."""

    lora_rank: int | None = None
    """Train LoRA adapters of this rank, and merge them at the end. The default `lr` is then ten times
    higher."""
    lora_alpha: int | None = None
    """Default: twice the rank."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "lora_rank", "lora_alpha")

    def get_implied_defaults(self, overrides: dict[str, Any]) -> dict[str, Any]:
        # Adapters barely change at the learning rate that suits full fine-tuning.
        return {"lr": round(10 * self.lr, 12)} if overrides.get("lora_rank") else {}


@dataclass(frozen=True, kw_only=True)
class ValidatedStep(TrainingStep):
    """Training with early stopping, which restores the weights that validate best."""

    validate_every: int | None = None
    """Updates between validations. Default: the smallest number of whole epochs with at least 50 updates.
    The last weights are always validated."""
    patience: int = 3
    """Stop after this many consecutive validations with no improvement. The lower dev loss breaks a tie.
    `vampire` uses its topics' coherence."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "validate_every", "patience")

    def get_validation_interval(self, example_count: int) -> int:
        """Return the number of updates between validations, for `example_count` training examples."""
        # On a small task an epoch is a few updates, and early stopping would end training before it learns.
        updates_per_epoch = self.count_updates_per_epoch(example_count)
        return self.validate_every or updates_per_epoch * math.ceil(
            _MIN_VALIDATION_INTERVAL / updates_per_epoch
        )


ENUMERATED_SETTINGS = frozenset(
    {
        "activation",
        "embedding",
        "head",
        "kl_annealing",
        "long_texts",
        "loss",
        "masking",
        "max_time",
        "method",
        "metric",
        "objective",
        "packing",
        "precision",
        "schedule",
        "weighting",
    }
)
"""Settings whose values are option names that lit-adapt defines, and so may be logged and shared."""
