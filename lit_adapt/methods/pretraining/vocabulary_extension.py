"""Vocabulary extension with a corpus's most fragmented frequent words.

New tokens are added to the tokenizer's subword model. transformers' added tokens would lose or insert spaces.
"""

import json
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from lit_adapt.data.masking import WordBoundaries
from lit_adapt.errors import UserError

Word = tuple[int, ...]
"""The token ids of its subwords."""
_MIN_WORD_FREQUENCY = 3


def find_fragmented_words(tokenizer: Any, sequences: Iterable[list[int]], count: int) -> list[Word]:
    """Return the `count` alphabetic words in `sequences` that would save the most tokens, best first."""
    boundaries = WordBoundaries(tokenizer)
    frequencies = Counter[Word]()
    for token_ids in sequences:
        is_word_start = boundaries.find_word_starts(np.array(token_ids, int))
        offsets = [*np.flatnonzero(is_word_start).tolist(), len(token_ids)]
        frequencies.update(tuple(token_ids[start:end]) for start, end in pairwise(offsets) if end - start > 1)
    candidates = (
        word
        for word, frequency in frequencies.items()
        if frequency >= _MIN_WORD_FREQUENCY and tokenizer.decode(word).strip().isalpha()
    )
    return sorted(candidates, key=lambda word: (-frequencies[word] * (len(word) - 1), word))[:count]


def add_words(tokenizer: Any, words: list[Word]) -> list[Word]:
    """Make each of `words` one token of `tokenizer`. Return each new token's old subwords, in id order."""
    backend = tokenizer.backend_tokenizer
    state = json.loads(backend.to_str())
    subword_model = state["model"]
    model_type = subword_model["type"]
    if model_type not in ("WordPiece", "BPE", "Unigram") or subword_model.get("end_of_word_suffix"):
        raise UserError(f"The tokenizer of {tokenizer.name_or_path} cannot be extended. Remove new_words.")
    prefix = subword_model.get("continuing_subword_prefix") or ""
    old_vocabulary = tokenizer.get_vocab()
    tokenized_words = [tokenizer.convert_ids_to_tokens(list(word)) for word in words]
    if model_type == "BPE":
        subwords_by_token = _append_merges(subword_model["merges"], tokenized_words, prefix)
    else:
        subwords_by_token = {_join_subwords(subwords, prefix): subwords for subwords in tokenized_words}
    new_tokens = {
        token: subwords for token, subwords in subwords_by_token.items() if token not in old_vocabulary
    }
    # Special tokens may have ids beyond the subword model's vocabulary. Listing them preserves those ids.
    tokens = [*tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))), *new_tokens]
    if model_type == "Unigram":
        scores = dict(subword_model["vocab"])
        # Slightly more probable than the sequence of its subwords, so that segmentation prefers it.
        scores |= {
            token: min(sum(scores[subword] + 0.1 for subword in subwords), 0.0)
            for token, subwords in new_tokens.items()
        }
        subword_model["vocab"] = [[token, scores.get(token, 0.0)] for token in tokens]
    else:
        subword_model["vocab"] = {token: token_id for token_id, token in enumerate(tokens)}
    backend.model = Tokenizer.from_str(json.dumps(state)).model
    return [tuple(old_vocabulary[subword] for subword in subwords) for subwords in new_tokens.values()]


def _join_subwords(subwords: list[str], prefix: str) -> str:
    return subwords[0] + "".join(subword.removeprefix(prefix) for subword in subwords[1:])


def _append_merges(merges: list[list[str]], words: list[list[str]], prefix: str) -> dict[str, list[str]]:
    """Append to BPE's `merges` until each of `words` is one token. Return each merged token's subwords."""
    ranks = {tuple(pair): rank for rank, pair in enumerate(merges)}
    subwords_by_token: dict[str, list[str]] = {}
    for word in words:
        groups = [[subword] for subword in word]
        while len(groups) > 1:
            pairs = list(pairwise(_join_subwords(group, prefix) for group in groups))
            index = int(np.argmin([ranks.get(pair, len(merges)) for pair in pairs]))
            if pairs[index] not in ranks:
                ranks[pairs[index]] = len(merges)
                merges.append(list(pairs[index]))
            groups[index : index + 2] = [groups[index] + groups[index + 1]]
            subwords_by_token.setdefault(_join_subwords(groups[index], prefix), groups[index])
    return subwords_by_token


@torch.no_grad()
def add_embeddings(model: Any, first_id: int, words: list[Word]) -> None:
    """Set the input and output embeddings from `first_id` on to the mean over each of `words`' subwords."""
    vocab_size = first_id + len(words)
    if vocab_size > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    output_layer = model.get_output_embeddings()
    for weight in {model.get_input_embeddings().weight, output_layer.weight, output_layer.bias} - {None}:
        weight[first_id:vocab_size] = torch.stack([weight[list(word)].mean(dim=0) for word in words])
