"""The settings of the steps that adapt to a selection of the domain corpus."""

from dataclasses import dataclass, field

from lit_adapt.config.steps import UNKEYED, Step, require_one_of, require_positive
from lit_adapt.errors import UserError
from lit_adapt.methods.pretraining.config import MLMStep
from lit_adapt.registry import get_selectors

_AUTO_SELECTOR = "classifier"
"""The most precise selector in benchmarks/selection.py."""
MAX_NEIGHBOR_COUNT = 2**28  # 3 GB


def check_neighbor_count(query_count: int, depth: int) -> None:
    """Raise a `UserError` if `depth` neighbors for each of `query_count` queries exceed the memory limit."""
    if query_count * depth > MAX_NEIGHBOR_COUNT:
        raise UserError(
            f"{depth:,} neighbors for each of {query_count:,} texts exceed the limit of "
            f"{MAX_NEIGHBOR_COUNT:,} in total. Decrease k or budget, or use method=auto, which has no limit."
        )


@dataclass(frozen=True, kw_only=True)
class PoolStep(MLMStep):
    """Adaptation to the task's texts and a subset of the domain's."""

    auto_epochs: int = 3
    k: int = field(default=50, metadata=UNKEYED)
    """Domain texts per task text, before deduplication."""
    budget: int | None = field(default=None, metadata=UNKEYED)
    """The total number of domain texts. It takes precedence over `k`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "k", "budget")

    @property
    def selector_name(self) -> str:
        """The registry name of the selector that ranks the domain's texts."""
        return "random"


@dataclass(frozen=True, kw_only=True)
class SelectionStep(PoolStep):
    """The subset is the one that `method` ranks as most similar to the task."""

    method: str = field(default="vampire", metadata=UNKEYED)
    """`vampire`, `embedding`, `bm25`, `classifier`, `ngram`, `random` or `auto`."""
    encoder: str = field(default="sentence-transformers/all-MiniLM-L6-v2", metadata=UNKEYED)
    """The hub name or directory of the model that the method `embedding` uses."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # The steps' defaults are constructed while the registry loads, so they cannot query it.
        if self.method not in ("auto", SelectionStep.method):
            require_one_of(self, "method", "auto", *sorted(get_selectors()))

    @property
    def selector_name(self) -> str:
        return _AUTO_SELECTOR if self.method == "auto" else self.method


@dataclass(frozen=True, kw_only=True)
class RandomStep(PoolStep):
    """The subset is a uniform sample, as the control for a `SelectionStep`."""

    parent_field = "match"

    match: str | None = field(default=None, metadata=UNKEYED)
    """The step whose size, updates and settings it copies. Default: `knn` or another selection in `arms`."""

    def can_inherit_from(self, other: Step) -> bool:
        return isinstance(other, SelectionStep)
