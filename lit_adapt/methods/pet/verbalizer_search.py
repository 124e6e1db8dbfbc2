"""Label word search from a few examples: AVS (Schick and Schütze 2021) and PETAL (Schick et al. 2020).

Both take the pretrained model's log-probabilities at the mask, shaped (patterns, examples, candidates), and
return (labels, candidates) scores. Unlike in the papers, no two labels share a word.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_adapt.lexical.words import is_unspaced
from lit_adapt.methods.pet.prompt import tokenize_word
from lit_adapt.nn.pretrained import silence_transformers

_MAX_CANDIDATES = 10_000
_AVS_ITERATIONS = 5
_AVS_SAMPLE_COUNT = 250
_AVS_MIN_WEIGHT = 1e-3
_PETAL_TOP_K = 1000


def find_candidate_words(tokenizer: Any, texts: Sequence[str]) -> dict[int, str]:
    """Return the most frequent word-initial tokens of `texts` by token id.

    A candidate has at least two letters, or is one character of a script without spaces.
    """
    with silence_transformers():
        token_counts = Counter(
            chain.from_iterable(tokenizer(list(texts), add_special_tokens=False)["input_ids"])
        )
    words: dict[int, str] = {}
    for token_id, _ in token_counts.most_common():
        word = tokenizer.decode([token_id]).strip()
        if not word.isalpha() or tokenize_word(tokenizer, word) != (token_id,):
            continue
        is_word_initial = tokenizer(f" {word}", add_special_tokens=False)["input_ids"] == [token_id]
        if len(words) < _MAX_CANDIDATES and (is_unspaced(word) or (is_word_initial and len(word) > 1)):
            words[token_id] = word
    return words


def compute_avs_scores(logits: Tensor, targets: Tensor, num_labels: int) -> Tensor:
    """Return how much more probable each word makes a label on that label's examples than on the others.

    The other labels' words are sampled from a distribution that each iteration sharpens.
    """
    contrast_weights = _compute_contrast_weights(targets, num_labels).repeat(1, len(logits)) / len(logits)
    logits = logits.flatten(0, 1)
    scores = logits.new_ones(num_labels, logits.shape[1])
    for _ in range(_AVS_ITERATIONS):
        verbalizers = torch.multinomial(
            scores.clamp(min=_AVS_MIN_WEIGHT), _AVS_SAMPLE_COUNT, replacement=True
        )
        scores = torch.zeros_like(scores)
        for word_indices in verbalizers.T:
            scores += compute_substitution_scores(logits, contrast_weights, word_indices) / _AVS_SAMPLE_COUNT
    return scores


def compute_substitution_scores(logits: Tensor, contrast_weights: Tensor, word_indices: Tensor) -> Tensor:
    """Return (labels, candidates) scores, substituting each candidate for one label in `word_indices`."""
    scores = []
    for label_id, label_weights in enumerate(contrast_weights):
        other_word_indices = torch.cat([word_indices[:label_id], word_indices[label_id + 1 :]])
        other_logits = logits[:, other_word_indices].logsumexp(dim=1, keepdim=True)
        scores.append(label_weights @ (logits - other_logits).sigmoid_())
    return torch.stack(scores)


def compute_petal_scores(log_probabilities: Tensor, targets: Tensor, num_labels: int) -> Tensor:
    """Return each word's log-odds on a label's examples minus those on the others.

    Words outside the label's `_PETAL_TOP_K` most likely ones score -inf.
    """
    log_odds = log_probabilities - (-log_probabilities.clamp(max=-1e-6).expm1()).log()
    scores = _compute_contrast_weights(targets, num_labels) @ log_odds.sum(dim=0)
    likelihoods = F.one_hot(targets, num_labels).T.float() @ log_probabilities.sum(dim=0)
    thresholds = likelihoods.topk(min(_PETAL_TOP_K, scores.shape[1])).values[:, -1:]
    return scores.masked_fill(likelihoods < thresholds, -torch.inf)


SEARCH_METHODS = {"avs": compute_avs_scores, "petal": compute_petal_scores}


def assign_words(scores: Tensor, words_per_label: int) -> list[list[int]]:
    """Return disjoint candidate indices for each label.

    In each round, every label takes its best unassigned candidate, in descending order of those `scores`.
    """
    scores = scores.clamp(min=torch.finfo().min)
    assignments: list[list[int]] = [[] for _ in scores]
    for _ in range(min(words_per_label, scores.shape[1] // len(scores))):
        for label_id in scores.amax(dim=1).argsort(descending=True).tolist():
            word_index = int(scores[label_id].argmax())
            assignments[label_id].append(word_index)
            scores[:, word_index] = -torch.inf
    return assignments


def _compute_contrast_weights(targets: Tensor, num_labels: int) -> Tensor:
    """Return (labels, examples) weights: the mean over a label's examples minus the mean over the others."""
    membership = F.one_hot(targets, num_labels).T.float()
    return F.normalize(membership, p=1) - F.normalize(1 - membership, p=1)
