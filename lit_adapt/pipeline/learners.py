"""The argument classes common to all learners, and the stages that evaluate their predictors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypedDict

from lit_adapt.config.learners import SPAN_TYPES, LossSettings
from lit_adapt.config.steps import keyed_unless
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.split import Split
from lit_adapt.datasets.task import Task
from lit_adapt.errors import UserError, format_suggestion
from lit_adapt.pipeline.chain import Chain, Planner, format_training_size
from lit_adapt.pipeline.stage import (
    MODEL_DIRECTORY,
    Output,
    ResourceType,
    Stage,
    StageArguments,
    TextSource,
    TrainingArguments,
    Work,
)


@dataclass(frozen=True, kw_only=True, eq=False)
class LearnerArguments(StageArguments):
    """The arguments of a stage that fits a predictor. They exclude the test split."""

    dev: Split | None
    labels: list[str]
    text_columns: list[str]
    metric: str


@dataclass(frozen=True, kw_only=True, eq=False)
class SupervisedArguments(LearnerArguments, TrainingArguments):
    """The arguments of a learner that trains on the labelled rows with Lightning."""

    train: Split

    def list_text_sources(self) -> Sequence[TextSource]:
        return [self.train]

    def describe_work(self) -> Work | None:
        work = super().describe_work()
        return work and replace(work, validation_text_count=len(self.dev or ()))


@dataclass(frozen=True, kw_only=True, eq=False)
class EvaluateArguments(StageArguments):
    """Predicts `split` with a learner's exported `model`, and stores the per-example statistics."""

    kind = "evaluate"
    version = 2
    runner = "lit_adapt.predictors.evaluation:run_evaluation"

    model: Output
    split: Split
    trainer: TrainerConfig
    features: Output | None = field(default=None, metadata=keyed_unless(None))
    """Precomputed features of `split`, for a predictor that can use them."""
    queries: dict[str, str | None] | bool | None = field(default=False, metadata=keyed_unless(False))
    """The entity types of another domain's split, with descriptions. False for the task's own split."""
    dev: Split | None = field(default=None, metadata=keyed_unless(None))
    """The split on which to calibrate the model first."""
    dev_features: Output | None = field(default=None, metadata=keyed_unless(None))
    threshold_metric: str | None = field(default=None, metadata=keyed_unless(None))
    """The metric that multi-label thresholds maximize on `dev`."""

    def list_text_sources(self) -> Sequence[TextSource]:
        return [self.split]

    def describe_work(self) -> Work | None:
        training_work = self.model.stage.arguments.describe_work()
        return training_work and Work(
            settings=training_work.settings,
            predicted_text_count=len(self.split) + len(self.dev or ()),
            examples_per_text=training_work.examples_per_text,
        )


class LearnerFields(TypedDict):
    """The fields of `LearnerArguments`."""

    dev: Split | None
    labels: list[str]
    text_columns: list[str]
    metric: str


class SupervisedFields(LearnerFields):
    """The fields of `SupervisedArguments`, except `settings`."""

    train: Split
    seed: int
    trainer: TrainerConfig


def get_learner_fields(planner: Planner, step: str) -> LearnerFields:
    """Return the task's values for a `LearnerArguments`."""
    task = planner.get_task(step)
    settings = planner.config.task
    return {"dev": task.dev, "labels": task.labels, "text_columns": settings.text, "metric": settings.metric}


def get_supervised_fields(planner: Planner, chain: Chain, step: str) -> SupervisedFields:
    """Return the values for a `SupervisedArguments`, for the seed of `chain`."""
    return {
        "train": planner.get_train_split(chain, step),
        "seed": chain.seed,
        "trainer": planner.config.trainer,
        **get_learner_fields(planner, step),
    }


def add_supervised_stage(
    planner: Planner,
    chain: Chain,
    step: str,
    arguments: SupervisedArguments,
    prediction_resource: ResourceType = "gpu",
) -> Chain:
    """Return `chain` ended by a training stage with `arguments`, and by its evaluations."""
    if isinstance(arguments.settings, LossSettings):
        _check_loss(step, arguments.settings, planner.get_task(step))
    train = arguments.train
    size_description = format_training_size(
        arguments.settings, len(train), exact=train.type not in SPAN_TYPES
    )
    chain = replace(chain, is_seeded=True)
    learner = Stage(chain.name, step, arguments, size_description, "ranks", len(train))
    return add_evaluation_stages(planner, chain, learner, prediction_resource)


def add_evaluation_stages(
    planner: Planner,
    chain: Chain,
    learner: Stage,
    resource: ResourceType,
    plan_features: Callable[[Split], Output] | None = None,
) -> Chain:
    """Return `chain` ended by `learner`, with its evaluation on the scored split and on `task.more_tests`.

    `resource` is the resource type for prediction. `plan_features` returns a split's precomputed features.
    """
    task = planner.get_task(learner.step)

    def plan_evaluation(split: Split, test_name: str | None = None) -> Stage:
        # A temperature changes no score, so other test files need only multi-label thresholds.
        is_multilabel = split.type == "multilabel"
        is_calibrated = is_multilabel or (split.type == "classification" and test_name is None)
        dev = task.dev if is_calibrated and planner.config.task.calibrate else None
        arguments = EvaluateArguments(
            model=Output(learner, MODEL_DIRECTORY),
            split=split,
            trainer=planner.config.trainer,
            features=plan_features(split) if plan_features else None,
            queries=False if test_name is None else _get_entity_types(planner, split),
            dev=dev or None,
            dev_features=plan_features(dev) if plan_features and dev else None,
            threshold_metric=planner.config.task.metric if dev and is_multilabel else None,
        )
        name = f"evaluate {chain.name}" + ("" if test_name is None else f" on {test_name}")
        return Stage(name, "evaluate", arguments, f"{len(split):,} rows", resource)

    return replace(
        chain,
        model_stage=learner,
        extra_evaluations={name: plan_evaluation(split, name) for name, split in task.more_tests.items()},
        evaluation=plan_evaluation(task.scored_split) if task.scored_split else None,
        has_predictor=True,
    )


def _get_entity_types(planner: Planner, split: Split) -> dict[str, str | None] | None:
    """Return the description of each entity type in `split`, or None if it has no entities."""
    if split.type != "ner":
        return None
    descriptions = split.descriptions | planner.config.task.descriptions
    return {name: descriptions.get(name) for name in sorted(set().union(*split.class_names))}


def _check_loss(step: str, settings: LossSettings, task: Task) -> None:
    """Raise a `UserError` if the loss or class weights in `settings` are invalid for `task`."""
    if task.train.type == "regression" and not settings.has_plain_loss:
        raise UserError(f"steps.{step}: regression uses squared error. Remove loss and class_weights.")
    for label in settings.class_weights if isinstance(settings.class_weights, dict) else ():
        if label not in task.labels and (label, task.train.type) != ("O", "ner"):
            raise UserError(
                f"steps.{step}.class_weights names no label: {label}. {format_suggestion(label, task.labels)}"
            )
