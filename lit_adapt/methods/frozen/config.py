"""The settings of the `frozen` learner."""

from dataclasses import dataclass

from lit_adapt.config.learners import ClassifierStep, LongTextSettings
from lit_adapt.config.steps import require


@dataclass(frozen=True, kw_only=True)
class FrozenStep(LongTextSettings, ClassifierStep):
    """A linear head on a learned mix of a frozen model's layers."""

    auto_epochs: int = 20
    auto_min_steps: int = 600
    batch_size: int = 64
    lr: float = 2e-3
    patience: int = 5
    dropout: float = 0.3
    """The dropout rate of the mixed features."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "dropout", 0 <= self.dropout < 1, "at least 0 and below 1")
