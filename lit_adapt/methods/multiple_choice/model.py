"""Tokenization of questions and scoring of their options, shared by training and prediction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_adapt.errors import UserError, format_value
from lit_adapt.formats.choices import OPTION_SEPARATOR
from lit_adapt.nn.batch import PackedBatch
from lit_adapt.nn.encoding import EncodedExamples
from lit_adapt.nn.forward import compute_class_logits, select_family, select_kernels
from lit_adapt.nn.pretrained import silence_transformers

ABSENT_OPTION_LOGIT = -1e4
"""Gives a probability of exactly 0. With -inf, a soft label of 0 would make the loss NaN."""
_MAX_CHARACTERS_PER_TOKEN = 200


def encode_questions(
    tokenizer: Any, rows: Sequence[Sequence[str]], max_length: int, position_limit: int
) -> EncodedExamples:
    """Tokenize each option of `rows` as the pair (passage, question + option), of up to `max_length` tokens.

    Only the passage is truncated. If question + option exceeds `max_length`, the passage is omitted and
    the sequence exceeds it too. `num_truncated` counts questions. Raises UserError if a sequence exceeds
    `position_limit`.
    """
    # A tokenizer processes the full text before it truncates.
    passages = [passage[: max_length * _MAX_CHARACTERS_PER_TOKEN] for passage, _, _ in rows]
    row_indices = []
    queries = []
    for row_index, (_, question, options) in enumerate(rows):
        for option in options.split(OPTION_SEPARATOR):
            row_indices.append(row_index)
            queries.append(f"{question} {option}".lstrip())

    def tokenize_texts(*columns: list[str], **options: Any) -> Any:
        with silence_transformers():
            return tokenizer(*columns, return_attention_mask=False, **options)

    def count_tokens(texts: list[str]) -> np.ndarray:
        return np.array(list(map(len, tokenize_texts(texts, add_special_tokens=False)["input_ids"])))

    fixed_lengths = count_tokens(queries) + tokenizer.num_special_tokens_to_add(pair=True)
    if fixed_lengths.max() > position_limit:
        raise UserError(
            f"A question and an option have {fixed_lengths.max()} tokens, and the model takes "
            f"{position_limit}: {format_value(queries[fixed_lengths.argmax()])}. "
            "Shorten them, or use a model with more positions."
        )
    is_truncated = count_tokens(passages)[row_indices] + fixed_lengths > max_length
    has_passage = fixed_lengths < max_length
    first_texts = [
        passages[row_index] if includes_passage else ""
        for row_index, includes_passage in zip(row_indices, has_passage, strict=True)
    ]
    input_ids: list[Any] = [None] * len(queries)
    token_type_ids: list[Any] = [None] * len(queries)
    for mask, length_limit in ((has_passage, max_length), (~has_passage, position_limit)):
        if not len(indices := np.flatnonzero(mask)):
            continue
        pairs = ([texts[index] for index in indices] for texts in (first_texts, queries))
        encoded = tokenize_texts(*pairs, truncation="only_first", max_length=length_limit)
        for name, sequences in (("input_ids", input_ids), ("token_type_ids", token_type_ids)):
            for index, sequence in zip(indices, encoded.get(name, ()), strict=False):
                sequences[index] = sequence
    truncated_count = len(set(np.array(row_indices)[is_truncated].tolist()))
    return EncodedExamples(input_ids, token_type_ids if token_type_ids[0] else None, truncated_count)


def compute_option_scores(model: Any, batch: PackedBatch) -> Tensor:
    """Return the score of each sequence of `batch`, for an `AutoModelForMultipleChoice`: (sequences,)."""
    if select_family(model):
        return compute_class_logits(model, batch)[:, 0]
    inputs = {
        "input_ids": batch.pad(batch.input_ids, model.config.pad_token_id or 0),
        "attention_mask": batch.make_padding_mask().long(),
    }
    if batch.token_type_ids is not None:
        inputs["token_type_ids"] = batch.pad(batch.token_type_ids)
    with select_kernels(model):
        # Each sequence is a question with one option, so that option counts can differ between questions.
        return model(**{name: tensor[:, None] for name, tensor in inputs.items()}).logits[:, 0]


def make_option_indices(option_counts: np.ndarray, width: int) -> Tensor:
    """Return the (questions, width) index of each option's sequence, or -1 beyond its `option_counts`."""
    positions = np.arange(width)
    start_indices = np.cumsum(option_counts) - option_counts
    return torch.from_numpy(
        np.where(positions < option_counts[:, None], start_indices[:, None] + positions, -1)
    )


def group_option_scores(scores: Tensor, option_indices: Tensor) -> Tensor:
    """Return the (questions, options) logits for the sequences' `scores`. See `make_option_indices`."""
    return scores.float()[option_indices].masked_fill(option_indices < 0, ABSENT_OPTION_LOGIT)
