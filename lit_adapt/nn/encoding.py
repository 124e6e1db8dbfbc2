"""Tokenization of task examples, shared by training and prediction.

An example that is split into windows is stored as one sequence: the concatenation of its windows, which have
equal lengths and their own special tokens. `PackedBatch.average_over_windows` derives the number of windows
from the length of that sequence.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lit_adapt.nn.pretrained import silence_transformers

_HEAD_FRACTION = 0.25  # Sun et al. (2019) use the first 128 and the last 382 tokens
_MAX_CHARACTERS_PER_TOKEN = 200


class EncodedExamples(NamedTuple):
    input_ids: list[list[int]]
    token_type_ids: list[list[int]] | None
    num_truncated: int


def encode_examples(
    tokenizer: Any,
    examples: Sequence[Sequence[str]],
    max_length: int,
    long_texts: str = "truncate",
    max_windows: int = 8,
) -> EncodedExamples:
    """Tokenize `examples`, each of one or two texts, into sequences or windows of up to `max_length` tokens.

    `long_texts` and `max_windows` are the settings of those names in `LongTextSettings`.
    """

    def tokenize_rows(rows: Sequence[Sequence[str]], **options: Any) -> Any:
        columns = [list(column) for column in zip(*rows, strict=True)]
        with silence_transformers():
            return tokenizer(*columns, return_attention_mask=False, **options)

    if long_texts == "truncate" and tokenizer.truncation_side == "right":
        # A tokenizer processes the full text before it truncates.
        max_characters = max_length * _MAX_CHARACTERS_PER_TOKEN
        examples = [[text[:max_characters] for text in example] for example in examples]
    encoded = tokenize_rows(examples, truncation=True, max_length=max_length)
    # GPT-2 adds no special token, and a sequence must not be empty.
    input_ids = [token_ids or [tokenizer.pad_token_id] for token_ids in encoded["input_ids"]]
    token_type_ids = encoded.get("token_type_ids")
    # An example of `max_length` tokens either was truncated or fits exactly.
    long_indices = [index for index, token_ids in enumerate(input_ids) if len(token_ids) == max_length]
    if not long_indices:
        return EncodedExamples(input_ids, token_type_ids, 0)
    long_examples = [examples[index] for index in long_indices]
    if long_texts == "truncate":
        overlength_encoding = tokenize_rows(long_examples, truncation=True, max_length=max_length + 1)
        num_truncated = sum(len(token_ids) > max_length for token_ids in overlength_encoding["input_ids"])
        return EncodedExamples(input_ids, token_type_ids, num_truncated)
    untruncated_encoding = tokenize_rows(long_examples)
    num_truncated = 0
    for row_index, index in enumerate(long_indices):
        token_indices = _select_tokens(
            untruncated_encoding.sequence_ids(row_index), max_length, long_texts, max_windows
        )
        num_truncated += len(np.unique(token_indices)) < len(untruncated_encoding["input_ids"][row_index])
        input_ids[index] = np.take(untruncated_encoding["input_ids"][row_index], token_indices).tolist()
        if token_type_ids:
            token_type_ids[index] = np.take(
                untruncated_encoding["token_type_ids"][row_index], token_indices
            ).tolist()
    return EncodedExamples(input_ids, token_type_ids, num_truncated)


def _select_tokens(
    sequence_ids: list[int | None], max_length: int, long_texts: str, max_windows: int
) -> np.ndarray:
    """Return the indices of the tokens to retain from an untruncated example.

    `sequence_ids` has the index of each token's text, or None for a special token. The shorter text of a
    pair is repeated in every window, and takes up to half of `max_length`.
    """
    if len(sequence_ids) <= max_length:
        return np.arange(len(sequence_ids))
    text_indices = np.array([-1 if index is None else index for index in sequence_ids])
    special_indices = np.flatnonzero(text_indices < 0)
    shorter_text_indices, longer_text_indices = sorted(
        (np.flatnonzero(text_indices == index) for index in (0, 1)), key=len
    )
    repeated_indices = np.r_[
        special_indices, shorter_text_indices[: (max_length - len(special_indices)) // 2]
    ]
    token_budget = min(max_length - len(repeated_indices), len(longer_text_indices))
    if long_texts == "head_tail":
        head_length = int(token_budget * _HEAD_FRACTION)
        windows = [
            np.r_[
                longer_text_indices[:head_length],
                longer_text_indices[len(longer_text_indices) - (token_budget - head_length) :],
            ]
        ]
    else:
        window_count = min(math.ceil(len(longer_text_indices) / token_budget), max_windows)
        window_size = min(math.ceil(len(longer_text_indices) / window_count), token_budget)
        offsets = np.linspace(0, len(longer_text_indices) - window_size, window_count, dtype=int)
        windows = [longer_text_indices[offset : offset + window_size] for offset in offsets]
    return np.concatenate([np.sort(np.r_[repeated_indices, window]) for window in windows])
