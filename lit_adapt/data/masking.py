"""BERT's masking (Devlin et al. 2019) of tokens, whole words, or spans of words (Joshi et al. 2020).

Unlike in BERT, a random replacement is never a special token.
"""

import unicodedata
from typing import Any

import numpy as np
import torch

from lit_adapt.data.base import BatchDataset, SequenceStore
from lit_adapt.errors import UserError
from lit_adapt.lexical.words import is_unspaced
from lit_adapt.nn.batch import MicroBatch, pack_sequences

_MEAN_SPAN_LENGTH = 3


def make_example_rng(epoch: int, index: int, seed: int, stream: int = 1) -> np.random.Generator:
    """Return the generator for the example at `index`, so that its targets do not depend on its batch."""
    return np.random.default_rng([epoch, index, seed, stream])


def make_non_special_mask(tokenizer: Any) -> np.ndarray:
    """Return a (vocab_size,) mask that is false at the special tokens of `tokenizer`."""
    mask = np.ones(len(tokenizer), dtype=bool)
    mask[tokenizer.all_special_ids] = False
    return mask


def sample_spans(
    length: int, count: int, rng: np.random.Generator, max_spans: int | None = None
) -> np.ndarray:
    """Select `count` of `length` positions, in at most `max_spans` non-adjacent spans of mean length 3.

    Returns each position's span index, or -1 where it is not selected.
    """
    span_ids = np.full(length, -1)
    if not count:
        return span_ids
    span_count = min(max(round(count / _MEAN_SPAN_LENGTH), 1), length - count + 1, max_spans or count)
    boundaries = np.sort(rng.choice(count - 1, span_count - 1, replace=False)) + 1
    selected_span_ids = np.searchsorted(boundaries, np.arange(count), side="right")
    # The number of unselected positions before each span.
    offsets = np.sort(rng.choice(length - count + 1, span_count, replace=False))
    span_ids[np.arange(count) + offsets[selected_span_ids]] = selected_span_ids
    return span_ids


def _is_word_character(character: str) -> bool:
    is_hangul = "\uac00" <= character <= "\ud7af"  # Korean separates words by spaces
    if not character or (is_unspaced(character) and not is_hangul):
        return False
    # A token that holds only some bytes of a character decodes to U+FFFD.
    return character == "\ufffd" or unicodedata.category(character)[0] in "LMN"


class WordBoundaries:
    """Finds the starts of words among token ids, for WordPiece, byte-level BPE and SentencePiece.

    The decoder of `tokenizer` determines which tokens continue a word. A punctuation mark is a word.
    """

    def __init__(self, tokenizer: Any) -> None:
        prefix_ids = tokenizer("a", add_special_tokens=False)["input_ids"]
        *decoded, prefix = tokenizer.backend_tokenizer.decode_batch(
            [[*prefix_ids, token_id] for token_id in range(len(tokenizer))] + [prefix_ids]
        )
        texts = [text[len(prefix) :] for text in decoded]
        self._is_continuation = np.array([_is_word_character(text[:1]) for text in texts])
        # SentencePiece's standalone space token belongs to the following word.
        self._can_be_continued = np.array([text == " " or _is_word_character(text[-1:]) for text in texts])
        self._is_continuation[tokenizer.all_special_ids] = False
        self._can_be_continued[tokenizer.all_special_ids] = False

    def find_word_starts(self, token_ids: np.ndarray) -> np.ndarray:
        """Return a mask of the `token_ids` that start a word."""
        continues_word = self._is_continuation[token_ids[1:]] & self._can_be_continued[token_ids[:-1]]
        return np.r_[True, ~continues_word][: len(token_ids)]


class Masker:
    """Selects the fraction `rate` of units (`token`, `word` or `span`) as targets.

    Of those, 80% become mask tokens, 10% become random tokens, and 10% are unchanged.
    """

    def __init__(self, tokenizer: Any, rate: float = 0.15, unit: str = "token") -> None:
        if tokenizer.mask_token_id is None:
            raise UserError(f"{tokenizer.name_or_path} has no mask token. Use a BERT-style encoder.")
        self.rate = rate
        self.unit = unit
        self.mask_token_id = tokenizer.mask_token_id
        self.is_non_special = make_non_special_mask(tokenizer)
        self.non_special_ids = np.flatnonzero(self.is_non_special)
        self.word_boundaries = None if unit == "token" else WordBoundaries(tokenizer)

    def __call__(self, token_ids: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the corrupted `token_ids`, and a mask of the targets."""
        samples = self._sample_units(token_ids, rng)
        is_target = (samples < 1) & self.is_non_special[token_ids]
        corrupted = np.where(is_target & (samples < 0.8), self.mask_token_id, token_ids.astype(np.int64))
        is_random = is_target & (samples >= 0.9)
        replacement_indices = rng.integers(len(self.non_special_ids), size=is_random.sum())
        corrupted[is_random] = self.non_special_ids[replacement_indices]
        return corrupted, is_target

    def _sample_units(self, token_ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return each token's unit's uniform sample, which selects it if below 1 and sets the action."""
        if self.word_boundaries is None:
            return rng.random(len(token_ids)) / self.rate
        is_non_special = self.is_non_special[token_ids]
        word_ids = np.cumsum(self.word_boundaries.find_word_starts(token_ids)[is_non_special]) - 1
        word_count = word_ids[-1] + 1 if len(word_ids) else 0
        if self.unit == "word":
            word_samples = rng.random(word_count) / self.rate
        else:
            span_ids = sample_spans(word_count, int(self.rate * word_count + rng.random()), rng)
            word_samples = np.r_[rng.random(word_count), 1.0][span_ids]
        samples = np.ones(len(token_ids))
        samples[is_non_special] = word_samples[word_ids]
        return samples


class MaskedLMDataset(BatchDataset):
    """Sequences with masked-LM targets from `masker`, which depend on `seed`, the epoch and the example."""

    def __init__(
        self,
        store: SequenceStore,
        indices: np.ndarray | None,
        micro_batch_tokens: int,
        masker: Masker,
        seed: int,
    ) -> None:
        super().__init__(store, indices, micro_batch_tokens)
        self.masker = masker
        self.seed = seed

    def collate(self, indices: np.ndarray, epoch: int) -> MicroBatch:
        sequences = [self.store[index] for index in indices]
        return self.mask_sequences(sequences, self.store.get_token_types(indices), indices, epoch)

    def mask_sequences(
        self, sequences: list, token_types: list | None, indices: np.ndarray, epoch: int
    ) -> MicroBatch:
        """Return the masked micro-batch of `sequences`, which are the examples at `indices`."""
        rngs = (make_example_rng(epoch, index, self.seed) for index in indices)
        corrupted, target_masks = zip(*map(self.masker, sequences, rngs), strict=True)
        target_indices = np.flatnonzero(np.concatenate(target_masks))
        targets = np.concatenate(sequences, dtype=np.int64)[target_indices]
        tokens = pack_sequences(corrupted, token_types)
        return MicroBatch(tokens, torch.from_numpy(targets), torch.from_numpy(target_indices))
