"""The arguments of the stages of `zero_shot`, `pet` and `ipet`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lit_adapt.config.steps import keyed_as, keyed_unless
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.split import Split
from lit_adapt.methods.classification.plan import ClassifierArguments
from lit_adapt.methods.pet.config import PETStep
from lit_adapt.methods.pet.patterns import Verbalizer
from lit_adapt.methods.self_training.config import StudentStep
from lit_adapt.pipeline.stage import ModelSource, Output, StageArguments, TextSource, TrainingArguments, Work

VERBALIZER_FILE = "verbalizer.yaml"


@dataclass(frozen=True, kw_only=True, eq=False)
class ClozeArguments(StageArguments):
    """The arguments of a stage that runs the masked LM `model` on patterns, without training it."""

    model: ModelSource
    labels: list[str]
    text_columns: list[str]
    max_length: int | None
    trainer: TrainerConfig


@dataclass(frozen=True, kw_only=True, eq=False)
class VerbalizerSearchArguments(ClozeArguments):
    """Selects label words from the vocabulary of `unlabelled`, by their scores on `train`."""

    kind = "verbalizer"
    runner = "lit_adapt.methods.pet.stages:run_verbalizer_search"

    method: str
    patterns: list[str]
    words_per_label: int = field(metadata=keyed_as("per_label"))
    train: Split
    unlabelled: Output
    seed: int


@dataclass(frozen=True, kw_only=True, eq=False)
class PatternArguments(ClozeArguments):
    """Computes one pattern's zero-shot scores, its calibration, and its accuracy on `train`."""

    kind = "pattern"
    runner = "lit_adapt.methods.pet.stages:run_pattern_scoring"
    checker = "lit_adapt.methods.pet.stages:check_pattern"

    pattern: str
    verbalizer: Verbalizer | Output
    train: Split | None
    unlabelled: Output | None
    max_rows: int = field(metadata=keyed_as("count"))
    """The number of leading rows of `unlabelled` to score."""
    calibrate: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class ZeroShotArguments(StageArguments):
    """Saves `model` and the calibrated prompts of the pattern stages `members` as a predictor."""

    kind = "zero_shot"
    runner = "lit_adapt.methods.pet.stages:run_zero_shot_export"

    model: ModelSource
    members: list[Output]
    text_columns: list[str]


@dataclass(frozen=True, kw_only=True, eq=False)
class MemberArguments(TrainingArguments):
    """Trains one ensemble member on its pattern, and scores `unlabelled`. The weights are not saved.

    The optional fields are set in iPET's later generations.
    """

    kind = "member"
    runner = "lit_adapt.methods.pet.stages:run_member_training"

    model: ModelSource
    pattern_stage: Output = field(metadata=keyed_as("untrained"))
    train: Split
    unlabelled: Output
    settings: PETStep
    peers: list[Output] | None = field(default=None, metadata=keyed_unless(None))
    """The members of the previous generation that label further training examples."""
    weighting: str | None = field(default=None, metadata=keyed_unless(None))
    quotas: list[int] | None = field(default=None, metadata=keyed_unless(None))
    """The number of further examples of each label."""
    top_confidence_only: bool | None = field(
        default=None, metadata=keyed_unless(None) | keyed_as("surest_only")
    )

    def list_text_sources(self) -> Sequence[TextSource]:
        return [self.train, self.unlabelled]

    def describe_work(self) -> Work:
        return Work(
            settings=self.settings,
            is_training=True,
            batch_multiplier=1 + self.settings.mlm_ratio if self.settings.alpha else 1,
            predicted_text_count=self.unlabelled.stage.text_count or 0,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class DistillationArguments(ClassifierArguments):
    """Trains a classifier on the soft labels of `members`. It uses neither patterns nor gold labels."""

    kind = "distill"
    runner = "lit_adapt.methods.pet.stages:run_distillation"

    members: list[Output]
    weighting: str
    unlabelled: Output
    searched_verbalizer: Output | None = field(metadata=keyed_as("searched"))
    """Copied into the model directory."""
    settings: StudentStep

    def list_text_sources(self) -> Sequence[TextSource]:
        return [self.unlabelled]
