"""The settings of the linear learners."""

from dataclasses import dataclass, field, replace
from typing import Self

from lit_adapt.config.learners import LABEL_TYPES
from lit_adapt.config.steps import UNKEYED, Step, require, require_one_of, require_positive

GENSIM_INSTALL_HINT = "Run `make install-gensim` in a clone."


@dataclass(frozen=True, kw_only=True)
class TfidfStep(Step):
    """A linear model on TF-IDF of word and character n-grams."""

    is_learner = is_first = True
    task_types = LABEL_TYPES

    c: list[float] = field(default_factory=lambda: [1.0, 10.0, 100.0])
    """Inverse regularisation strengths to try. The best on dev is kept."""

    def __post_init__(self) -> None:
        require(self, "c", bool(self.c) and min(self.c) > 0, "a list of numbers above 0")


@dataclass(frozen=True, kw_only=True)
class Word2VecStep(TfidfStep):
    """A linear model on the mean of a text's word vectors."""

    c: list[float] = field(default_factory=lambda: [0.01, 0.1, 1.0], metadata=UNKEYED)
    method: str = "skipgram"
    """`skipgram`, `cbow` or `fasttext`."""
    vectors: str | None = field(default=None, metadata=UNKEYED)
    """A text file of vectors, in GloVe's format, to use instead of training them."""
    dimensions: int = 100
    """The size of a word vector."""
    window: int = 5
    """Words of context on each side."""
    epochs: int = 5
    """Passes over the text."""
    min_count: int = 2
    """Words with fewer occurrences get no vector."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_of(self, "method", "skipgram", "cbow", "fasttext")
        require_positive(self, "dimensions", "window", "epochs", "min_count")

    def shrink_for_debug(self) -> Self:
        return replace(self, min_count=1)
