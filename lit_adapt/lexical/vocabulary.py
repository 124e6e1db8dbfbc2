"""Word counts, vocabularies, and the encoding of texts as word ids."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Self

import numpy as np

from lit_adapt.datasets.corpus import batch_by_characters
from lit_adapt.lexical.words import CHARACTER_CHUNK_SIZE, find_words, hash_words, is_unspaced


def count_words(texts: Iterable[str], *, once_per_text: bool = False) -> Counter[str]:
    """Return each word's frequency in `texts`, or with `once_per_text` its document frequency."""
    counts = Counter[str]()
    for chunk in batch_by_characters(texts, CHARACTER_CHUNK_SIZE):
        words = find_words(chunk)
        _, first_indices, word_ids = np.unique(words.hashes, return_index=True, return_inverse=True)
        if once_per_text:
            word_ids = np.unique(word_ids * len(chunk) + words.text_indices) // len(chunk)
        strings = words.iterate_strings(first_indices)
        counts.update(dict(zip(strings, np.bincount(word_ids).tolist(), strict=True)))
    return counts


def rank_content_words(counts: Counter[str]) -> list[str]:
    """Return the content words of `counts`, most frequent first.

    English stop words, words with digits, and words of under 3 or over 30 letters are excluded.
    """
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    content_words = (
        word
        for word in counts.keys() - ENGLISH_STOP_WORDS
        if (3 <= len(word) <= 30 and not any(map(str.isdigit, word))) or is_unspaced(word)
    )
    return sorted(content_words, key=lambda word: (-counts[word], word))


class Vocabulary:
    """A list of normalized `words`. A word's id is its index in the list."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        # The sentinel keeps every result of `searchsorted` in range.
        hashes = np.r_[hash_words(self.words), np.uint64(2**64 - 1)]
        self._sorted_ids = np.argsort(hashes)
        self._sorted_hashes = hashes[self._sorted_ids]

    @classmethod
    def of(cls, texts: Iterable[str], size: int = 30_000) -> Self:
        """Return the vocabulary of the `size` most frequent content words of `texts`."""
        return cls(rank_content_words(count_words(texts))[:size])

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, texts: Iterable[str], *, keep_unknown: bool = False) -> Iterator[np.ndarray]:
        """Yield the word ids of each of `texts`, in order.

        An out-of-vocabulary word is dropped, or with `keep_unknown` gets the id `len(self)`.
        """
        for chunk in batch_by_characters(texts, CHARACTER_CHUNK_SIZE):
            words = find_words(chunk)
            positions = np.searchsorted(self._sorted_hashes, words.hashes)
            is_known = self._sorted_hashes[positions] == words.hashes
            word_ids = np.where(is_known, self._sorted_ids[positions], len(self))
            retained_indices = np.flatnonzero((word_ids < len(self)) | keep_unknown)
            word_ids = word_ids[retained_indices]
            offsets = np.searchsorted(retained_indices, words.text_offsets).tolist()
            yield from (word_ids[start:end] for start, end in pairwise(offsets))
