"""The settings of the steps for entities and answers."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from lit_adapt.config.learners import SPAN_TYPES, LossSettings
from lit_adapt.config.schema import require_offsets
from lit_adapt.config.steps import (
    UNKEYED,
    Overflow,
    Step,
    TransformerStep,
    ValidatedStep,
    keyed_unless,
    require,
    require_one_of,
    require_positive,
)
from lit_adapt.methods.pretraining.config import MLMStep
from lit_adapt.methods.self_training.config import SelfTrainSettings
from lit_adapt.methods.seq2seq.config import Seq2SeqStep


@dataclass(frozen=True, kw_only=True)
class WindowedStep(LossSettings, TransformerStep):
    """Training on texts that are split into overlapping windows of `max_length` tokens."""

    @property
    def overflow(self) -> Overflow:
        return "chunks"


@dataclass(frozen=True, kw_only=True)
class TaggingStep(WindowedStep, ValidatedStep):
    """Fine-tuning a BIO tagger."""

    is_learner = True

    auto_epochs: int = 5
    auto_min_steps: int = 250
    lr: float = 7e-5
    weight_decay: float = 0.1


@dataclass(frozen=True, kw_only=True)
class DecodingSettings(Step):
    """How a reader's scores are decoded into spans."""

    max_length: int | None = None
    max_span_words: int = 60
    """The maximum span length, in words."""
    min_confidence: float | None = field(default=None, metadata=keyed_unless(None))
    """The probability that an entity must exceed. Default: the best on dev, or 0.3 without dev rows.
    `zero_shot` keeps its model's."""
    nested: bool | None = None
    """Whether entities may overlap. Default: true if any do in the training rows."""
    may_abstain: bool | None = None
    """Whether a question may get no answer. Default: true if any training question has none."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_span_words")
        is_valid = self.min_confidence is None or 0 < self.min_confidence < 1
        require(self, "min_confidence", is_valid, "between 0 and 1")


@dataclass(frozen=True, kw_only=True)
class ZeroShotReaderStep(DecodingSettings):
    """A reader with no training on the task's labels."""

    is_learner = True


@dataclass(frozen=True, kw_only=True)
class ReaderStep(DecodingSettings, WindowedStep):
    """Training a reader: its start and end heads on questions, and its span scorer on entities."""

    auto_epochs: int = 2
    lr: float = 5e-5
    empty_ratio: float = 2.0
    """The maximum number of windows without a span per window with one. They are resampled each epoch."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "empty_ratio", 0 <= self.empty_ratio < math.inf, "at least 0")
        require(self, "class_weights", self.class_weights is None, "unset, as a reader has no classes")


@dataclass(frozen=True, kw_only=True)
class QAStep(ReaderStep, ValidatedStep):
    """Fine-tuning a reader on the task's questions."""

    is_learner = True

    auto_min_steps: int = 200


@dataclass(frozen=True, kw_only=True)
class MRCStep(QAStep):
    """Fine-tuning a reader to find entities by the descriptions of their types."""

    task_types = ("ner",)

    auto_epochs: int = 5
    auto_min_steps: int = 300
    lr: float = 7e-5


