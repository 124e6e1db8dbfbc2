"""Plans the linear learners, and the word vectors that `word2vec` uses."""

from dataclasses import dataclass, field, replace
from importlib.util import find_spec

from lit_adapt.config.steps import keyed_as
from lit_adapt.datasets.corpus import Corpus
from lit_adapt.datasets.split import Split
from lit_adapt.errors import UserError
from lit_adapt.formats.files import require_file
from lit_adapt.methods.linear.config import GENSIM_INSTALL_HINT, TfidfStep, Word2VecStep
from lit_adapt.pipeline.chain import Chain, Planner
from lit_adapt.pipeline.corpora import read_domain_corpus, read_task_corpus, read_unlabelled_corpus
from lit_adapt.pipeline.file_cache import InputFile
from lit_adapt.pipeline.learners import LearnerArguments, add_evaluation_stages, get_learner_fields
from lit_adapt.pipeline.stage import Output, Stage, StageArguments
from lit_adapt.registry import Method, StepDefinition

_PACKAGE = "lit_adapt.methods.linear"


@dataclass(frozen=True, kw_only=True, eq=False)
class LinearArguments(LearnerArguments):
    """Fits a linear model to `train` for each of `c_values`, and saves the one with the best `dev` score."""

    train: Split
    c_values: list[float] = field(metadata=keyed_as("strengths"))


@dataclass(frozen=True, kw_only=True, eq=False)
class TfidfArguments(LinearArguments):
    """The features are TF-IDF of word and character n-grams."""

    kind = "tfidf"
    version = 2
    runner = f"{_PACKAGE}.stages:run_tfidf"


@dataclass(frozen=True, kw_only=True, eq=False)
class Word2VecArguments(LinearArguments):
    """The features are the means of word `vectors`."""

    kind = "word2vec"
    runner = f"{_PACKAGE}.stages:run_word2vec"

    vectors: Output


@dataclass(frozen=True, kw_only=True, eq=False)
class VectorArguments(StageArguments):
    """Stores word vectors. The subclasses have different fields, so their keys cannot collide."""

    kind = "vectors"


@dataclass(frozen=True, kw_only=True, eq=False)
class VectorImportArguments(VectorArguments):
    """Converts a text `file` of word vectors."""

    runner = f"{_PACKAGE}.stages:run_vector_import"

    file: InputFile


@dataclass(frozen=True, kw_only=True, eq=False)
class VectorTrainingArguments(VectorArguments):
    """Trains word vectors on `corpora` with gensim."""

    runner = f"{_PACKAGE}.stages:run_vector_training"

    corpora: list[Corpus]
    settings: Word2VecStep


def plan_tfidf(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by a linear model on TF-IDF."""
    arguments = TfidfArguments(
        train=planner.get_train_split(chain, step),
        c_values=planner.config.steps[step].c,
        **get_learner_fields(planner, step),
    )
    return _add_linear_stage(planner, chain, step, arguments)


def plan_word2vec(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by a linear model on mean word vectors."""
    arguments = Word2VecArguments(
        vectors=Output(planner.get_shared_stage(_plan_vectors, step)),
        train=planner.get_train_split(chain, step),
        c_values=planner.config.steps[step].c,
        **get_learner_fields(planner, step),
    )
    return _add_linear_stage(planner, chain, step, arguments)


def _add_linear_stage(planner: Planner, chain: Chain, step: str, arguments: LinearArguments) -> Chain:
    # The fit is deterministic, so the seed matters only if it samples the training rows.
    chain = replace(chain, is_seeded=planner.config.task.shots is not None)
    learner = Stage(chain.name, step, arguments, f"{len(arguments.train):,} rows")
    return add_evaluation_stages(planner, chain, learner, "cpu")


def _plan_vectors(planner: Planner, step: str) -> Stage:
    config = planner.config
    settings: Word2VecStep = config.steps[step]
    if settings.vectors:
        path = require_file(settings.vectors, f"steps.{step}.vectors")
        file_cache = planner.inputs.file_cache
        file = InputFile(path, file_cache.get_digest(path), file_cache)
        return Stage(f"{step} vectors", step, VectorImportArguments(file=file), path.name)
    if not find_spec("gensim"):
        raise UserError(f"{step} needs gensim. {GENSIM_INSTALL_HINT}")
    is_configured = {
        read_domain_corpus: bool(config.domain.files),
        read_unlabelled_corpus: bool(config.task.unlabelled),
        read_task_corpus: True,
    }
    corpora = [planner.read_corpus(step, reader) for reader in is_configured if is_configured[reader]]
    size_description = f"{settings.epochs} x {sum(corpus.num_texts for corpus in corpora):,} texts"
    return Stage(
        f"{step} vectors", step, VectorTrainingArguments(corpora=corpora, settings=settings), size_description
    )


METHOD = Method(
    steps={
        "tfidf": StepDefinition(TfidfStep(), plan_tfidf, description="a linear model on TF-IDF features"),
        "word2vec": StepDefinition(
            Word2VecStep(), plan_word2vec, description="a linear model on mean word vectors"
        ),
    },
    predictors={
        "tfidf": f"{_PACKAGE}.tfidf:TfidfPredictor",
        "word2vec": f"{_PACKAGE}.word_vectors:Word2VecPredictor",
    },
)
