"""A text as tokens and as words, with each word's offsets in the text as it was given.

A span is a run of words. A word is a segment of the text, as `spans.segmentation` splits it, that has a token
of its own. The text is tokenized whole, so a word after a space keeps its leading-space token.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers.models import WordLevel, WordPiece

from lit_adapt.formats.spans.records import Span
from lit_adapt.lexical.words import find_word_offsets
from lit_adapt.methods.spans.segmentation import (
    SEPARATOR,
    Segmentation,
    get_visible_indices,
    normalize_with_offsets,
)
from lit_adapt.nn.pretrained import silence_transformers


class Passage(NamedTuple):
    """A tokenized text."""

    token_ids: np.ndarray
    token_offsets: np.ndarray
    """(words + 1,): the index of each word's first token, and the number of tokens."""
    starts: np.ndarray
    """(words,) character offsets."""
    ends: np.ndarray

    def find_words(self, span: Span) -> tuple[int, int]:
        """Return the indices of the first and the last word that `span` overlaps."""
        return int(self.ends.searchsorted(span.start, "right")), int(self.starts.searchsorted(span.end)) - 1

    def make_span(self, first_word: int, last_word: int, label: str, confidence: float) -> Span:
        """Return the character span from `first_word` to `last_word`, inclusive."""
        return Span(int(self.starts[first_word]), int(self.ends[last_word]), label, float(confidence))

    def get_token_ids(self, words: range) -> np.ndarray:
        return self.token_ids[self.token_offsets[words.start] : self.token_offsets[words.stop]]


def tokenize_passages(
    tokenizer: Any, texts: Sequence[str], max_word_tokens: int, segmentation: Segmentation | None
) -> list[Passage]:
    """Tokenize `texts` in NFC, split by `segmentation` if there is one.

    A word keeps up to `max_word_tokens` tokens. One that the tokenizer drops becomes the unknown token.
    """
    normalized = [normalize_with_offsets(text) for text in texts]
    # Line breaks and runs of spaces would be tokens that do not occur in the training sentences.
    inputs = [
        segmentation.split_text(text) if segmentation else " ".join(text.split()) for text, *_ in normalized
    ]
    if segmentation and isinstance(tokenizer.backend_tokenizer.model, WordPiece | WordLevel):
        # These drop the separator, or make the whole word unknown. They have no token for a space.
        inputs = [text.replace(SEPARATOR, " ") for text in inputs]
    with silence_transformers():
        encoded = tokenizer(
            inputs, add_special_tokens=False, return_offsets_mapping=True, split_special_tokens=True
        )
    unknown_id = tokenizer.pad_token_id if tokenizer.unk_token_id is None else tokenizer.unk_token_id
    passages = []
    for (text, starts, ends), model_text, input_ids, offsets in zip(
        normalized, inputs, encoded["input_ids"], encoded["offset_mapping"], strict=True
    ):
        word_starts, token_ids, ranges = _index_visible_characters(
            model_text, input_ids, offsets, segmentation
        )
        token_ids, token_offsets, word_starts = _assign_tokens(
            word_starts, token_ids, ranges, unknown_id, max_word_tokens
        )
        visible_indices = get_visible_indices(text)
        # In separate statements, as mypy's time is exponential in the depth of NumPy indexing.
        first_characters = visible_indices.take(word_starts[:-1])
        last_characters = visible_indices.take(word_starts[1:] - 1)
        passages.append(Passage(token_ids, token_offsets, starts[first_characters], ends[last_characters]))
    return passages


def _index_visible_characters(
    text: str, input_ids: list[int], offsets: list[tuple[int, int]], segmentation: Segmentation | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (words + 1,) word starts, the token ids and their (tokens, 2) ranges, without separators.

    Positions count only visible characters, which `text` has in common with the text that it was made from.
    """
    token_ids = np.array(input_ids, np.int32)
    character_ranges = np.array(offsets, int).reshape(-1, 2)
    spaced_text = text.replace(SEPARATOR, " ") if segmentation else text
    visible_indices = get_visible_indices(spaced_text)
    ranges = visible_indices.searchsorted(character_ranges)
    word_starts = np.r_[visible_indices.searchsorted(find_word_offsets(spaced_text)[0]), len(visible_indices)]
    if segmentation and SEPARATOR in text:
        is_retained = ranges[:, 0] < ranges[:, 1]
        is_retained[~is_retained] = [
            not text.startswith(SEPARATOR, start) for start in character_ranges[~is_retained, 0]
        ]
        # One unknown token may stand for several words. Each after the first then gets its own.
        is_fused = is_retained & (np.diff(character_ranges)[:, 0] > np.diff(ranges)[:, 0])
        is_fused[is_fused] = [SEPARATOR in text[start:end] for start, end in character_ranges[is_fused]]
        ranges[is_fused, 1] = ranges[is_fused, 0] + 1
        token_ids = token_ids[is_retained]
        ranges = ranges[is_retained]
    if segmentation and segmentation.uses_subwords:
        word_starts = np.union1d(word_starts, ranges[:, 0])
    return word_starts, token_ids, ranges


def _assign_tokens(
    word_starts: np.ndarray, token_ids: np.ndarray, ranges: np.ndarray, unknown_id: int, max_word_tokens: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the token ids, each word's first index in them, and the starts of the words that have a token.

    A word that lies within the previous word's last token is merged into that word.
    """
    starts = word_starts[:-1]
    ends = word_starts[1:]
    word_indices = ends.searchsorted(ranges[:, 0], "right").clip(max=len(ends) - 1)
    covered_ends = np.r_[0, np.maximum.accumulate(ranges[:, 1])]  # the maximum end of the preceding tokens
    tokenless_words = np.setdiff1d(np.arange(len(starts)), word_indices)
    tokenless_words = tokenless_words[
        covered_ends[word_indices.searchsorted(tokenless_words)] <= starts[tokenless_words]
    ]
    insertions = word_indices.searchsorted(tokenless_words)
    token_ids = np.insert(token_ids, insertions, unknown_id)
    word_indices = np.insert(word_indices, insertions, tokenless_words)
    ranks = np.arange(len(token_ids)) - word_indices.searchsorted(word_indices)
    is_retained = (ranks < max_word_tokens) & (word_indices >= 0)
    words, first_indices = np.unique(word_indices[is_retained], return_index=True)
    return (
        token_ids[is_retained],
        np.r_[first_indices, is_retained.sum()],
        np.r_[starts[words], word_starts[-1]],
    )
