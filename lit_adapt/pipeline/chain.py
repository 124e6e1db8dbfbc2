"""A chain of steps for one seed, and the planner that steps use to extend it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lit_adapt.config.schema import Config
from lit_adapt.config.steps import TrainingStep
from lit_adapt.datasets.corpus import Corpus
from lit_adapt.datasets.split import Split
from lit_adapt.datasets.task import Task
from lit_adapt.errors import UserError
from lit_adapt.pipeline.inputs import Inputs
from lit_adapt.pipeline.models import PretrainedModel
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, ModelSource, Output, Stage

SHARED_SEED = 0
"""For adaptation that all seeds share. It is constant, so that changing `seeds` reuses the model."""

type CorpusReader = Callable[[Planner, str], Corpus]
"""Takes the planner and a step's name, and returns a decontaminated corpus."""


@dataclass(frozen=True)
class Chain:
    """The planned prefix of an arm, for one seed."""

    seed: int
    base_model_name: str
    steps: tuple[str, ...] = ()
    model_stage: Stage | None = None
    """The stage that saves the chain's current model."""
    is_seeded: bool = False
    """Whether that model depends on `seed`."""
    tokenizer_stage: Stage | None = None
    """The last stage that changed the tokenizer."""
    snapshot: Output | None = None
    """An intermediate model of the last stage, which replaces its final one."""
    has_predictor: bool = False
    """Whether `last` is a learner. It has an `evaluation` unless the task has no labelled file."""
    evaluation: Stage | None = None
    extra_evaluations: dict[str, Stage] = field(default_factory=dict)
    """By name in `task.more_tests`."""
    extra_stages: tuple[Stage, ...] = ()
    """Further stages for the report, on which no other stage depends."""
    fold: int | None = None
    """For a chain that trains one fold of a cross-validation, the fold's number, from 1."""
    cross_validation: Stage | None = None
    """With `task.folds`, the stage that pools the out-of-fold predictions."""

    @property
    def name(self) -> str:
        seed_suffix = f"/seed-{self.seed}" if self.is_seeded else ""
        return "+".join(self.steps) + seed_suffix + (f"/fold-{self.fold}" if self.fold else "")

    @property
    def dev_stage(self) -> Stage | None:
        """The stage whose summary has the chain's `dev_score`."""
        return self.cross_validation or self.model_stage

    @property
    def required_stages(self) -> list[Stage]:
        """The stages that must finish for the chain to be reported."""
        return list(filter(None, (self.model_stage, self.evaluation, self.cross_validation)))


@dataclass
class Planner:
    """The settings, data and models from which steps plan their stages."""

    config: Config
    inputs: Inputs
    find_model: Callable[[str], PretrainedModel]
    corpora: dict[str, dict[Any, Any]] = field(default_factory=dict)
    """By step, the corpora and span sources that it trains on or selects from."""
    _shared_stages: dict[tuple[Callable, str], Stage] = field(default_factory=dict)

    def read_corpus(self, step: str, reader: CorpusReader) -> Corpus:
        """Return `reader(self, step)`, which is called once and recorded in `corpora`."""
        step_corpora = self.corpora.setdefault(step, {})
        if reader not in step_corpora:
            step_corpora[reader] = reader(self, step)
        return step_corpora[reader]

    def get_shared_stage(self, plan_stage: Callable[["Planner", str], Stage], step: str) -> Stage:
        """Return `plan_stage(self, step)`, which is called once for all arms and seeds."""
        if (plan_stage, step) not in self._shared_stages:
            self._shared_stages[plan_stage, step] = plan_stage(self, step)
        return self._shared_stages[plan_stage, step]

    def get_task(self, step: str) -> Task:
        """Return the task, or raise a `UserError` that names `step` if there is none."""
        if self.inputs.task is None:
            raise UserError(f"{step} needs the task's texts. Set task.train=FILE.")
        return self.inputs.task

    def get_train_split(self, chain: Chain, step: str) -> Split:
        """Return the labelled rows for the seed of `chain`, or raise a `UserError` if there are none."""
        if not (train := self.get_task(step).sample_few_shot(chain.seed)):
            raise UserError(
                f"{step} needs labelled rows, and task.shots is 0 or task.train is unset. "
                "Set them, or use zero_shot or ipet."
            )
        return train

    def get_model(self, chain: Chain) -> ModelSource:
        """Return the model from which the next step of `chain` starts."""
        if chain.snapshot and chain.snapshot.stage is chain.model_stage:
            return chain.snapshot
        return (
            Output(chain.model_stage, MODEL_DIRECTORY)
            if chain.model_stage
            else self.find_model(chain.base_model_name)
        )


def format_training_size(settings: TrainingStep, example_count: int, *, exact: bool) -> str:
    """Return the length and batch size of training on `example_count` examples, for `Stage.size_description`.

    Without `exact`, the count is of texts, which only approximate the examples that tokenization makes.
    """
    if settings.max_steps and not settings.epochs:
        duration = f"{settings.max_steps:,} updates"
    elif exact:
        duration = f"{settings.count_updates(example_count):,} updates"
    else:
        duration = f"{settings.epochs or settings.auto_epochs} x {example_count:,} texts"
        duration += f", at most {settings.max_steps:,} updates" if settings.max_steps else ""
        if settings.auto_min_steps and not settings.epochs:
            duration += f", at least {settings.auto_min_steps:,} updates"
    return f"{duration}, batch {settings.batch_size}"


def read_model_config(planner: Planner, chain: Chain) -> dict[str, Any]:
    """Return the `config.json` of the base model of `chain`, or {} if it is not downloaded or not valid."""
    model = planner.find_model(chain.base_model_name)
    if model.directory:
        path = model.directory / "config.json"
    else:
        from huggingface_hub import try_to_load_from_cache

        if not isinstance(cached_path := try_to_load_from_cache(model.name, "config.json"), str):
            return {}
        path = Path(cached_path)
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError):
        return {}  # the stage's checker reports the cause
