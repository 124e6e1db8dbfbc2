"""The settings of the prompt-based learners `zero_shot`, `pet` and `ipet`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from lit_adapt.config.steps import UNKEYED, Step, TransformerStep, require, require_one_of, require_positive
from lit_adapt.methods.self_training.config import StudentStep


@dataclass(frozen=True, kw_only=True)
class PromptStep(Step):
    """Patterns and verbalizers. The planner passes them as arguments to the stages that use them."""

    is_learner = True
    needs_lm_head = True
    task_types = ("classification",)

    patterns: list[Any] = field(default_factory=list, metadata=UNKEYED)
    """Each is a string, or a `pattern` with its own `verbalizer`. Default: three task-independent ones."""
    verbalizer: Any = field(default=None, metadata=UNKEYED)
    """A map from each label to its words, or the path of a YAML file with one. Default: the label names."""
    calibrate: bool = field(default=True, metadata=UNKEYED)
    """Subtract each label's mean zero-shot score on unlabelled text."""
    max_length: int | None = None

    def list_verbalizers(self) -> list[Any]:
        """Return the verbalizers that are set, for all patterns or for one, as maps or paths."""
        pattern_verbalizers = [
            entry.get("verbalizer") for entry in self.patterns if isinstance(entry, Mapping)
        ]
        return [source for source in (self.verbalizer, *pattern_verbalizers) if source is not None]

    def list_input_files(self) -> list[str]:
        return [source for source in self.list_verbalizers() if isinstance(source, str)]


@dataclass(frozen=True, kw_only=True)
class PETStep(PromptStep, TransformerStep):
    """Pattern-exploiting training. The training settings apply to each ensemble member."""

    is_few_shot = True

    auto_epochs: int = 3
    auto_min_steps: int = 24
    lr: float = 1e-5
    alpha: float = 1e-4
    """The weight of the masked-LM loss. The label loss has weight 1 - `alpha`."""
    mlm_ratio: float = 0.25
    """Unlabelled texts in an update, per labelled text."""
    unlabelled: int = field(default=800, metadata=UNKEYED)
    """The maximum number of unlabelled rows to label and train on."""
    repetitions: int = field(default=1, metadata=UNKEYED)
    """Members per pattern."""
    weighting: str = field(default="accuracy", metadata=UNKEYED)
    """`accuracy` weights a member by its pattern's zero-shot accuracy on the labelled rows. Or `uniform`."""
    search: str | None = field(default=None, metadata=UNKEYED)
    """The verbalizer search method: `avs` or `petal`."""
    words_per_label: int = field(default=10, metadata=UNKEYED)
    """The number of words that `search` selects for each label."""
    student: StudentStep = field(default_factory=StudentStep, metadata=UNKEYED)
    """The classifier that trains on the ensemble's soft labels."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "unlabelled", "repetitions", "words_per_label")
        require(self, "alpha", 0 <= self.alpha <= 0.5, "the weight of the masked-LM loss, from 0 to 0.5")
        require(self, "mlm_ratio", 0 <= self.mlm_ratio < math.inf, "at least 0")
        require_one_of(self, "weighting", "accuracy", "uniform")
        require(self, "search", self.search in (None, "avs", "petal"), "avs, petal or null")

    def shrink_for_debug(self) -> Self:
        return replace(super().shrink_for_debug(), unlabelled=8, repetitions=1)


@dataclass(frozen=True, kw_only=True)
class IPETStep(PETStep):
    """Iterative PET: each generation of members trains on examples that the previous one labelled."""

    generations: int | None = field(default=None, metadata=UNKEYED)
    """Generations after the first. Default: until one has 1,000 examples, or the next would need half the
    unlabelled rows."""
    growth: int = field(default=5, metadata=UNKEYED)
    """The factor by which the training set grows in each generation. With no labels it starts at 10 rows."""
    peer_share: float = field(default=1.0, metadata=UNKEYED)
    """The fraction of the other members that label a member's next examples. At least one does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "generations")
        require(self, "growth", self.growth >= 2, "at least 2")
        require(self, "peer_share", 0 < self.peer_share <= 1, "above 0 and at most 1")

    def shrink_for_debug(self) -> Self:
        return replace(super().shrink_for_debug(), generations=1)
