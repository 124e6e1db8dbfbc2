"""The settings of students, which train on a teacher's predictions."""

from dataclasses import dataclass, field, replace
from typing import Self

from lit_adapt.config.learners import LossSettings
from lit_adapt.config.steps import UNKEYED, require, require_positive
from lit_adapt.methods.classification.config import FinetuneStep


@dataclass(frozen=True, kw_only=True)
class StudentStep(FinetuneStep):
    """The classifier that trains on an ensemble's soft labels."""

    auto_epochs: int = 2
    auto_min_steps: int = 100
    lr: float = 5e-5
    """The peak learning rate."""
    temperature: float = 2.0
    """Divides the logits of both the ensemble and the student."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "temperature")
        require(self, "loss", self.has_plain_loss, "cross_entropy with no class_weights, for soft labels")

    @property
    def distillation_temperature(self) -> float:
        return self.temperature


@dataclass(frozen=True, kw_only=True)
class SelfTrainSettings(LossSettings):
    """The settings of self-training for every task type. A step combines them with its student's."""

    teachers: list[str] = field(default_factory=lambda: ["finetune"], metadata=UNKEYED)
    """The learner steps whose mean prediction labels the text. Each step has the same weight. For `qa` with
    no labelled rows, the teacher is `zero_shot`."""
    teacher_seeds: int = field(default=3, metadata=UNKEYED)
    """The number of seeds of each of `teachers`."""
    share_teachers: bool = field(default=True, metadata=UNKEYED)
    """Use the run's own seeds as teachers for each other. If false, or with `task.shots` or `per_seed`
    adaptation, each seed trains `teacher_seeds` teachers of its own."""
    teacher_labels: str | None = field(default=None, metadata=UNKEYED)
    """A file of texts with any other model's labels, probabilities or spans, which replaces `teachers`."""
    unlabelled: int = field(default=10_000, metadata=UNKEYED)
    """The maximum number of unlabelled rows that `teachers` label."""
    temperature: float = 0.5
    """The soft labels are raised to the power 1 / `temperature` and normalised, so values below 1 sharpen."""
    confident_fraction: float = 1.0
    """Train on this fraction of the rows, the most confident first. For classification it applies to each
    predicted label."""
    gold_fraction: float = 0.0
    """Repeat the labelled rows until they are about this fraction of an epoch. They occur at least once."""
    final_steps: int = field(default=60, metadata=UNKEYED)
    """Updates on the labelled rows alone, after the student's training. 0 skips them."""
    final_lr_scale: float = field(default=0.2, metadata=UNKEYED)
    """The learning rate of those updates, as a multiple of `lr`."""
    rounds: int = field(default=1, metadata=UNKEYED)
    """The number of students. Each is the teacher of the next, and the best on dev is exported."""
    fallback: bool = field(default=True, metadata=UNKEYED)
    """Export this seed's model of the first of `teachers` if it scores higher on dev than the student."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "teacher_seeds", "unlabelled", "temperature", "final_lr_scale", "rounds")
        require(self, "teachers", bool(self.teachers), "a list of learner steps, such as [finetune]")
        require(self, "confident_fraction", 0 < self.confident_fraction <= 1, "above 0 and at most 1")
        require(self, "gold_fraction", 0 <= self.gold_fraction <= 0.9, "from 0 to 0.9")
        require(self, "final_steps", self.final_steps >= 0, "at least 0")
        require(self, "loss", self.has_plain_loss, "cross_entropy with no class_weights, for soft labels")

    def count_gold_repeats(self, pseudo_labelled_count: int, gold_count: int) -> int:
        """Return how often each of `gold_count` labelled rows occurs in an epoch, for `gold_fraction`."""
        odds = self.gold_fraction / (1 - self.gold_fraction)
        return max(1, round(odds * pseudo_labelled_count / max(1, gold_count)))

    def list_nested_learners(self) -> tuple[str, ...]:
        """Return the steps that this one plans, whose sweeps must be settled before it."""
        if self.teacher_labels:
            return (self.teachers[0],) if self.fallback else ()
        return tuple(self.teachers)

    def shrink_for_debug(self) -> Self:
        return replace(
            super().shrink_for_debug(),
            teacher_seeds=1,
            unlabelled=8,
            final_steps=min(self.final_steps, 2),
            rounds=min(self.rounds, 2),
        )


@dataclass(frozen=True, kw_only=True)
class SelfTrainStep(SelfTrainSettings, FinetuneStep):
    """Self-training. The training settings are the student's.

    `max_length`, `long_texts` and `lora_rank` default to those of `finetune`.
    """

    auto_epochs: int = 4
    auto_min_steps: int = 600
    batch_size: int = 32
    drop_rate: float = 0.3
    balance: bool = True
    """Rescale the probabilities of `teachers` so that their mean equals the label distribution of the
    labelled rows."""
