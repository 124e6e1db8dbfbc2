"""The LightningModule that trains an encoder-decoder to generate each text's target."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lit_adapt.methods.seq2seq.config import Seq2SeqStep
from lit_adapt.methods.seq2seq.generation import generate_texts
from lit_adapt.metrics.generation import compute_text_statistics
from lit_adapt.nn.batch import MicroBatch
from lit_adapt.training.language_module import LanguageModule


class Seq2SeqModule(LanguageModule):
    """Trains an encoder-decoder on a `Seq2SeqDataModule`, or on a transformers collator's batches.

    It logs `train_loss`, `val_loss`, and each metric as in `val_rougeL`.

    Args:
        model: An `AutoModelForSeq2SeqLM`. Validation generates texts with its `generation_config`.
        tokenizer: Its tokenizer, which decodes those texts.
        settings: The optimiser settings. Default: `Seq2SeqStep()`.
    """

    task_type = "seq2seq"

    def __init__(self, model: Any, tokenizer: Any, settings: Seq2SeqStep | None = None) -> None:
        super().__init__(model, settings or Seq2SeqStep())
        self.tokenizer = tokenizer

    def convert_padded_batch(self, inputs: Mapping[str, Tensor]) -> MicroBatch:
        micro_batch = super().convert_padded_batch(inputs)
        texts = self.tokenizer.batch_decode(micro_batch.tokens.split_sequences(), skip_special_tokens=True)
        return micro_batch._replace(details=tuple([text.strip()] for text in texts))

    def validation_step(self, batch: list[MicroBatch], batch_idx: int) -> None:
        batch = self.get_micro_batches(batch)
        super().validation_step(batch, batch_idx)
        sources = []
        references = []
        for micro_batch in batch:
            if micro_batch.source and not micro_batch.is_dummy:
                sources += micro_batch.source.split_sequences()
                references += micro_batch.details
        if sources:
            token_budget = max(micro_batch.count_tokens() for micro_batch in batch)
            texts = generate_texts(self.model, self.tokenizer, sources, token_budget)
            self.batch_statistics.append(compute_text_statistics(references, texts))
