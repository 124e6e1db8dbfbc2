"""Plans the `frozen` learner: features that all seeds share, and a head for each seed."""

from dataclasses import dataclass, field
from typing import Any

from lit_adapt.config.steps import keyed_as
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.split import Split
from lit_adapt.methods.frozen.config import FrozenStep
from lit_adapt.pipeline.chain import Chain, Planner
from lit_adapt.pipeline.learners import (
    SupervisedArguments,
    add_evaluation_stages,
    add_supervised_stage,
    get_supervised_fields,
)
from lit_adapt.pipeline.stage import ModelSource, Output, Stage, StageArguments
from lit_adapt.registry import Method, StepDefinition

FEATURES_FILE = "features.npy"
_PACKAGE = "lit_adapt.methods.frozen"


@dataclass(frozen=True, kw_only=True, eq=False)
class FeatureArguments(StageArguments):
    """Stores the per-layer mean states of `model` for each row of `split`."""

    kind = "features"
    runner = f"{_PACKAGE}.stages:run_feature_extraction"
    checker = f"{_PACKAGE}.stages:check_feature_extraction"

    model: ModelSource
    split: Split
    split_name: str = field(metadata=keyed_as("role"))
    max_length: int | None
    truncation_options: dict[str, Any] = field(metadata=keyed_as("long_texts"))
    trainer: TrainerConfig


@dataclass(frozen=True, kw_only=True, eq=False)
class FrozenArguments(SupervisedArguments):
    """Trains a head on stored features, and saves it with the backbone `model`."""

    kind = "frozen"
    runner = f"{_PACKAGE}.stages:run_head_training"

    model: ModelSource
    settings: FrozenStep
    features: list[Output]
    """Those of `train`, then those of `dev` if there is one."""


def plan_frozen(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by a head on the features of its model, with the settings of `step`."""
    settings: FrozenStep = planner.config.steps[step]
    dev = planner.get_task(step).dev
    model = planner.get_model(chain)

    def plan_features(split: Split, split_name: str) -> Output:
        arguments = FeatureArguments(
            model=model,
            split=split,
            split_name=split_name,
            max_length=settings.max_length,
            truncation_options=settings.truncation_options,
            trainer=planner.config.trainer,
        )
        name = f"{chain.name} features of {split_name}"
        return Output(Stage(name, "features", arguments, f"{len(split):,} rows", "gpu"), FEATURES_FILE)

    fields = get_supervised_fields(planner, chain, step)
    features = [plan_features(fields["train"], "train"), *([plan_features(dev, "dev")] if dev else [])]
    arguments = FrozenArguments(model=model, settings=settings, features=features, **fields)
    trained_chain = add_supervised_stage(planner, chain, step, arguments, "cpu")
    assert trained_chain.model_stage is not None
    return add_evaluation_stages(
        planner,
        trained_chain,
        trained_chain.model_stage,
        "cpu",
        lambda split: plan_features(split, "dev" if split is dev else "test"),
    )


METHOD = Method(
    steps={
        "frozen": StepDefinition(
            FrozenStep(), plan_frozen, description="a linear classifier on the features of the frozen model"
        )
    },
    predictors={"frozen": f"{_PACKAGE}.predictor:FrozenPredictor"},
)
