"""The reader: a transformers question-answering model, with a span scorer for entities and relations.

For an answer, the start and end heads are softmaxes over the tokens, and the first token means "no answer".
For mentions, the scorer gives each span one logit for each query of the prompt, as in GLiNER (Zaratiana et
al. 2024). Unlike there, a query is the mean of its own tokens, so that no marker token has to be learnt.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from lit_adapt.config.learners import LossSettings
from lit_adapt.errors import UserError
from lit_adapt.methods.spans.match_head import MATCH_HEAD_FILE, MatchHead
from lit_adapt.methods.spans.windows import WindowBatch
from lit_adapt.nn.batch import PackedBatch
from lit_adapt.nn.forward import apply_token_head, compute_token_states
from lit_adapt.nn.heads import load_for_answers
from lit_adapt.nn.losses import compute_choice_loss, compute_sequence_loss
from lit_adapt.nn.pretrained import save_with_max_length

SCORER_FILE = "span_scorer.safetensors"
SNAPSHOT_PATTERN = "snapshot-*.safetensors"
"""Earlier weights, whose probabilities are averaged with those of the final weights."""

_MASKED_LOGIT = -1e4  # infinity would make the losses NaN
_SCORER_SIZE = 256
_LENGTH_EMBEDDING_COUNT = 12
_LOGIT_SCALE = 0.25


class SpanScorer(nn.Module):
    """Scores each span against each query: GELU(A first + B last + C mean + length) . (D query) + bias.

    The span's projection is a sum of per-word projections, so no span needs a matrix product of its own.
    """

    def __init__(self, hidden_size: int, positive_rate: float = 0.5) -> None:
        """The bias starts at the log-odds of `positive_rate`, the fraction of span-query pairs that match.

        With a zero bias, the first updates would only learn that prior, and overwrite pretrained features.
        """
        super().__init__()
        self.first_word = nn.Linear(hidden_size, _SCORER_SIZE)
        self.last_word = nn.Linear(hidden_size, _SCORER_SIZE, bias=False)
        self.inner_words = nn.Linear(hidden_size, _SCORER_SIZE, bias=False)
        self.query = nn.Linear(hidden_size, _SCORER_SIZE)
        self.length_embeddings = nn.Parameter(torch.zeros(_LENGTH_EMBEDDING_COUNT, _SCORER_SIZE))
        self.bias = nn.Parameter(torch.tensor(math.log(positive_rate / (1 - positive_rate))))

    def forward(self, first_states: Tensor, last_states: Tensor, queries: Tensor, max_words: int) -> Tensor:
        """Return (windows, words, `max_words`, queries) logits. Index [i, k] is the span of words i to i + k.

        `first_states` and `last_states` are (windows, words, hidden_size), of each word's first and last
        token. `queries` are (windows, queries, hidden_size).
        """

        def gather_last_words(word_features: Tensor) -> Tensor:
            return F.pad(word_features, (0, 0, 0, max_words - 1)).unfold(1, max_words, 1).mT

        extents = torch.arange(max_words, device=queries.device)
        inner_projections = self.inner_words(first_states).float()  # prefix sum differences need float32
        prefix_sums = inner_projections.cumsum(dim=1)
        means = (gather_last_words(prefix_sums) - (prefix_sums - inner_projections)[:, :, None]) / (
            extents[:, None] + 1
        )
        spans = self.first_word(first_states)[:, :, None] + gather_last_words(self.last_word(last_states))
        spans = spans + means + self.length_embeddings[extents.clamp(max=_LENGTH_EMBEDDING_COUNT - 1)]
        products = torch.einsum("nwkd,nqd->nwkq", F.gelu(spans), self.query(queries))
        return _LOGIT_SCALE * products.float() + self.bias


def load_reader(model_directory: Path, *, finds_mentions: bool) -> Any:
    """Load the trained reader in `model_directory`. Raise UserError if it lacks a head that it needs."""
    model = load_for_answers(model_directory, must_be_trained=True)
    if not finds_mentions:
        return model
    if (model_directory / SCORER_FILE).is_file():
        add_span_scorer(model, model_directory)
    elif (model_directory / MATCH_HEAD_FILE).is_file():
        model.span_match = MatchHead(model.config.hidden_size)
        model.span_match.load_state_dict(load_file(model_directory / MATCH_HEAD_FILE))
    else:
        raise UserError(
            f"{model_directory} has no trained entity head. Put `multitask` with entity files before it."
        )
    return model


def add_span_scorer(model: Any, model_directory: Path, positive_rate: float = 0.5) -> None:
    """Set `model.span_scorer` to the scorer in `model_directory`, or else a new one for `positive_rate`."""
    model.span_scorer = SpanScorer(model.config.hidden_size, positive_rate)
    if (model_directory / SCORER_FILE).is_file():
        model.span_scorer.load_state_dict(load_file(model_directory / SCORER_FILE))


def save_reader(model: Any, tokenizer_directory: Path, max_length: int, output_directory: Path) -> None:
    """Save `model`. Its entity head is removed and saved separately, as transformers cannot load it."""
    head_files = {"span_scorer": SCORER_FILE, "span_match": MATCH_HEAD_FILE}
    heads = {name: model._modules.pop(name) for name in head_files if hasattr(model, name)}
    save_with_max_length(model, tokenizer_directory, max_length, output_directory)
    for name, head in heads.items():
        save_file(head.state_dict(), output_directory / head_files[name])


class AnswerLogits(NamedTuple):
    """Start and end logits of a batch of windows."""

    by_token: Tensor  # (windows, 2, tokens)
    by_slot: Tensor  # (windows, 2, slots)


def compute_answer_logits(model: Any, tokens: PackedBatch, batch: WindowBatch) -> AnswerLogits:
    """Run the start and end heads of `model` on `tokens`."""
    logits = apply_token_head(model, compute_token_states(model, tokens)).float()
    return arrange_answer_logits(logits, tokens, batch)


def arrange_answer_logits(logits: Tensor, tokens: PackedBatch, batch: WindowBatch) -> AnswerLogits:
    """Return the (tokens, 2) start and end `logits` of `tokens`, padded by token and by slot."""
    slot_logits = torch.stack([logits[batch.slots.input_ids, 0], logits[batch.last_token_indices, 1]], dim=1)
    return AnswerLogits(tokens.pad(logits, _MASKED_LOGIT).mT, batch.slots.pad(slot_logits, _MASKED_LOGIT).mT)


def find_answer_positions(batch: WindowBatch, gold: Tensor) -> Tensor:
    """Return the token positions of the (windows, 2) slots `gold`, of each answer's first and last word."""
    slot_indices = batch.slots.start_indices[:, None] + gold
    token_indices = torch.stack(
        [batch.slots.input_ids[slot_indices[:, 0]], batch.last_token_indices[slot_indices[:, 1]]], dim=1
    )
    return token_indices - batch.slots.input_ids[batch.slots.start_indices, None]


