"""Decoding of readers' logits into spans. With several readers, their probabilities are averaged."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from lit_adapt.formats.spans.records import Span, remove_overlaps
from lit_adapt.methods.spans.match_head import match_mentions
from lit_adapt.methods.spans.reader import (
    AnswerLogits,
    SpanLogits,
    compute_answer_logits,
    compute_span_logits,
)
from lit_adapt.methods.spans.windows import WindowBatch, Windows
from lit_adapt.metrics.scores import METRICS
from lit_adapt.metrics.spans import SpansByRow, compute_span_statistics
from lit_adapt.nn.batch import PackedBatch

THRESHOLD_GRID = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
DEFAULT_THRESHOLD = 0.3
_MAX_CANDIDATES_PER_WINDOW = 1024


class Candidate(NamedTuple):
    """A span of one window. Its words are counted from the window's start."""

    first_word: int
    last_word: int
    query_index: int
    probability: float
    score: float
    """Ranks it against the candidates of all windows of its row."""


Candidates = dict[int, list[Candidate]]
"""Keyed by window index."""


@dataclass(frozen=True)
class Decoder:
    """The decoding settings, which are stored with a reader under these names."""

    max_span_words: int = 60
    nested: bool = False
    may_abstain: bool = False
    threshold: float = 0.5
    """The probability that a mention must exceed. Stored readers that lack it use this default."""

    def find_candidates(
        self, models: Sequence[Any], tokens: PackedBatch, batch: WindowBatch, *, is_question: bool
    ) -> Candidates:
        """Run `models` on `tokens`, and return the candidates of their mean probabilities."""
        if is_question:
            return self.select_answers(
                [compute_answer_logits(model, tokens, batch) for model in models], batch
            )
        if hasattr(models[0], "span_scorer"):
            outputs = [compute_span_logits(model, tokens, batch, self.max_span_words) for model in models]
            return self.select_mentions(outputs, batch)
        mentions, probabilities = match_mentions(models, tokens, batch, self.max_span_words, self.threshold)
        return _group_by_window(F.pad(mentions, (0, 1)), probabilities, batch)

    @torch.no_grad()
    def select_answers(self, outputs: Sequence[AnswerLogits], batch: WindowBatch) -> Candidates:
        """Return the most probable answer of each window in `batch` that has a word."""
        log_probs = torch.stack([output.by_slot.log_softmax(dim=-1) for output in outputs])
        log_probs = log_probs.logsumexp(dim=0) - math.log(len(outputs))
        start_log_probs, end_log_probs = log_probs.masked_fill(
            ~batch.make_word_mask()[:, None], -torch.inf
        ).unbind(dim=1)
        max_words = self.max_span_words
        end_log_probs = F.pad(end_log_probs, (0, max_words - 1), value=-torch.inf).unfold(1, max_words, 1)
        span_log_probs, flat_indices = (start_log_probs[..., None] + end_log_probs).flatten(1).max(dim=1)
        # Relative to the window's own "no answer", so that scores are comparable between windows.
        scores = span_log_probs - log_probs[..., 0].sum(dim=1)
        candidates: Candidates = {}
        for index, flat_index, probability, score in zip(
            batch.indices, flat_indices.tolist(), span_log_probs.exp().tolist(), scores.tolist(), strict=True
        ):
            slot, extent = divmod(flat_index, max_words)
            candidate = Candidate(slot - 1, slot - 1 + extent, 0, probability, score)
            candidates[index] = [candidate] if score > -math.inf else []
        return candidates

    @torch.no_grad()
    def select_mentions(self, outputs: Sequence[SpanLogits], batch: WindowBatch) -> Candidates:
        """Return the spans of each window in `batch` whose probability exceeds `threshold`."""
        probabilities = torch.stack([output.logits.sigmoid() for output in outputs]).mean(dim=0)
        flat_probabilities = (probabilities * outputs[0].mask).flatten(1)
        top_candidates = flat_probabilities.topk(min(_MAX_CANDIDATES_PER_WINDOW, flat_probabilities.shape[1]))
        is_selected = top_candidates.values > self.threshold
        first_words, extents, query_indices = torch.unravel_index(
            top_candidates.indices[is_selected], probabilities.shape[1:]
        )
        columns = [is_selected.nonzero()[:, 0], first_words, first_words + extents, query_indices]
        return _group_by_window(torch.stack(columns, dim=1), top_candidates.values[is_selected], batch)

    def decode_spans(self, windows: Windows, candidates: Mapping[int, list[Candidate]]) -> list[list[Span]]:
        """Return each row's mentions in text order, or its answer if it has one."""
        scored_spans: dict[int, list[tuple[float, Span]]] = {
            record.row_index: [] for record in windows.records
        }
        for index, window in enumerate(windows.items):
            for candidate in candidates[index]:
                record = windows.records[window.record_indices[candidate.query_index]]
                first_word = window.words[candidate.first_word]
                last_word = window.words[candidate.last_word]
                span = window.passage.make_span(first_word, last_word, record.label, candidate.probability)
                if record.kind == "answer":
                    span = span._replace(label=record.context[span.start : span.end])
                    is_valid = candidate.score > 0 or not self.may_abstain
                else:  # a mention at a window's edge may be part of one that the next window contains
                    is_valid = (first_word + last_word) // 2 in window.scored_words
                if is_valid:
                    scored_spans[record.row_index].append((candidate.score, span))
        ranked_rows = [[span for _, span in sorted(row, reverse=True)] for row in scored_spans.values()]
        if windows.records[0].kind == "answer":
            return [row[:1] for row in ranked_rows]
        return [sorted(row if self.nested else remove_overlaps(row)) for row in ranked_rows]


def _group_by_window(mentions: torch.Tensor, probabilities: torch.Tensor, batch: WindowBatch) -> Candidates:
    """Convert (mentions, 4) rows of a window of `batch`, a first and a last word, and a query index."""
    candidates: Candidates = {index: [] for index in batch.indices}
    for (position, first_word, last_word, query_index), probability in zip(
        mentions.tolist(), probabilities.tolist(), strict=True
    ):
        candidate = Candidate(first_word, last_word, query_index, probability, probability)
        candidates[batch.indices[position]].append(candidate)
    return candidates


def filter_by_confidence(predicted: SpansByRow, threshold: float) -> list[list[Span]]:
    """Return the `predicted` spans above `threshold`. Decoding is greedy, so it would give the same ones."""
    return [[span for span in spans if span.confidence > threshold] for spans in predicted]


def select_threshold(gold: SpansByRow, predicted: SpansByRow) -> float:
    """Return the value of `THRESHOLD_GRID` that maximises micro F1. A tie goes to the nearest to the default.

    `predicted` must have been decoded at the grid's lowest value.
    """

    def rank_threshold(threshold: float) -> tuple[float, float]:
        statistics = compute_span_statistics("ner", gold, filter_by_confidence(predicted, threshold))
        return METRICS["ner"]["micro_f1"](statistics), -abs(threshold - DEFAULT_THRESHOLD)

    return max(THRESHOLD_GRID, key=rank_threshold)
