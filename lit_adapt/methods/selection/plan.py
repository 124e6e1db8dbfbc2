"""Plans data selection: the pool, a selector's ranking of it, and the prefix that `k` or `budget` selects."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, ClassVar, TypedDict

from lit_adapt.config.steps import keyed_as, keyed_unless
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.corpus import Corpus
from lit_adapt.errors import UserError
from lit_adapt.methods.pretraining.plan import NamedTexts, plan_task_adaptation
from lit_adapt.methods.selection.config import (
    MAX_NEIGHBOR_COUNT,
    PoolStep,
    RandomStep,
    SelectionStep,
    check_neighbor_count,
)
from lit_adapt.pipeline.chain import SHARED_SEED, Chain, Planner
from lit_adapt.pipeline.corpora import read_domain_corpus, read_task_corpus
from lit_adapt.pipeline.stage import (
    ModelSource,
    Output,
    ResourceType,
    Stage,
    StageArguments,
    StageContext,
    TextSource,
)
from lit_adapt.registry import Method, StepDefinition, get_selectors

RANKING_FILE = "ranking.npz"
SELECTION_FILE = "selected.jsonl"
_PACKAGE = "lit_adapt.methods.selection"
_DEFAULT_DEPTH = 512  # so that one search serves the paper's k of 50, 150 and 500, in one run or in several
_MAX_QUERIES_AT_DEFAULT_DEPTH = 2**18


@dataclass(frozen=True, kw_only=True, eq=False)
class PoolArguments(StageArguments):
    """Writes the distinct texts of `corpus` to a pool, which all selectors and tasks share."""

    kind = "pool"
    runner = f"{_PACKAGE}.stages:run_pool_creation"

    corpus: Corpus
    max_texts: int | None = field(metadata=keyed_as("most"))
    file_digests: list[str] = field(metadata=keyed_as("originals"))
    """Only for the key. The pool records line numbers, which a corpus's identity does not cover."""
    keeps_punctuation_variants: bool = field(metadata=keyed_unless(False))
    """Only for the key. Pools stored without it dropped such variants. Other stored pools are correct."""


@dataclass(frozen=True, kw_only=True, eq=False)
class SearchArguments(StageArguments):
    """Ranks `pool` against `task_texts` with the selector `method`. A subclass adds its options."""

    kind = "search"
    version = 2
    runner = f"{_PACKAGE}.stages:run_search"

    method: str
    task_texts: Corpus
    pool: Output
    depth: int
    """Rows to rank per task text."""
    min_row_count: int = field(metadata=keyed_as("at_least"))
    """The depth is increased until the ranking has this many distinct rows."""

    def get_ranker_options(self, context: StageContext) -> dict[str, Any]:
        """Return the keyword arguments for `Selector.ranker`."""
        return {}


class SearchFields(TypedDict):
    """The fields of `SearchArguments`."""

    method: str
    task_texts: Corpus
    pool: Output
    depth: int
    min_row_count: int


@dataclass(frozen=True, kw_only=True, eq=False)
class RandomSearchArguments(SearchArguments):
    """Shuffles the pool with `seed`."""

    seed: int

    def get_ranker_options(self, context: StageContext) -> dict[str, Any]:
        return {"seed": self.seed}


@dataclass(frozen=True, kw_only=True, eq=False)
class EmbeddingSearchArguments(SearchArguments):
    """Searches by the cosine similarity of `model`'s embeddings."""

    checker: ClassVar[str | None] = f"{_PACKAGE}.embedding:check_encoder"

    model: ModelSource
    trainer: TrainerConfig

    def get_ranker_options(self, context: StageContext) -> dict[str, Any]:
        return {"model": context.get_path(self.model), "trainer": self.trainer}


@dataclass(frozen=True, kw_only=True, eq=False)
class SelectArguments(StageArguments):
    """Writes the texts of a prefix of the ranking in `search`."""

    kind = "select"
    runner = f"{_PACKAGE}.stages:run_selection"

    task_texts: Corpus
    pool: Output
    search: Output
    corpus: Corpus
    k: int | None
    budget: int | None
    """Takes precedence over `k`."""
    match: Output | None
    """Another selection, whose size takes precedence over `budget`."""

    def list_text_sources(self) -> Sequence[TextSource]:
        return [self.corpus]


