"""The settings of continued pretraining."""

from dataclasses import dataclass, field, replace
from typing import Self

from lit_adapt.config.steps import (
    UNKEYED,
    Overflow,
    Step,
    TransformerStep,
    require,
    require_one_of,
    require_positive,
)


@dataclass(frozen=True, kw_only=True)
class MLMStep(TransformerStep):
    """Continued pretraining, by masked LM or whichever objective suits the model."""

    needs_lm_head = True

    batch_size: int = 32
    objective: str = "auto"
    """`auto` is the model's own. BERT also takes `next_sentence`."""
    masking: str = "token"
    """The unit that a masked LM masks: a `token`, a `word` or a `span` of words."""
    mask_rate: float = 0.15
    """The fraction of tokens to mask, resampled each epoch. Decoders mask none."""
    dropout: float | None = None
    """Replaces the model's dropout rates during this step only."""
    freeze: float = 0.0
    """The fraction of the layers to freeze, from the lowest. The embeddings are frozen with them."""
    packing: str = "lines"
    """`lines`: one example per text, long ones in chunks. `blocks`: texts joined, then sliced."""
    held_out_tokens: int = 16_384
    """The maximum number of tokens on which the loss is measured before and after training."""
    new_head: bool = False
    """Accept a model with no trained language-model head, and start one from random weights."""
    new_words: int = field(default=0, metadata=UNKEYED)
    """First add this many of the text's words to the vocabulary."""
    per_seed: bool = field(default=False, metadata=UNKEYED)
    """Repeat the step for every seed, instead of sharing one model."""
    snapshots: int = field(default=0, metadata=UNKEYED)
    """Also fine-tune from this many intermediate snapshots of the step, to see when to stop."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "held_out_tokens")
        require(self, "mask_rate", 0 < self.mask_rate < 1, "between 0 and 1")
        require(self, "dropout", self.dropout is None or 0 <= self.dropout < 1, "at least 0 and below 1")
        require(self, "packing", self.packing in ("lines", "blocks"), "lines or blocks")
        require_one_of(self, "objective", "auto", "masked", "next_sentence", "causal", "span_corruption")
        require_one_of(self, "masking", "token", "word", "span")
        require(self, "new_words", self.new_words >= 0, "at least 0")
        require(self, "snapshots", 0 <= self.snapshots <= 50, "from 0 to 50")
        require(self, "freeze", 0 <= self.freeze < 1, "at least 0 and below 1")
        require(
            self,
            "freeze",
            not (self.freeze and (self.new_words or self.lora_rank)),
            "0 with new_words or lora_rank",
        )
        if self.objective == "next_sentence":
            require(self, "packing", self.packing == "lines", "lines, as next_sentence makes its own pairs")

    @property
    def overflow(self) -> Overflow:
        return "blocks" if self.packing == "blocks" else "chunks"

    def shrink_for_debug(self) -> Self:
        return replace(super().shrink_for_debug(), held_out_tokens=256, snapshots=min(self.snapshots, 1))


@dataclass(frozen=True, kw_only=True)
class CustomFilesStep(MLMStep):
    """Adaptation to files that the step names itself."""

    files: list[str] = field(default_factory=list, metadata=UNKEYED)
    """Paths or globs."""
    text: list[str] = field(default_factory=list, metadata=UNKEYED)
    """Their text columns. Default: `domain.text` for `not_dapt`, `task.text` for `transfer`."""


@dataclass(frozen=True, kw_only=True)
class FromStep(Step):
    """Starts a chain at another model."""

    is_first = True
    creates_model = False

    model: str | None = None
    """Hub name or directory."""
