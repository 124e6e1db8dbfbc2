"""The settings of the steps for `task.type=seq2seq`."""

from dataclasses import dataclass

from lit_adapt.config.steps import Step, TransformerStep, ValidatedStep


@dataclass(frozen=True, kw_only=True)
class Seq2SeqStep(ValidatedStep, TransformerStep):
    """Fine-tuning an encoder-decoder to generate the targets."""

    is_learner = True

    auto_epochs: int = 3
    auto_min_steps: int = 300
    lr: float = 1e-4


@dataclass(frozen=True, kw_only=True)
class ZeroShotSeq2SeqStep(Step):
    """An encoder-decoder with no training on the task."""

    is_learner = True

    max_length: int | None = None
