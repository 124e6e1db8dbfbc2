"""Inference for the entity readers that release 0.1.0 stored (Li et al. 2020). No stage trains them.

Such a reader takes one query per window. Its start and end heads select words, and a match head pairs them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_adapt.methods.spans.windows import WindowBatch
from lit_adapt.nn.batch import PackedBatch
from lit_adapt.nn.forward import apply_token_head, compute_token_states

MATCH_HEAD_FILE = "span_match.safetensors"
_MAX_BOUNDARY_CANDIDATES = 64


class MatchHead(nn.Module):
    """w . GELU(W [start; end] + b), with W in two halves so that no pair needs a product of its own."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.start = nn.Linear(hidden_size, hidden_size)
        self.end = nn.Linear(hidden_size, hidden_size, bias=False)
        self.output = nn.Linear(hidden_size, 1)

    def forward(self, states: Tensor, start_indices: Tensor, end_indices: Tensor) -> Tensor:
        """Return (pairs,) logits for pairs of indices into (tokens, hidden_size) `states`."""
        unique_starts, start_inverse = start_indices.unique(return_inverse=True)
        unique_ends, end_inverse = end_indices.unique(return_inverse=True)
        hidden = self.start(states[unique_starts])[start_inverse] + self.end(states[unique_ends])[end_inverse]
        return self.output(F.gelu(hidden))[:, 0]


def match_mentions(
    models: Sequence[Any], tokens: PackedBatch, batch: WindowBatch, max_words: int, threshold: float
) -> tuple[Tensor, Tensor]:
    """Return (mentions, 3) rows of a window, a first and a last word, and each mention's probability.

    Its start, end and match probabilities, each averaged over `models`, must all exceed `threshold`.
    """
    first_indices = batch.slots.pad(batch.slots.input_ids)
    last_indices = batch.slots.pad(batch.last_token_indices)
    states = [compute_token_states(model, tokens) for model in models]
    token_probabilities = (
        torch.stack(list(map(apply_token_head, models, states))).float().sigmoid().mean(dim=0)
    )
    slot_probabilities = (
        torch.stack([token_probabilities[first_indices, 0], token_probabilities[last_indices, 1]])
        * batch.make_word_mask()
    )
    top_slots = slot_probabilities.topk(min(_MAX_BOUNDARY_CANDIDATES, slot_probabilities.shape[-1])).indices
    is_top = torch.zeros_like(slot_probabilities, dtype=torch.bool).scatter(-1, top_slots, True)
    is_start, is_end = is_top & (slot_probabilities > threshold)
    pairs = (is_start[:, :, None] & is_end[:, None, :]).triu().tril(max_words - 1).nonzero()
    windows, starts, ends = pairs.unbind(dim=1)
    match_logits = [
        model.span_match(model_states, first_indices[windows, starts], last_indices[windows, ends])
        for model, model_states in zip(models, states, strict=True)
    ]
    match_probabilities = torch.stack(match_logits).float().sigmoid().mean(dim=0)
    probabilities = (
        match_probabilities * slot_probabilities[0, windows, starts] * slot_probabilities[1, windows, ends]
    )
    mentions = torch.stack([windows, starts - 1, ends - 1], dim=1)
    return mentions[match_probabilities > threshold], probabilities[match_probabilities > threshold]
