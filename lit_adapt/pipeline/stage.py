"""A stage, its typed arguments, and the key that identifies its result."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, overload

from lit_adapt.config.steps import TrainingStep, TransformerStep
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.corpus import Corpus
from lit_adapt.datasets.span_sources import SpanSource

if TYPE_CHECKING:
    from lit_adapt.datasets.split import Split
    from lit_adapt.pipeline.file_cache import InputFile
    from lit_adapt.pipeline.models import PretrainedModel
    from lit_adapt.training.loggers.metrics_logger import MetricsLogger

KEY_LENGTH = 20
MODEL_DIRECTORY = "model"
"""The subdirectory in which a stage saves its model."""
SNAPSHOT_DIRECTORY = "snapshots"
"""The subdirectory with a numbered directory for each intermediate model. A resumed stage keeps it."""
STATISTICS_FILE = "outcomes.npy"
"""An evaluation stage's per-example statistics."""
PREDICTIONS_FILE = "predictions.jsonl"

type ResourceType = Literal["cpu", "gpu", "ranks"]
"""No GPU; one device; or training, which may use all of `trainer.devices` and `trainer.num_nodes`."""
type Summary = dict[str, Any]
"""A finished stage's measurements, as JSON values. The manifest stores them."""
type ModelSource = PretrainedModel | Output
type TextSource = Split | Corpus | SpanSource | Output


@dataclass(frozen=True, kw_only=True)
class Work:
    """The operations of a transformer stage, from which its time and memory are estimated."""

    settings: TransformerStep | None = None
    """They determine the sequence length, and with `is_training` the updates."""
    is_training: bool = False
    tokenized_text_count: int = 0
    predicted_text_count: int = 0
    """Texts that get one forward pass, apart from validation."""
    predicted_token_count: int = 0
    validation_text_count: int = 0
    """The number of texts in each validation pass."""
    examples_per_text: float = 1
    batch_multiplier: float = 1
    """Sequences per update, divided by `settings.batch_size`."""
    vocabulary_fraction: float = 0
    """The fraction of a masked LM's tokens that go through the vocabulary projection."""


@dataclass(frozen=True, kw_only=True, eq=False)
class StageArguments:
    """The inputs of one kind of stage. A subclass declares them as fields, and all are part of the key.

    A field named `model` is the stage's input model, and one named `trainer` its hardware settings.
    """

    kind: ClassVar[str]
    """The prefix of the stage's directory. It must be unique among all methods."""
    version: ClassVar[int] = 1
    """Increase it whenever the same arguments would give another result."""
    runner: ClassVar[str]
    """The `module:name` of a function from a `StageContext` and these arguments to a `Summary`."""
    checker: ClassVar[str | None] = None
    """The `module:name` of a function that takes the base model's directory and these arguments, and raises
    `UserError` if the model is unsuitable. It is called before any stage runs."""

    def get_model_source(self) -> "ModelSource | None":
        """Return the field `model`, if there is one."""
        return getattr(self, "model", None)

    def list_text_sources(self) -> "Sequence[TextSource]":
        """Return the inputs from which to sample texts, to estimate their length."""
        return ()

    def describe_work(self) -> Work | None:
        """Return what the stage computes, or None if its time cannot be estimated."""
        return None


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingArguments(StageArguments):
    """The arguments of a stage that trains with Lightning."""

    settings: TrainingStep
    seed: int
    trainer: TrainerConfig

    def describe_work(self) -> Work | None:
        if not isinstance(self.settings, TransformerStep):
            return None
        return Work(settings=self.settings, is_training=True)


