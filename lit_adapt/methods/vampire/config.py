"""The settings of VAMPIRE's autoencoder and of its classifier."""

import math
from dataclasses import dataclass, field

from lit_adapt.config.learners import ClassifierStep
from lit_adapt.config.steps import UNKEYED, ValidatedStep, require, require_one_of, require_positive


@dataclass(frozen=True, kw_only=True)
class VampireClassifierStep(ClassifierStep):
    """The classifier over word embeddings and VAMPIRE's features."""

    auto_epochs: int = 50
    auto_min_steps: int = 1000
    batch_size: int = 32
    lr: float = 4e-3
    weight_decay: float = 0.0
    patience: int = 5
    max_length: int | None = 400
    use_vampire: bool = True
    """False gives the baseline: the same classifier without VAMPIRE's features."""


@dataclass(frozen=True, kw_only=True)
class VampireStep(ValidatedStep):
    """The autoencoder, which both the learner and the selector use."""

    is_learner = is_first = True
    task_types = ("classification",)

    auto_epochs: int = 4
    auto_min_steps: int = 600
    batch_size: int = 512
    lr: float = 1.5e-2
    weight_decay: float = 0.0
    patience: int = 5
    max_length: int | None = 400
    sample: int = 200_000
    """The maximum number of unlabelled texts to train on, and separately of task texts."""
    vocabulary: int = 30_000
    """The vocabulary size. It holds the most frequent words, without English stop words."""
    topics: int = 81
    """The number of topics, which is the size of every layer."""
    activation: str = "none"
    """`none` or `relu`."""
    dropout: float = 0.49
    """The dropout rate of the latent vector."""
    kl_weight: float = 0.05
    """The final weight of the KL term."""
    kl_annealing: str = "linear"
    """The schedule of that weight over the planned updates: `linear`, `sigmoid` or `constant`."""
    embedding: str = field(default="mean", metadata=UNKEYED)
    """The vector that selection compares. `mean`: (h1 + theta) / 2. `paper`: h1 - 20 h2 + theta."""
    per_seed: bool = field(default=False, metadata=UNKEYED)
    """Train a separate autoencoder for each of the learner's seeds."""
    classifier: VampireClassifierStep = field(default_factory=VampireClassifierStep, metadata=UNKEYED)
    """The settings of the classifier."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "sample", "vocabulary")
        require(self, "topics", self.topics >= 2, "at least 2")
        require(self, "batch_size", self.batch_size >= 2, "at least 2, for batch norm")
        require(self, "dropout", 0 <= self.dropout < 1, "at least 0 and below 1")
        require(self, "kl_weight", 0 <= self.kl_weight < math.inf, "at least 0")
        require_one_of(self, "activation", "none", "relu")
        require_one_of(self, "kl_annealing", "linear", "sigmoid", "constant")
        require_one_of(self, "embedding", "mean", "paper")