def compute_answer_loss(
    logits: AnswerLogits, batch: WindowBatch, gold: Tensor, settings: LossSettings
) -> Tensor:
    """Return (windows,) losses. `gold` is (windows, 2) slots, or (windows, 2, tokens) distributions."""
    # Over all tokens, as in transformers, so that the exported model needs no word mask.
    if gold.is_floating_point():
        return -(gold * logits.by_token.log_softmax(dim=-1)).sum(dim=-1).mean(dim=1)
    return compute_choice_loss(logits.by_token, find_answer_positions(batch, gold), settings).mean(dim=1)


class SpanLogits(NamedTuple):
    """(windows, words, span lengths, queries) logits, and which of them are spans of a present query."""

    logits: Tensor
    mask: Tensor


def compute_span_logits(model: Any, tokens: PackedBatch, batch: WindowBatch, max_words: int) -> SpanLogits:
    """Run `model.span_scorer` on every span of up to `max_words` words in `tokens`."""
    states = compute_token_states(model, tokens)
    positions = torch.arange(max(tokens.lengths), device=states.device)
    query_starts, query_ends = batch.query_ranges[..., None].unbind(dim=2)
    is_query_token = (query_starts <= positions) & (positions < query_ends)
    query_lengths = query_ends - query_starts
    queries = is_query_token.to(states.dtype) @ tokens.pad(states) / query_lengths.clamp(min=1)

    def pad_words(slot_values: Tensor) -> Tensor:
        # Rolled and not sliced, so that a batch of empty texts still has one (masked) word.
        return batch.slots.pad(slot_values).roll(-1, dims=1)

    is_word = pad_words(batch.slots.positions > 0)
    max_words = min(max_words, is_word.shape[1])
    logits = model.span_scorer(
        pad_words(states[batch.slots.input_ids]),
        pad_words(states[batch.last_token_indices]),
        queries,
        max_words,
    )
    is_span = F.pad(is_word, (0, max_words - 1)).unfold(1, max_words, 1)
    return SpanLogits(logits, is_span[..., None] & (query_lengths[:, None, None, :, 0] > 0))


def compute_mention_loss(span_logits: SpanLogits, gold: Tensor, settings: LossSettings) -> Tensor:
    """Return (windows,) losses. `gold` is (mentions, 4): a window, a query, a first and a last word."""
    logits, mask = span_logits
    window_indices, query_indices, first_words, last_words = gold.unbind(dim=1)
    extents = last_words - first_words
    # The extra span length receives the mentions that are too long to be scored.
    targets = F.pad(torch.zeros_like(logits), (0, 0, 0, 1))
    targets[window_indices, first_words, extents.clamp(max=logits.shape[2]), query_indices] = 1
    targets = targets[:, :, :-1] * mask
    return compute_sequence_loss(logits.flatten(1), targets.flatten(1), mask.flatten(1), settings=settings)
