"""The settings of the steps for `task.type=multiple_choice`."""

from dataclasses import dataclass, field

from lit_adapt.config.steps import UNKEYED, require, require_one_of, require_positive
from lit_adapt.formats.choices import ANSWER_FORMATS, CHOICE_COLUMNS
from lit_adapt.methods.classification.config import FinetuneStep
from lit_adapt.methods.self_training.config import SelfTrainStep


@dataclass(frozen=True, kw_only=True)
class ChoiceStep(FinetuneStep):
    """Fine-tuning an encoder to score each option. `batch_size` counts questions."""

    task_types = ("multiple_choice",)
    training_function = "lit_adapt.methods.multiple_choice.stages:train_on_questions"

    def __post_init__(self) -> None:
        super().__post_init__()
        # Noise could alter an option, and a letter is a position rather than a class that could be weighted.
        for name in ("mask_rate", "drop_rate", "lm_weight"):
            require(self, name, not getattr(self, name), "0 for multiple_choice")
        require(self, "loss", self.has_plain_loss, "cross_entropy with no class_weights, for multiple_choice")
        require(self, "long_texts", self.long_texts == "truncate", "truncate for multiple_choice")


@dataclass(frozen=True, kw_only=True)
class ChoiceMultitaskStep(ChoiceStep):
    """Training on the questions of other tasks. The next step continues with its head."""

    is_learner = False
    removes_lm_head = True

    auto_epochs: int = 2
    files: list[str] = field(default_factory=list, metadata=UNKEYED)
    """Paths or globs."""
    text: list[str] = field(default_factory=lambda: list(CHOICE_COLUMNS), metadata=UNKEYED)
    """As `task.text`, for these files."""
    label: str = field(default="answer", metadata=UNKEYED)
    """As `task.label`, for these files."""
    answer_format: str | None = field(default=None, metadata=UNKEYED)
    """As `task.answer_format`, for these files."""
    sample: int | None = field(default=None, metadata=UNKEYED)
    """The maximum number of questions."""
    per_seed: bool = field(default=False, metadata=UNKEYED)
    """Repeat the step for every seed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "sample")
        require(self, "text", len(self.text) == len(CHOICE_COLUMNS), "three columns")
        if self.answer_format is not None:
            require_one_of(self, "answer_format", *ANSWER_FORMATS)


@dataclass(frozen=True, kw_only=True)
class ChoiceSelfTrainStep(SelfTrainStep, ChoiceStep):
    """Self-training on the questions of `task.unlabelled`."""

    drop_rate: float = 0.0
    balance: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "balance", not self.balance, "false for multiple_choice, whose letters are not classes")
        require(
            self,
            "teacher_labels",
            not self.teacher_labels,
            "unset for multiple_choice (give those answers as steps.multitask.files)",
        )