@dataclass(frozen=True, kw_only=True)
class Selector:
    """A way to rank a pool. `registry.Method.selectors` maps each value of the setting `method` to one."""

    ranker: str
    """The `module:name` of a function from the queries, a `Pool`, the depth and options to a `Ranking`."""
    plan_arguments: Callable[[Planner, str, SearchFields], SearchArguments] | None = None
    """For a selector with options. It takes the planner, the step's name and the common fields."""
    resource: ResourceType = "cpu"
    stores_neighbors: bool = False
    """Whether it holds `depth` neighbors per query in memory, which `MAX_NEIGHBOR_COUNT` limits."""


def plan_selected_adaptation(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` with adaptation to the task's texts and the domain texts that `step` selects."""
    settings: PoolStep = planner.config.steps[step]
    task_corpus = planner.read_corpus(step, read_task_corpus)
    domain_corpus = planner.read_corpus(step, read_domain_corpus)
    max_selected = min(settings.budget or settings.k * task_corpus.num_texts, domain_corpus.num_texts)
    matched_step = _get_matched_step(planner, step)
    return plan_task_adaptation(
        planner,
        chain,
        step,
        extra=NamedTexts(step, _get_selection_file(planner, step)),
        extra_text_count=max_selected,
        length_reference=(
            NamedTexts(matched_step, _get_selection_file(planner, matched_step)) if matched_step else None
        ),
    )


def plan_pool_stage(planner: Planner, corpus: Corpus) -> Stage:
    """Return the stage that writes `corpus`, sampled to `domain.pool` texts, to a pool."""
    file_cache = planner.inputs.file_cache
    arguments = PoolArguments(
        corpus=corpus,
        max_texts=planner.config.domain.pool,
        file_digests=[file_cache.get_digest(file.path) for file in corpus.files],
        keeps_punctuation_variants=file_cache.has_punctuation_variants(corpus),
    )
    return Stage("pool", "pool", arguments, f"{corpus.num_texts:,} texts")


def plan_select_stage(planner: Planner, step: str) -> Stage:
    """Return the stage that writes the domain texts that `step` selects to `SELECTION_FILE`."""
    settings: PoolStep = planner.config.steps[step]
    task_corpus = planner.read_corpus(step, read_task_corpus)
    domain_corpus = planner.read_corpus(step, read_domain_corpus)
    pool = Output(plan_pool_stage(planner, domain_corpus))
    matched_step = _get_matched_step(planner, step)
    arguments = SelectArguments(
        task_texts=task_corpus,
        pool=pool,
        search=Output(_plan_search_stage(planner, step, task_corpus, domain_corpus, pool)),
        corpus=domain_corpus,
        k=None if settings.budget else settings.k,
        budget=settings.budget,
        match=_get_selection_file(planner, matched_step) if matched_step else None,
    )
    size_description = f"{settings.budget:,} texts" if settings.budget else f"k = {settings.k:,}"
    return Stage(
        f"select for {step}", "select", arguments, f"as {matched_step}" if matched_step else size_description
    )


def check_faiss_installation() -> None:
    """Raise a `UserError` if both FAISS wheels are installed, because they overwrite each other's files."""
    with suppress(metadata.PackageNotFoundError):
        cpu_version = metadata.version("faiss-cpu")
        gpu_version = metadata.version("faiss-gpu")
        raise UserError(
            f"faiss-cpu {cpu_version} and faiss-gpu {gpu_version} have overwritten each other's files. Run "
            "`pip uninstall -y faiss-cpu faiss-gpu`, then install one of them."
        )


def _get_selection_file(planner: Planner, step: str) -> Output:
    return Output(planner.get_shared_stage(plan_select_stage, step), SELECTION_FILE)


def _get_matched_step(planner: Planner, step: str) -> str | None:
    """Return the selection step whose size the random `step` copies, unless it overrides `k` or `budget`."""
    settings = planner.config.steps[step]
    if not isinstance(settings, RandomStep) or not settings.match:
        return None
    matched_settings = planner.config.steps[settings.match]
    is_same_size = (matched_settings.k, matched_settings.budget) == (settings.k, settings.budget)
    return settings.match if is_same_size else None


def _plan_search_stage(
    planner: Planner, step: str, task_corpus: Corpus, domain_corpus: Corpus, pool: Output
) -> Stage:
    settings: PoolStep = planner.config.steps[step]
    selector: Selector = get_selectors()[settings.selector_name]
    depth = _get_search_depth(settings, task_corpus.num_texts)
    candidate_count = min(domain_corpus.num_texts, planner.config.domain.pool or domain_corpus.num_texts)
    if selector.stores_neighbors:
        check_neighbor_count(task_corpus.num_texts, min(depth, candidate_count))
    fields = SearchFields(
        method=settings.selector_name,
        task_texts=task_corpus,
        pool=pool,
        depth=depth,
        # One query's neighbors are distinct, so a budget within the depth needs no deeper search.
        min_row_count=settings.budget if settings.budget and settings.budget > depth else 0,
    )
    plan_arguments = selector.plan_arguments
    arguments = plan_arguments(planner, step, fields) if plan_arguments else SearchArguments(**fields)
    size_description = f"{task_corpus.num_texts:,} task texts in {candidate_count:,}"
    return Stage(
        f"search by {settings.selector_name}", "search", arguments, size_description, selector.resource
    )


def _get_search_depth(settings: PoolStep, query_count: int) -> int:
    """Return the rows to rank per query, rounded up so that similar `k` or `budget` values share a search."""
    required_depth = 2 * settings.budget // query_count + 1 if settings.budget else settings.k
    min_depth = _DEFAULT_DEPTH if query_count <= _MAX_QUERIES_AT_DEFAULT_DEPTH else 1
    next_power_of_two = 1 << (required_depth - 1).bit_length()
    return max(min_depth, required_depth, min(next_power_of_two, MAX_NEIGHBOR_COUNT // query_count))


def _plan_random_search(planner: Planner, step: str, fields: SearchFields) -> SearchArguments:
    # With VAMPIRE's seed, the control would be the sample that VAMPIRE trained on.
    return RandomSearchArguments(seed=SHARED_SEED + 1, **fields)


def _plan_embedding_search(planner: Planner, step: str, fields: SearchFields) -> SearchArguments:
    check_faiss_installation()
    model = planner.find_model(planner.config.steps[step].encoder)
    return EmbeddingSearchArguments(model=model, trainer=planner.config.trainer, **fields)


METHOD = Method(
    steps={
        "knn": StepDefinition(
            SelectionStep(),
            plan_selected_adaptation,
            is_applicable=lambda config, _: bool(config.domain.files),
            description="continued pretraining on the task's texts and their nearest domain texts",
        ),
        "selected": StepDefinition(
            SelectionStep(method="auto"),
            plan_selected_adaptation,
            is_applicable=lambda config, _: bool(config.domain.files),
            description="continued pretraining on the task's texts and the most similar domain texts",
        ),
        "random": StepDefinition(
            RandomStep(),
            plan_selected_adaptation,
            is_applicable=lambda config, _: bool(config.domain.files),
            description="continued pretraining on the task's texts and random domain texts",
        ),
    },
    selectors={
        "embedding": Selector(
            ranker=f"{_PACKAGE}.embedding:rank_by_embedding",
            plan_arguments=_plan_embedding_search,
            resource="gpu",
            stores_neighbors=True,
        ),
        "bm25": Selector(ranker=f"{_PACKAGE}.bm25:rank_by_bm25", stores_neighbors=True),
        "classifier": Selector(ranker=f"{_PACKAGE}.classifier:rank_by_classifier"),
        "ngram": Selector(ranker=f"{_PACKAGE}.ngram:rank_by_cross_entropy"),
        "random": Selector(ranker=f"{_PACKAGE}.ranking:rank_randomly", plan_arguments=_plan_random_search),
    },
)
