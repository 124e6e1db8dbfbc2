"""Vectorized word tokenization: the words of a batch of texts, as 64-bit hashes.

A word is a run of letters and digits, after case folding and NFKC normalization. Punctuation and HTML markup
are dropped. In scripts that do not delimit words with spaces (Chinese, Japanese, Thai) or that attach
suffixes to them (Korean), each character unigram and bigram is a word. Everything is array arithmetic,
because one Python object per word would dominate the cost of searching a pool.
"""

import sys
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lit_adapt.formats.characters import MARKUP_PATTERN

CHARACTER_CHUNK_SIZE = 2**17
"""A batch of texts with this many characters fits in the CPU cache."""

_OTHER, _LETTER, _UNSPACED = range(3)
_UNSPACED_RANGES = (
    (0x0E00, 0x0EFF),  # Thai, Lao
    (0x1000, 0x109F),  # Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x3005, 0x9FFF),  # kana, Han
    (0xAC00, 0xD7AF),  # Hangul
    (0x20000, 0x3FFFF),  # rare Han
)
_WHITESPACE_CODE_POINTS = [code_point for code_point in range(0x3001) if chr(code_point).isspace()]
_HASH_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2^64


class WordBatch(NamedTuple):
    """The words of a batch of texts, concatenated in order."""

    hashes: np.ndarray
    """(words,), the hash of each word."""
    text_offsets: np.ndarray
    """(texts + 1,), the index of each text's first word."""
    normalized_text: str
    """The normalized texts, joined by spaces."""
    start_offsets: np.ndarray
    """(words,), character offsets into `normalized_text`."""
    end_offsets: np.ndarray

    @property
    def text_indices(self) -> np.ndarray:
        """(words,), the index of the text that contains each word."""
        return np.repeat(np.arange(len(self.text_offsets) - 1), np.diff(self.text_offsets))

    def iterate_strings(self, word_indices: np.ndarray) -> Iterator[str]:
        """Yield the string of each word in `word_indices`."""
        starts = self.start_offsets[word_indices].tolist()
        ends = self.end_offsets[word_indices].tolist()
        return (self.normalized_text[start:end] for start, end in zip(starts, ends, strict=True))


def find_words(texts: Sequence[str]) -> WordBatch:
    """Normalize `texts`, and return the hash and offsets of each of their words."""
    normalized_texts = [_normalize_text(text) for text in texts]
    joined_text = " ".join(["", *normalized_texts, ""])
    code_points = _to_code_points(joined_text)
    character_classes = _get_character_classes().take(code_points)
    is_letter = character_classes == _LETTER
    boundaries = np.flatnonzero(is_letter[1:] != is_letter[:-1]) + 1
    starts = boundaries[::2]
    ends = boundaries[1::2]
    if len(unigram_starts := np.flatnonzero(character_classes == _UNSPACED)):
        bigram_starts = unigram_starts[character_classes[unigram_starts + 1] == _UNSPACED]
        starts = np.r_[starts, unigram_starts, bigram_starts]
        ends = np.r_[ends, unigram_starts + 1, bigram_starts + 2]
        order = np.argsort(starts, kind="stable")
        starts, ends = starts[order], ends[order]
    text_offsets = np.searchsorted(starts, np.cumsum([0, *(len(text) + 1 for text in normalized_texts)]))
    return WordBatch(_hash_spans(code_points, starts, ends), text_offsets, joined_text, starts, ends)


def tokenize_words(texts: Sequence[str]) -> list[list[str]]:
    """Return the normalized words of each of `texts`, as strings."""
    words = find_words(texts)
    strings = list(words.iterate_strings(np.arange(len(words.hashes))))
    return [strings[start:end] for start, end in pairwise(words.text_offsets.tolist())]


def find_word_offsets(text: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and end offsets of the words of `text`, which is not normalized.

    Every character that is neither a letter nor whitespace is also a word.
    """
    code_points = _to_code_points(text)
    is_letter = _get_character_classes().take(code_points) == _LETTER
    is_visible = ~np.isin(code_points, _WHITESPACE_CODE_POINTS)
    continues_word = is_letter[1:] & is_letter[:-1]
    is_start = is_visible & ~np.r_[False, continues_word][: len(code_points)]
    is_end = is_visible & ~np.r_[continues_word, False][: len(code_points)]
    return np.flatnonzero(is_start), np.flatnonzero(is_end) + 1


def hash_words(words: Sequence[str]) -> np.ndarray:
    """Return the hashes that `find_words` computes for the normalized strings `words`."""
    offsets = np.cumsum([0, *map(len, words)])
    return _hash_spans(_to_code_points("".join(words)), offsets[:-1], offsets[1:])


def hash_bigrams(hashes: np.ndarray) -> np.ndarray:
    """Return a hash of each pair of consecutive word `hashes`."""
    return ((hashes[:-1] >> np.uint64(7)) ^ hashes[1:]) * np.uint64(_HASH_BASE)


def is_unspaced(word: str) -> bool:
    """Return whether `word` starts in a script that is tokenized into character unigrams and bigrams."""
    return bool(_get_character_classes()[ord(word[0])] == _UNSPACED)


def _normalize_text(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold()
    return MARKUP_PATTERN.sub(" ", text) if "<" in text or ";" in text else text


def _to_code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _hash_spans(code_points: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the polynomial hash modulo 2^64 of each span of `code_points`, from one prefix sum.

    The high bits of a hash are better mixed than the low bits.
    """
    powers, inverse_powers = _get_hash_powers(len(code_points).bit_length())
    prefix_sums = np.zeros(len(code_points) + 1, np.uint64)
    np.cumsum(code_points * powers[: len(code_points)], out=prefix_sums[1:])
    return (prefix_sums[ends] - prefix_sums[starts]) * inverse_powers[starts] * np.uint64(_HASH_BASE)


@cache
def _get_hash_powers(bit_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first 2^`bit_length` powers of `_HASH_BASE` and of its inverse, modulo 2^64."""
    powers = np.full(2**bit_length, _HASH_BASE, np.uint64).cumprod()
    inverse_powers = np.full(2**bit_length, pow(_HASH_BASE, -1, 2**64), np.uint64).cumprod()
    return powers, inverse_powers


@cache
def _get_character_classes() -> np.ndarray:
    """Return a lookup table from each code point to `_OTHER`, `_LETTER` or `_UNSPACED`."""
    classes = np.zeros(sys.maxunicode + 1, np.uint8)
    classes[0x20000:0x40000] = _LETTER
    # Combining marks are letters, because Indic scripts write vowels with them.
    classes[:0x20000] = [unicodedata.category(chr(code_point))[0] in "LMN" for code_point in range(0x20000)]
    # Variation selectors are marks too, but U+FE0F only styles an emoji.
    classes[0xFE00:0xFE10] = _OTHER
    for first_code_point, last_code_point in _UNSPACED_RANGES:
        classes[first_code_point : last_code_point + 1] *= _UNSPACED
    return classes
