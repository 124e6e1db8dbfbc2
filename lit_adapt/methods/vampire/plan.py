"""Plans VAMPIRE's autoencoder, the classifier on its features, and selection by its embeddings."""

from dataclasses import dataclass
from typing import Any

from lit_adapt.datasets.corpus import Corpus
from lit_adapt.methods.selection.plan import (
    EmbeddingSearchArguments,
    SearchArguments,
    SearchFields,
    Selector,
    check_faiss_installation,
    plan_pool_stage,
)
from lit_adapt.methods.vampire.config import VampireClassifierStep, VampireStep
from lit_adapt.pipeline.chain import SHARED_SEED, Chain, Planner
from lit_adapt.pipeline.corpora import read_domain_corpus, read_task_corpus, read_unlabelled_corpus
from lit_adapt.pipeline.learners import SupervisedArguments, add_supervised_stage, get_supervised_fields
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, Output, Stage, StageContext, TrainingArguments
from lit_adapt.registry import Method, StepDefinition

_PACKAGE = "lit_adapt.methods.vampire"


@dataclass(frozen=True, kw_only=True, eq=False)
class AutoencoderArguments(TrainingArguments):
    """Trains the autoencoder on samples of `task_texts` and `pool`."""

    kind = "vampire"
    runner = f"{_PACKAGE}.stages:run_autoencoder_training"

    settings: VampireStep
    task_texts: Corpus
    pool: Output | None


@dataclass(frozen=True, kw_only=True, eq=False)
class VampireClassifierArguments(SupervisedArguments):
    """Trains a classifier on word embeddings, and on the features of the autoencoder `model` if it is set."""

    kind = "vampire_classifier"
    runner = f"{_PACKAGE}.stages:run_classifier_training"

    settings: VampireClassifierStep
    model: Output | None


@dataclass(frozen=True, kw_only=True, eq=False)
class VampireSearchArguments(EmbeddingSearchArguments):
    """Searches by the cosine similarity of the autoencoder's layers, weighted as `embedding` specifies."""

    checker = None

    embedding: str

    def get_ranker_options(self, context: StageContext) -> dict[str, Any]:
        return super().get_ranker_options(context) | {"embedding": self.embedding}


def plan_vampire_classifier(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by the classifier, after an autoencoder unless `classifier.use_vampire` is off."""
    config = planner.config
    settings: VampireStep = config.steps[step]
    model = None
    if settings.classifier.use_vampire:
        task_corpus = planner.read_corpus(step, read_task_corpus)
        unlabelled_corpus = None
        # Text from the task's distribution is more useful, and a large domain corpus would outweigh it.
        if config.task.unlabelled:
            unlabelled_corpus = planner.read_corpus(step, read_unlabelled_corpus)
        elif config.domain.files:
            unlabelled_corpus = planner.read_corpus(step, read_domain_corpus)
        seed = chain.seed if settings.per_seed else None
        model = _plan_autoencoder(planner, step, task_corpus, unlabelled_corpus, seed)
    arguments = VampireClassifierArguments(
        model=model, settings=settings.classifier, **get_supervised_fields(planner, chain, step)
    )
    return add_supervised_stage(planner, chain, step, arguments, "cpu")


def _plan_vampire_search(planner: Planner, step: str, fields: SearchFields) -> SearchArguments:
    check_faiss_installation()
    domain_corpus = planner.read_corpus(step, read_domain_corpus)
    return VampireSearchArguments(
        model=_plan_autoencoder(planner, "vampire", fields["task_texts"], domain_corpus),
        embedding=planner.config.steps["vampire"].embedding,
        trainer=planner.config.trainer,
        **fields,
    )


def _plan_autoencoder(
    planner: Planner,
    step: str,
    task_corpus: Corpus,
    unlabelled_corpus: Corpus | None,
    seed: int | None = None,
) -> Output:
    """Return the autoencoder trained on both corpora. Without `seed`, all seeds and selections share it."""
    settings: VampireStep = planner.config.steps[step]
    arguments = AutoencoderArguments(
        task_texts=task_corpus,
        pool=Output(plan_pool_stage(planner, unlabelled_corpus)) if unlabelled_corpus else None,
        settings=settings,
        seed=SHARED_SEED if seed is None else seed,
        trainer=planner.config.trainer,
    )
    corpora = filter(None, (task_corpus, unlabelled_corpus))
    text_count = sum(min(corpus.num_texts, settings.sample) for corpus in corpora)
    name = f"{step} autoencoder" + ("" if seed is None else f"/seed-{seed}")
    size_description = f"at most {settings.count_updates(text_count):,} updates, batch {settings.batch_size}"
    return Output(Stage(name, step, arguments, size_description, "ranks"), MODEL_DIRECTORY)


METHOD = Method(
    steps={
        "vampire": StepDefinition(
            VampireStep(),
            plan_vampire_classifier,
            description="a classifier on word embeddings and bag-of-words autoencoder features",
        )
    },
    predictors={"vampire": f"{_PACKAGE}.predictor:VampirePredictor"},
    selectors={
        "vampire": Selector(
            ranker=f"{_PACKAGE}.selector:rank_by_vampire",
            plan_arguments=_plan_vampire_search,
            resource="gpu",
            stores_neighbors=True,
        )
    },
)