@dataclass(frozen=True, kw_only=True)
class SourceStep(ReaderStep):
    """Training on the labelled files of other tasks."""

    removes_lm_head = True

    files: list[str] = field(default_factory=list, metadata=UNKEYED)
    """Paths or globs."""
    label: str = field(default="entities", metadata=UNKEYED)
    """As `task.label`, for these files."""
    tags: list[str] = field(default_factory=list, metadata=UNKEYED)
    """As `task.tags`, for these files."""
    offsets: str | None = field(default=None, metadata=UNKEYED)
    """As `task.offsets`, for these files."""
    sample: int | None = field(default=None, metadata=UNKEYED)
    """The maximum number of rows from each file."""
    per_seed: bool = field(default=False, metadata=UNKEYED)
    """Repeat the step for every seed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "sample")
        require_offsets(self)


@dataclass(frozen=True, kw_only=True)
class MultitaskStep(SourceStep):
    """Training on a mixture of entity, relation and question files."""

    head: str = field(default="reader", metadata=UNKEYED)
    """`reader`, or `tagger` for entity files. `finetune` continues a tagger's head for the shared types."""
    weights: list[float] = field(default_factory=list, metadata=UNKEYED)
    """The relative number of batches from each entry of `files`. Default: proportional to their sizes."""
    reweight: bool = field(default=False, metadata=UNKEYED)
    """Weight each row by its similarity to the task's training rows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_of(self, "head", "reader", "tagger")
        are_positive = all(0 < weight < math.inf for weight in self.weights)
        has_valid_count = len(self.weights) in (0, len(self.files))
        require(self, "weights", are_positive and has_valid_count, "a number above 0 for each entry of files")
        is_weighted = bool(self.weights) or self.reweight
        require(self, "head", self.head == "reader" or not is_weighted, "reader with weights or reweight")


@dataclass(frozen=True, kw_only=True)
class SynNetStep(SourceStep):
    """SynNet. Its top-level training settings are for the last stage, on source and synthetic batches."""

    task_types = SPAN_TYPES

    auto_epochs: int = 1
    lr: float = 3e-5
    reader: ReaderStep = field(default_factory=ReaderStep, metadata=UNKEYED)
    """Trained on the source only. It filters the synthetic rows, and the last stage continues from it."""
    tagger: ReaderStep = field(default_factory=ReaderStep, metadata=UNKEYED)
    """Proposes the answers."""
    generator: Seq2SeqStep = field(
        default_factory=lambda: Seq2SeqStep(auto_epochs=2, lr=3e-4), metadata=UNKEYED
    )
    """Generates the questions."""
    generator_model: str = field(default="google/flan-t5-base", metadata=UNKEYED)
    """Any encoder-decoder."""
    paragraphs: int = field(default=2000, metadata=UNKEYED)
    """The maximum number of target paragraphs."""
    answers: int = field(default=3, metadata=UNKEYED)
    """Answers per paragraph."""
    questions: int = field(default=3, metadata=UNKEYED)
    """Questions per answer."""
    threshold: float = field(default=0.8, metadata=UNKEYED)
    """The minimum token F1 of the reader's answer to a synthetic question, or confidence of an entity."""
    source_batches: int = field(default=4, metadata=UNKEYED)
    """Source batches per synthetic batch."""
    use_synthetic: bool = field(default=True, metadata=UNKEYED)
    """False gives the control: the same number of updates, all on the source."""
    average: int = field(default=1, metadata=UNKEYED)
    """The number of evenly spaced checkpoints whose probabilities `zero_shot` averages. Plain transformers
    loads the last."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "paragraphs", "answers", "questions", "source_batches", "average")
        require(self, "threshold", 0 <= self.threshold <= 1, "from 0 to 1")
        supports_snapshots = not (self.lora_rank or self.max_time)
        require(self, "average", self.average == 1 or supports_snapshots, "1 with lora_rank or max_time")

    def shrink_for_debug(self) -> Self:
        return replace(super().shrink_for_debug(), paragraphs=2)


@dataclass(frozen=True, kw_only=True)
class EntityDAPTStep(MLMStep):
    """Span-masked adaptation to the task's texts and to the domain texts that contain known entities."""

    task_types = ("ner",)

    auto_epochs: int = 3
    masking: str = "span"
    entity_lists: list[str] = field(default_factory=list, metadata=UNKEYED)
    """Paths or globs of files with one entity name per line, to add to the training split's mentions."""
    min_entities: int = field(default=2, metadata=UNKEYED)
    """A text with this many distinct names is selected."""
    task_repeats: int = field(default=2, metadata=UNKEYED)
    """The number of further copies of each text that has a training mention of a domain-specific type."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "min_entities")
        require(self, "task_repeats", self.task_repeats >= 0, "at least 0")


@dataclass(frozen=True, kw_only=True)
class SpanSelfTrainSettings(SelfTrainSettings):
    """Self-training for entities and answers. The training settings are the student's.

    `max_length` and `lora_rank` default to those of `finetune`.
    """

    mask_rate: float = 0.15
    """The probability with which each of the student's input tokens is masked."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "mask_rate", 0 <= self.mask_rate < 1, "at least 0 and below 1")


@dataclass(frozen=True, kw_only=True)
class TaggerSelfTrainStep(SpanSelfTrainSettings, TaggingStep):
    """Self-training of a tagger."""

    auto_epochs: int = 3
    auto_min_steps: int = 500


@dataclass(frozen=True, kw_only=True)
class ReaderSelfTrainStep(SpanSelfTrainSettings, QAStep):
    """Self-training of a reader on unlabelled questions."""

    auto_epochs: int = 2
    auto_min_steps: int = 200
    lr: float = 3e-5
    mask_rate: float = 0.0
