"""LightningModules for taggers and readers. Both log `train_loss`, `val_loss`, and metrics as `val_NAME`."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_adapt.formats.spans.records import Span
from lit_adapt.methods.spans.config import QAStep, ReaderStep, TaggingStep, WindowedStep
from lit_adapt.methods.spans.decoding import (
    DEFAULT_THRESHOLD,
    THRESHOLD_GRID,
    Decoder,
    filter_by_confidence,
    select_threshold,
)
from lit_adapt.methods.spans.reader import (
    compute_answer_logits,
    compute_answer_loss,
    compute_mention_loss,
    compute_span_logits,
)
from lit_adapt.methods.spans.tagging import (
    compute_tag_logits,
    decode_entities,
    decode_token_labels,
    get_tag_names,
    split_log_probs,
)
from lit_adapt.methods.spans.windows import Windows
from lit_adapt.metrics.spans import SpansByRow, compute_span_statistics
from lit_adapt.nn.batch import MicroBatch
from lit_adapt.nn.forward import apply_token_head, compute_token_states
from lit_adapt.nn.losses import LabelLoss
from lit_adapt.training.module import BaseModule


class SpanModule(BaseModule):
    """Validation records each window's output, and decodes once those of all ranks have been gathered."""

    @abstractmethod
    def decode_spans(self, windows: Windows, outputs: dict[int, Any], gold: SpansByRow) -> list[list[Span]]:
        """Return each dev row's spans from the `outputs` of its `windows`. `gold` may tune the decoding."""

    def compute_validation_metrics(self) -> dict[str, float]:
        # Lightning's sanity check runs only the first batches, and decoding needs every window.
        return {} if self.trainer.sanity_checking else super().compute_validation_metrics()

    def concatenate_statistics(self, batch_statistics: list[Any]) -> np.ndarray:
        trainer: Any = self.trainer
        dataset = trainer.test_dataloaders.dataset if trainer.testing else trainer.datamodule.validation
        windows: Windows = dataset.store
        gold_by_row: dict[int, set[Span]] = {}
        for record in windows.records:
            gold_by_row.setdefault(record.row_index, set()).update(record.spans)
        gold = [list(spans) for spans in gold_by_row.values()]
        outputs = {index: output for batch in batch_statistics for index, output in batch.items()}
        return compute_span_statistics(str(self.task_type), gold, self.decode_spans(windows, outputs, gold))


class TaggingModule(SpanModule):
    """Trains a transformers token classifier on a `TaggingDataModule` or on a collator's padded batches.

    Args:
        model: An `AutoModelForTokenClassification` whose labels are BIO tags.
        settings: The optimiser and loss settings. Default: `TaggingStep()`.
        targets: The training words' tag ids, which `class_weights=balanced` needs.
    """

    task_type = "ner"
    label_level = "token"

    def __init__(
        self, model: Any, settings: WindowedStep | None = None, *, targets: np.ndarray | None = None
    ) -> None:
        super().__init__(model, settings := settings or TaggingStep())
        types = [tag[2:] or tag for tag in get_tag_names(model)]  # a type's weight applies to both its tags
        self.loss = LabelLoss("classification", types, settings, targets)

    def compute_loss_sum(self, micro_batch: MicroBatch) -> Tensor:
        if (batch := micro_batch.details) is None:  # from a collator, with a target at each labelled token
            states = compute_token_states(self.model, micro_batch.tokens, micro_batch.target_indices)
            logits = apply_token_head(self.model, states)
            if not self.training:
                self.batch_statistics.append(
                    decode_token_labels(logits, micro_batch, get_tag_names(self.model))
                )
            return self.loss(logits, micro_batch.targets)
        logits = compute_tag_logits(self.model, micro_batch.tokens, batch)
        if not self.training:
            self.batch_statistics.append(split_log_probs(logits, batch))
        word_logits = logits[micro_batch.target_indices]
        if micro_batch.targets.is_floating_point():  # a teacher's soft labels
            return F.cross_entropy(word_logits.float(), micro_batch.targets, reduction="sum")
        return self.loss(word_logits, micro_batch.targets)

    def concatenate_statistics(self, batch_statistics: list[Any]) -> np.ndarray:
        if isinstance(batch_statistics[0], dict):
            return super().concatenate_statistics(batch_statistics)
        gold, predicted = zip(*(row for rows in batch_statistics for row in rows), strict=True)
        return compute_span_statistics("ner", gold, predicted)

    def decode_spans(self, windows: Windows, outputs: dict[int, Any], gold: SpansByRow) -> list[list[Span]]:
        return decode_entities(windows, outputs, get_tag_names(self.model))


class ReaderModule(SpanModule):
    """Trains a reader on a `ReaderDataModule`. For mentions, each validation also selects the threshold.

    Args:
        model: An `AutoModelForQuestionAnswering`. For `mentions` records it needs a `span_scorer`.
        settings: The optimiser, loss and decoding settings. Default: `QAStep()`.
    """

    settings: ReaderStep
    threshold: Tensor

    def __init__(self, model: Any, settings: ReaderStep | None = None) -> None:
        super().__init__(model, settings := settings or QAStep())
        self.task_type = "ner" if hasattr(model, "span_scorer") else "qa"
        self._decoder = Decoder(
            settings.max_span_words,
            bool(settings.nested),
            bool(settings.may_abstain),
            settings.min_confidence or THRESHOLD_GRID[0],
        )
        # A buffer, so that checkpoints and the restored best weights have the threshold selected for them.
        threshold = torch.tensor(settings.min_confidence or DEFAULT_THRESHOLD)
        self.register_buffer("threshold", threshold, persistent=self.task_type == "ner")

    def predict_padded_batch(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the start and end logits of answers for `inputs`: (sequences, length, 2)."""
        output = self(**inputs)
        return torch.stack([output.start_logits, output.end_logits], dim=-1).float()

    def get_decoder(self) -> Decoder:
        """Return the decoder for the current weights."""
        return replace(self._decoder, threshold=round(self.threshold.item(), 6))

    def compute_loss_sum(self, micro_batch: MicroBatch) -> Tensor:
        batch, gold, is_question = micro_batch.details
        if is_question:
            answer_logits = compute_answer_logits(self.model, micro_batch.tokens, batch)
            losses = compute_answer_loss(answer_logits, batch, gold, self.settings)
            if not self.training:
                self.batch_statistics.append(self._decoder.select_answers([answer_logits], batch))
        else:
            span_logits = compute_span_logits(
                self.model, micro_batch.tokens, batch, self.settings.max_span_words
            )
            losses = compute_mention_loss(span_logits, gold, self.settings)
            if not self.training:
                self.batch_statistics.append(self._decoder.select_mentions([span_logits], batch))
        loss = (losses[: len(micro_batch.targets)] * micro_batch.targets).sum()
        if self.task_type == "qa":
            return loss
        # A batch uses only one of the two heads, and DDP needs a gradient for every weight in every update.
        heads = [module for module in self.model.children() if module is not self.model.base_model]
        return loss + 0 * sum(weight.sum() for head in heads for weight in head.parameters())

    def decode_spans(self, windows: Windows, outputs: dict[int, Any], gold: SpansByRow) -> list[list[Span]]:
        predicted = self._decoder.decode_spans(windows, outputs)
        if windows.records[0].kind == "answer" or self.settings.min_confidence:
            return predicted
        if not self.trainer.testing:
            self.threshold.fill_(select_threshold(gold, predicted))
        return filter_by_confidence(predicted, self.get_decoder().threshold)
