"""The plugin's settings and planning. Every command imports this module, so it must not import torch."""

import math
from dataclasses import dataclass, field
from functools import partial

from lit_adapt.config.learners import ClassifierStep
from lit_adapt.config.steps import UNKEYED, require
from lit_adapt.datasets.corpus import Corpus
from lit_adapt.methods.pretraining.config import MLMStep
from lit_adapt.methods.pretraining.plan import plan_corpus_adaptation
from lit_adapt.pipeline.chain import Chain, Planner
from lit_adapt.pipeline.corpora import read_task_corpus
from lit_adapt.pipeline.learners import SupervisedArguments, add_supervised_stage, get_supervised_fields
from lit_adapt.pipeline.stage import ModelSource
from lit_adapt.registry import Method, StepDefinition

PREDICTOR_KIND = "embedding_bag"


@dataclass(frozen=True, kw_only=True)
class LongestStep(MLMStep):
    """Continued pretraining on the task's longest texts."""

    auto_epochs: int = 20
    fraction: float = field(default=0.5, metadata=UNKEYED)
    """The fraction of the task's texts to train on. It enters stage keys through the corpus's content."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "fraction", 0 < self.fraction <= 1, "above 0 and at most 1")


def read_longest_texts(planner: Planner, step: str) -> Corpus:
    """Return the longest `steps.STEP.fraction` of the task's decontaminated texts."""
    texts = sorted(read_task_corpus(planner, step), key=len, reverse=True)
    text_count = math.ceil(planner.config.steps[step].fraction * len(texts))
    return planner.inputs.make_corpus(step, texts[:text_count])


@dataclass(frozen=True, kw_only=True)
class EmbeddingBagStep(ClassifierStep):
    """A linear classifier on the mean of a text's token embeddings."""

    task_types = ("classification",)

    auto_min_steps: int = 600
    lr: float = 1e-2


@dataclass(frozen=True, kw_only=True, eq=False)
class EmbeddingBagArguments(SupervisedArguments):
    """Trains the input embeddings of `model`, and a linear layer, on the labelled rows."""

    kind = "embedding_bag"
    runner = "lit_adapt_example.stages:run_training"

    model: ModelSource
    settings: EmbeddingBagStep


def plan_embedding_bag(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by the learner's training stage and its evaluations."""
    arguments = EmbeddingBagArguments(
        model=planner.get_model(chain),
        settings=planner.config.steps[step],
        **get_supervised_fields(planner, chain, step),
    )
    return add_supervised_stage(planner, chain, step, arguments, prediction_resource="cpu")


METHOD = Method(
    steps={
        "longest": StepDefinition(LongestStep(), partial(plan_corpus_adaptation, reader=read_longest_texts)),
        "embedding_bag": StepDefinition(EmbeddingBagStep(), plan_embedding_bag),
    },
    predictors={PREDICTOR_KIND: "lit_adapt_example.predictor:EmbeddingBagPredictor"},
)