@dataclass(frozen=True, eq=False)
class Stage:
    """One call of `arguments.runner`, whose result is stored under a key of the arguments."""

    name: str
    step: str
    arguments: StageArguments
    size_description: str
    """The amount of work, as `plan` prints it."""
    resource: ResourceType = "cpu"
    text_count: int | None = None
    """The approximate number of texts that it trains on, samples or tokenizes."""

    @property
    def kind(self) -> str:
        return self.arguments.kind

    @property
    def base_model(self) -> "PretrainedModel | None":
        """The pretrained model at the start of the stage's chain, if any."""
        model = self.arguments.get_model_source()
        return model.stage.base_model if isinstance(model, Output) else model

    @property
    def training_settings(self) -> TrainingStep | None:
        return self.arguments.settings if isinstance(self.arguments, TrainingArguments) else None

    @cached_property
    def description(self) -> dict[str, Any]:
        """The kind, version and arguments that `key` hashes, as JSON values."""
        arguments = to_key_value(self.arguments)
        return {"kind": self.kind, "version": self.arguments.version, "arguments": arguments}

    @cached_property
    def key(self) -> str:
        return compute_digest(self.description)

    @property
    def upstream(self) -> list["Stage"]:
        """The distinct stages whose outputs are among the arguments."""
        outputs = _iterate_outputs(vars(self.arguments))
        return list({output.stage.key: output.stage for output in outputs}.values())


@dataclass(frozen=True)
class Output:
    """A reference to the file or subdirectory `name` of another stage, or to its whole directory."""

    stage: Stage
    name: str = ""

    @property
    def identity(self) -> str:
        return f"{self.stage.key}/{self.name}"


def _iterate_outputs(argument: Any) -> Iterator[Output]:
    """Yield each `Output` in `argument`, at any depth of lists, tuples and dictionaries."""
    if isinstance(argument, Output):
        yield argument
    elif isinstance(argument, list | tuple | dict):
        for element in argument.values() if isinstance(argument, dict) else argument:
            yield from _iterate_outputs(element)


def get_stage_directory(store_directory: Path, stage: Stage) -> Path:
    """Return the directory of `stage` in the store at `store_directory`."""
    return store_directory / f"{stage.kind}-{stage.key}"


@dataclass(frozen=True)
class StageContext:
    """The output directory and the metrics logger of a running stage."""

    directory: Path
    """The stage's output directory."""
    metrics_logger: "MetricsLogger | None" = None
    """Set on the first rank of a training stage. Other stages may have none."""

    @overload
    def get_path(self, source: "Output | PretrainedModel | InputFile") -> Path: ...
    @overload
    def get_path(self, source: None) -> None: ...
    def get_path(self, source: "Output | PretrainedModel | InputFile | None") -> Path | None:
        """Return the local path of `source`. A hub model is downloaded if it is not cached."""
        if isinstance(source, Output):
            return get_stage_directory(self.directory.parent, source.stage) / source.name
        return None if source is None else source.fetch_path()


def to_key_value(value: Any) -> Any:
    """Return `value` as JSON values. Data and models are replaced by their content's `identity`.

    A dataclass field's metadata can exclude or rename it: see `config.steps.UNKEYED`.
    """
    if hasattr(value, "identity"):
        return value.identity
    if dataclasses.is_dataclass(value):
        return {
            field.metadata.get("key_name", field.name): to_key_value(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if field.metadata.get("keyed", True)
            and getattr(value, field.name) not in field.metadata.get("unkeyed_values", ())
        }
    if isinstance(value, dict):
        return {name: to_key_value(nested_value) for name, nested_value in value.items()}
    return list(map(to_key_value, value)) if isinstance(value, list | tuple) else value


def list_differences(previous: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Return the arguments that differ between two stage descriptions, with both values for a setting."""
    differences = []
    for name, current_value in current.items():
        previous_value = previous.get(name)
        if isinstance(current_value, dict) and isinstance(previous_value, dict):
            differences += [
                f"{key} {previous_value.get(key)} -> {setting_value}"
                for key, setting_value in current_value.items()
                if previous_value.get(key) != setting_value
            ]
        elif previous_value != current_value:
            differences.append(name)
    return differences


def compute_digest(content: Any) -> str:
    """Return a truncated SHA-256 of the JSON value `content`."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:KEY_LENGTH]


def sort_topologically(final_stages: Iterable[Stage | None]) -> list[Stage]:
    """Return `final_stages` and all of their ancestors, each once and after its upstream stages."""
    stages_by_key: dict[str, Stage] = {}

    def visit_stages(stages: Iterable[Stage | None]) -> None:
        for stage in stages:
            if stage is not None and stage.key not in stages_by_key:
                visit_stages(stage.upstream)
                stages_by_key[stage.key] = stage

    visit_stages(final_stages)
    return list(stages_by_key.values())
