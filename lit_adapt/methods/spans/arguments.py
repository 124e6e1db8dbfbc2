"""The arguments of the stages for entities and answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lit_adapt.config.steps import keyed_unless
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.span_sources import SpanSource
from lit_adapt.methods.seq2seq.config import Seq2SeqStep
from lit_adapt.methods.spans.config import MultitaskStep, QAStep, ReaderStep, TaggingStep, ZeroShotReaderStep
from lit_adapt.pipeline.learners import SupervisedArguments
from lit_adapt.pipeline.stage import ModelSource, Output, StageArguments, TextSource, TrainingArguments

SYNTHETIC_FILE = "synthetic.jsonl"
_STAGES = "lit_adapt.methods.spans.stages"
_SYNNET = "lit_adapt.methods.spans.synnet"


@dataclass(frozen=True, kw_only=True, eq=False)
class TaggerArguments(SupervisedArguments):
    """Fine-tunes `model` as a BIO tagger."""

    kind = "tagger"
    version = 2
    runner = f"{_STAGES}:run_tagger_training"
    checker = f"{_STAGES}:check_tagger"

    model: ModelSource
    settings: TaggingStep
    inherited_types: dict[str, str] | None = field(default=None, metadata=keyed_unless(None))
    """If `model` is a tagger: for each type of the task that it has too, its name for that type."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ReaderArguments(SupervisedArguments):
    """Fine-tunes `model` as a reader of answers, or with `queries` of entities."""

    kind = "reader"
    version = 3
    runner = f"{_STAGES}:run_reader_training"
    checker = f"{_STAGES}:check_reader"

    model: ModelSource
    settings: QAStep
    queries: dict[str, str] | None


@dataclass(frozen=True, kw_only=True, eq=False)
class ZeroShotReaderArguments(StageArguments):
    """Exports the reader `model` as the task's predictor, with no training."""

    kind = "untuned_reader"
    version = 3
    runner = f"{_STAGES}:run_zero_shot_export"
    checker = f"{_STAGES}:check_zero_shot_reader"

    model: ModelSource
    settings: ZeroShotReaderStep
    queries: dict[str, str] | None
    text_columns: list[str]


@dataclass(frozen=True, kw_only=True, eq=False)
class SourceArguments(TrainingArguments):
    """The arguments of a stage that trains `model` on other tasks' `sources`."""

    model: ModelSource
    sources: list[SpanSource]

    def list_text_sources(self) -> Sequence[TextSource]:
        return self.sources


@dataclass(frozen=True, kw_only=True, eq=False)
class SourceTaggerArguments(SourceArguments):
    """Trains a BIO tagger on the union of the entity types of `sources`."""

    kind = "source_tagger"
    runner = f"{_STAGES}:run_source_tagger_training"
    checker = f"{_STAGES}:check_tagger"

    settings: MultitaskStep


@dataclass(frozen=True, kw_only=True, eq=False)
class MultitaskArguments(SourceArguments):
    """Trains a reader on a mixture of `sources`."""

    kind = "multitask"
    version = 3
    runner = f"{_STAGES}:run_multitask_training"
    checker = f"{_STAGES}:check_reader"

    settings: ReaderStep
    source_weights: list[float] | None = None
    reweighting_target: SpanSource | None = None
    """Each record is weighted by its similarity to these."""
    without_queries: bool = False
    """Train SynNet's answer tagger, which finds all answers of a context."""
    synthetic: Output | None = None
    source_batches: int = 0
    """If set, an epoch has one extra batch per this many, which is `synthetic` if there are such rows."""
    checkpoint_count: int = 1
    """The number of evenly spaced checkpoints to export."""


@dataclass(frozen=True, kw_only=True, eq=False)
class GeneratorArguments(SourceArguments):
    """Trains SynNet's question generator."""

    kind = "generator"
    runner = f"{_SYNNET}:run_generator_training"
    checker = f"{_SYNNET}:check_generator"

    settings: Seq2SeqStep


@dataclass(frozen=True, kw_only=True, eq=False)
class SynthesisArguments(StageArguments):
    """Labels `unlabelled` paragraphs with entities for `queries`, or else with generated questions."""

    kind = "synthesize"
    version = 2
    runner = f"{_SYNNET}:run_synthesis"

    reader: Output
    unlabelled: Output
    queries: dict[str, str] | None
    tagger: Output | None
    generator: Output | None
    max_paragraphs: int
    answers_per_paragraph: int
    questions_per_answer: int
    threshold: float
    language: str
    seed: int
    trainer: TrainerConfig
