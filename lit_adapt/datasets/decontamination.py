"""Finds evaluation text in other text by n-gram overlap, as pretraining corpora are cleaned.

The method follows Brown et al. (2020, appendix C), with two changes. An n-gram is the shortest run of
tokens with at least `NGRAM_LETTERS` letters, about ten English words, so that it is equally distinctive in
every script. It is matched against a corpus's letters alone (see `datasets.letters`), so line breaks,
sentence boundaries and tokenization have no effect. A text too short for an n-gram is matched as a whole.

Unrelated texts share common phrases of that length too. So an overlap counts as a copy only if it has
`_MAX_COMMON_PHRASE_LETTERS`, or covers most of an evaluation sentence (compare PaLM, Chowdhery et al. 2022),
or ends an evaluation sentence and is not embedded in a longer sentence of the corpus.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import chain

import numpy as np

from lit_adapt.datasets.corpus import Match, Span, batch_by_characters
from lit_adapt.datasets.letters import extract_letters, to_character_spans, tokenize_sentences

VERSION = 4
"""Increment whenever the matches for some input change, because matches are cached on disk."""

NGRAM_LETTERS = 50
_MIN_PHRASE_LETTERS = 30
"""A shorter text recurs by chance, so it matches only complete texts, unless it has `_MIN_PHRASE_TOKENS`."""
_MIN_PHRASE_TOKENS = 4
_PREFIX_LETTERS = 20
"""The minimum length of any pattern. Patterns are looked up by a prefix of this length."""
_MAX_TOKEN_LETTERS = 20
"""In a longer token every letter is a token, which covers Thai and other scripts without spaces."""
_MAX_PATTERN_LETTERS = NGRAM_LETTERS + _MAX_TOKEN_LETTERS
_MIN_OVERLAP_FRACTION = 0.7
_MIN_SENTENCE_FRACTION = 0.9
_MAX_COMMON_PHRASE_LETTERS = 100
_MAX_EDIT_LETTERS = 30
"""Overlaps this close together are parts of one edited copy, so their lengths are added."""
_CONTEXT_LETTERS = 2 * _MAX_COMMON_PHRASE_LETTERS + _MAX_EDIT_LETTERS
_WORD_START = re.compile(r"\b[^\Wa-z]")
_WORD_BEFORE = re.compile(r"[^\W\d][\d ,;()\[\]-]{0,10}[ -]$")
_WORD_AFTER = re.compile(r"(?: \[\d+\])?(?:[,;]|[ -]?(?!https?:|www\.)(\w))")
_NUMBERED_LINE = re.compile(
    r"(?P<number>\W{0,3}\d+\W+)?(?P<body>.{1,100}?)(?:\W+(?:https?://|www\.)\S+)?", re.DOTALL
)

_CHUNK_SIZE = 2**16
_HASH_BASE = 0x9E3779B97F4A7C15
_LENGTH_MASK = np.uint64(0xFF)
_ENDS_SENTENCE = 0x80
"""A flag in the byte that holds a pattern's minimum overlap."""


@cache
def _compute_powers(power_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `power_count` powers of the hash base and of its inverse, modulo 2**64."""
    powers = np.full(power_count, _HASH_BASE, np.uint64).cumprod()
    inverses = np.full(power_count, pow(_HASH_BASE, -1, 2**64), np.uint64).cumprod()
    # One more factor, or a span's first letter would affect only the lowest bits of its hash.
    return powers * np.uint64(_HASH_BASE), inverses


class _RollingHash:
    """Polynomial hashes of any substrings of `letters`, in constant time each."""

    def __init__(self, letters: str) -> None:
        codes = np.frombuffer(letters.encode("utf-32-le"), np.uint32)
        powers, self._inverses = _compute_powers(1 << len(codes).bit_length())
        self._sums = np.zeros(len(codes) + 1, np.uint64)
        np.cumsum(codes * powers[: len(codes)], out=self._sums[1:])

    def hash_spans(self, starts: np.ndarray | slice, ends: np.ndarray | slice) -> np.ndarray:
        """Return the hash of the letters from each of `starts` to the corresponding one of `ends`."""
        return (self._sums[ends] - self._sums[starts]) * self._inverses[starts]

    def hash_windows(self, size: int) -> np.ndarray:
        """Return the hash of the `size` letters at each offset."""
        return self.hash_spans(slice(max(0, len(self._sums) - size)), slice(size, None))


def _sort_unique(arrays: list[np.ndarray]) -> np.ndarray:
    """Return the distinct values of `arrays`, sorted. The list is emptied, to release its memory."""
    values = np.concatenate([np.empty(0, np.uint64), *arrays])
    arrays.clear()
    values.sort()
    return values[np.r_[True, values[1:] != values[:-1]]] if len(values) else values


def _compute_offsets(sequences: Sequence[Sequence]) -> np.ndarray:
    """Return the offset of each of `sequences` in their concatenation, followed by its length."""
    return np.r_[0, np.fromiter(map(len, sequences), np.int64, len(sequences)).cumsum()]


def _expand_ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the range and the value, for every integer in each of the ranges."""
    range_lengths = ends - starts
    indices = np.repeat(np.arange(len(range_lengths)), range_lengths)
    return indices, np.arange(len(indices)) + (ends - range_lengths.cumsum())[indices]


def _find_token_boundaries(tokens: list[list[str]]) -> np.ndarray:
    """Return the letter offsets at which the texts' `tokens` start or end."""
    boundaries = _compute_offsets(list(chain.from_iterable(tokens)))
    long_tokens = np.flatnonzero(np.diff(boundaries) > _MAX_TOKEN_LETTERS)
    _, inner_boundaries = _expand_ranges(boundaries[long_tokens] + 1, boundaries[long_tokens + 1])
    return np.sort(np.r_[boundaries, inner_boundaries], kind="stable")


def _find_ngrams(boundaries: np.ndarray, text_offsets: np.ndarray) -> np.ndarray:
    """Return (starts, ends) of the n-grams that start or end at each token boundary.

    Both directions are needed for a match to cover the first and the last token of a passage.
    """
    starts = boundaries[boundaries + NGRAM_LETTERS <= boundaries[-1]]
    ends = boundaries[boundaries >= NGRAM_LETTERS]
    forward = starts, boundaries[boundaries.searchsorted(starts + NGRAM_LETTERS)]
    backward = boundaries[boundaries.searchsorted(ends - NGRAM_LETTERS, "right") - 1], ends
    spans = np.concatenate([forward, backward], axis=1)
    return spans[:, spans[1] <= text_offsets[text_offsets.searchsorted(spans[0], "right")]]


def _find_phrases(boundaries: np.ndarray, offsets: np.ndarray, min_letters: int) -> np.ndarray:
    """Return (starts, ends) of the texts at `offsets` that are distinctive, but have no n-gram."""
    letter_counts = np.diff(offsets)
    token_counts = np.diff(boundaries.searchsorted(offsets))
    min_letter_counts = np.where(token_counts >= _MIN_PHRASE_TOKENS, min_letters, _MIN_PHRASE_LETTERS)
    indices = np.flatnonzero((min_letter_counts <= letter_counts) & (letter_counts < NGRAM_LETTERS))
    return offsets[np.stack([indices, indices + 1])]


def _find_bodies(text: str) -> Iterator[str]:
    """Yield the letters of each suffix of `text` that may be a body after a title, and has no n-gram."""
    for word in _WORD_START.finditer(text, max(0, len(text) - 2 * NGRAM_LETTERS)):
        if word[0].isupper():
            letters = extract_letters(text[word.start() :])
            if _MIN_PHRASE_LETTERS <= len(letters) < NGRAM_LETTERS:
                yield letters


def _find_patterns(texts: list[list[tuple[list[str], bool]]]) -> np.ndarray:
    """Return (starts, ends, minimum overlaps) of the patterns in `texts`, from `tokenize_sentences`.

    An overlap of the minimum length that contains the pattern is a copy in any context.
    """
    tokens = [tokens for sentences in texts for tokens, _ in sentences]
    is_delimited = np.array([flag for sentences in texts for _, flag in sentences], bool)
    boundaries = _find_token_boundaries(tokens)
    offsets = _compute_offsets(list(map("".join, tokens)))
    text_offsets = offsets[_compute_offsets(texts)]
    ngrams = _find_ngrams(boundaries, text_offsets)
    sentence_lengths = np.diff(offsets)[offsets.searchsorted(ngrams[0], "right") - 1]
    min_overlaps = np.minimum(_MIN_SENTENCE_FRACTION * sentence_lengths, _MAX_COMMON_PHRASE_LETTERS).astype(
        int
    )
    short_sentences = _find_phrases(boundaries, offsets, _MIN_PHRASE_LETTERS)
    short_texts = _find_phrases(boundaries, text_offsets, _PREFIX_LETTERS)
    patterns = np.c_[
        np.vstack([ngrams, min_overlaps]),
        np.vstack([short_sentences, np.full(short_sentences.shape[1], NGRAM_LETTERS)]),
        # Without a capital and a terminator, even an exact copy can look embedded.
        np.vstack([short_texts, NGRAM_LETTERS * is_delimited[offsets.searchsorted(short_texts[0])]]),
    ]
    patterns[2, np.isin(patterns[1], offsets)] |= _ENDS_SENTENCE
    return patterns


def _pack_lengths(hashes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the distinct `hashes`, sorted, with `lengths` in their lowest byte."""
    return _sort_unique([hashes & ~_LENGTH_MASK | lengths.astype(np.uint64)])


def _lookup_lengths(hashes: np.ndarray, packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an index into `hashes` and a length, for each entry of `packed` that has one of `hashes`."""
    starts = packed.searchsorted(hashes & ~_LENGTH_MASK)
    ends = packed.searchsorted(hashes | _LENGTH_MASK)
    indices, entries = _expand_ranges(starts, ends)
    return indices, (packed[entries] & _LENGTH_MASK).astype(np.int64)


class _Patterns:
    """The hashed n-grams and short texts of `texts`."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.complete_texts: set[str] = set()
        """The letters of each text, sentence and short body. A corpus text that equals one is a copy."""
        hashes: list[np.ndarray] = []
        prefixes: list[np.ndarray] = []
        for batch in batch_by_characters(dict.fromkeys(texts), _CHUNK_SIZE):
            tokenized = list(map(tokenize_sentences, batch))
            sentences = [["".join(tokens) for tokens, _ in text] for text in tokenized]
            letters = list(map("".join, sentences))
            self.complete_texts.update(map(_get_text_key, batch, letters))
            self.complete_texts.update(
                sentence for sentence in chain(*sentences) if len(sentence) >= _MIN_PHRASE_LETTERS
            )
            self.complete_texts.update(chain.from_iterable(map(_find_bodies, batch)))
            hasher = _RollingHash("".join(letters))
            starts, ends, min_overlaps = _find_patterns(tokenized)
            hashes.append(_pack_lengths(hasher.hash_spans(starts, ends), min_overlaps))
            prefixes.append(_pack_lengths(hasher.hash_spans(starts, starts + _PREFIX_LETTERS), ends - starts))
        self._hashes = _sort_unique(hashes)
        """Each pattern's hash, with its minimum overlap in the lowest byte."""
        self._prefixes = _sort_unique(prefixes)
        """Each pattern's prefix hash, with its length in the lowest byte."""
        # A one-hash Bloom filter, which avoids a binary search for most corpus offsets.
        filter_bits = min(27, len(self._prefixes).bit_length() + 5)
        self._filter = np.zeros(2**filter_bits, bool)
        self._filter_shift = np.uint64(64 - filter_bits)
        self._filter[self._prefixes >> self._filter_shift] = True

    def find_hits(self, letters: str) -> np.ndarray:
        """Return (starts, ends, minimum overlaps) of the patterns in `letters`, sorted by start."""
        chunks = [np.empty((3, 0), np.int64)]
        for offset in range(0, len(letters), 2 * _CHUNK_SIZE):
            chunks.append(
                self._search_chunk(letters[offset : offset + 2 * _CHUNK_SIZE + _MAX_PATTERN_LETTERS])
            )
            chunks[-1][:2] += offset
        hits = np.concatenate(chunks, axis=1)
        return hits[:, hits[0].argsort()]

    def _search_chunk(self, letters: str) -> np.ndarray:
        hasher = _RollingHash(letters)
        hashes = hasher.hash_windows(_PREFIX_LETTERS)
        starts = np.flatnonzero(self._filter[(hashes >> self._filter_shift).view(np.int64)])
        starts = starts[hashes[starts].argsort()]  # sorted keys search faster
        indices, lengths = _lookup_lengths(hashes[starts], self._prefixes)
        spans = np.stack([starts[indices], starts[indices] + lengths])
        spans = spans[:, spans[1] <= len(letters)]
        indices, min_overlaps = _lookup_lengths(hasher.hash_spans(*spans), self._hashes)
        return np.vstack([spans[:, indices], min_overlaps])


def _merge_hits(hits: np.ndarray) -> Iterator[tuple[int, int, bool, bool]]:
    """Return (start, end, has its minimum length, ends a sentence) for each overlap that `hits` form."""
    starts, ends = _merge_spans(hits[0], hits[1])
    first_hits = hits[0].searchsorted(starts)
    copy_ids = np.r_[0, (starts[1:] - ends[:-1] > _MAX_EDIT_LETTERS).cumsum()]
    lengths = np.bincount(copy_ids, ends - starts)[copy_ids]
    is_long = lengths >= np.minimum.reduceat(hits[2] & ~_ENDS_SENTENCE, first_hits)
    ends_sentence = np.maximum.reduceat(hits[2], first_hits) >= _ENDS_SENTENCE
    return zip(starts.tolist(), ends.tolist(), is_long.tolist(), ends_sentence.tolist(), strict=True)


def _is_embedded(text: str, letter_span: Span, letter_count: int) -> bool:
    """Return whether a sentence of `text` continues across either end of `letter_span`.

    A lower-case letter or a comma shows that. So does any preceding word, if the `letter_count` of the whole
    overlap is under `_MIN_PHRASE_LETTERS`.
    """
    [(start, end)] = to_character_spans(text, [letter_span])
    is_short = letter_count < _MIN_PHRASE_LETTERS
    if (is_short or text[start].islower()) and _WORD_BEFORE.search(text, max(0, start - 12), start):
        return True
    next_word = _WORD_AFTER.match(text, end)
    return bool(next_word and (next_word[1] or "a").islower() and text[end - 1] not in ".!?")


def _get_text_key(text: str, letters: str) -> str:
    """Return the key for whole-text matching. A text without letters, such as an emoji, is its own key."""
    return letters or text.strip()


class NgramIndex:
    """The texts to search for. `load_texts` is called only when a search needs them."""

    def __init__(self, load_texts: Callable[[], Iterable[str]], identity: str = "") -> None:
        self._load_texts = load_texts
        self.identity = identity
        """A digest of the texts, under which matches can be cached."""

    @cached_property
    def _patterns(self) -> _Patterns:
        return _Patterns(text for text in self._load_texts() if text.strip())

    def find_matches(self, texts: Iterable[str]) -> list[Match]:
        """Return a match for each of `texts` that overlaps the index. A match may span several texts."""
        if not self._patterns.complete_texts:
            return []
        matches: list[Match] = []
        window: list[str] = []
        letters: list[str] = []
        first_index = 0
        letter_spans: dict[int, list[Span]] = defaultdict(list)
        for batch in chain(batch_by_characters(texts, _CHUNK_SIZE), [[]]):
            window += batch
            letters += map(extract_letters, batch)
            offsets = _compute_offsets(letters)
            for index, span in self._find_letter_spans(window, letters, offsets):
                letter_spans[first_index + index].append(span)
            # A match that ends in the next batch can begin in the last texts, so they stay in the window.
            finished_count = len(window)
            if batch:
                finished_count = int(offsets[1:].searchsorted(offsets[-1] - _CONTEXT_LETTERS, "right"))
                finished_count = max(finished_count, len(window) - _CHUNK_SIZE)
            for text_index in sorted(index for index in letter_spans if index < first_index + finished_count):
                index = text_index - first_index
                matches.append(
                    self._make_match(text_index, window[index], letters[index], letter_spans.pop(text_index))
                )
            del window[:finished_count], letters[:finished_count]
            first_index += finished_count
        return matches

    def _find_letter_spans(
        self, texts: Sequence[str], letters: Sequence[str], offsets: np.ndarray
    ) -> Iterator[tuple[int, Span]]:
        """Yield a text's index and a span of its `letters` for each match. `offsets` delimit the texts."""
        yield from self._find_short_texts(texts, letters, offsets)
        if not (hits := self._patterns.find_hits("".join(letters))).size:
            return
        for start, end, is_long, ends_sentence in _merge_hits(hits):
            indices = range(offsets.searchsorted(start, "right") - 1, offsets.searchsorted(end))
            spans = [
                (index, (max(start, text_start) - text_start, min(end, text_end) - text_start))
                for index in indices
                if (text_start := int(offsets[index])) < (text_end := int(offsets[index + 1]))
            ]
            embedded_flags = (_is_embedded(texts[index], span, end - start) for index, span in spans)
            if is_long or (ends_sentence and not any(embedded_flags)):
                yield from spans

    def _find_short_texts(
        self, texts: Sequence[str], letters: Sequence[str], offsets: np.ndarray
    ) -> Iterator[tuple[int, Span]]:
        """Yield (text index, letter span) for indexed texts that are too short to match as substrings."""
        complete_texts = self._patterns.complete_texts
        # A line number before a text, or a URL after it, does not count as other text.
        for index, text in enumerate(texts):
            has_affix = letters[index][:1].isdigit() or "://" in text or "www." in text
            if has_affix and (match := _NUMBERED_LINE.fullmatch(text)):
                start = len(extract_letters(match["number"] or ""))
                body = extract_letters(match["body"])
                if body in complete_texts and letters[index].startswith(body, start):
                    yield index, (start, start + len(body))
        # Sentence splitting may have divided a short text into several.
        for first_index in np.flatnonzero(np.diff(offsets) < NGRAM_LETTERS).tolist():
            key = _get_text_key(texts[first_index], letters[first_index])
            last_index = first_index
            while len(key) < _MIN_PHRASE_LETTERS or last_index == first_index:
                if key in complete_texts:
                    yield from (
                        (index, (0, len(letters[index]))) for index in range(first_index, last_index + 1)
                    )
                last_index += 1
                if last_index == len(texts) or not (letters[first_index] and letters[last_index]):
                    break
                key += letters[last_index]

    def _make_match(self, text_index: int, text: str, letters: str, letter_spans: list[Span]) -> Match:
        if _get_text_key(text, letters) in self._patterns.complete_texts:
            return Match(text_index, [], 1.0, text)
        starts, ends = _merge_spans(*np.array(letter_spans).T)
        if (fraction := int((ends - starts).sum()) / len(letters)) == 1:
            return Match(text_index, [], 1.0)
        return Match(text_index, to_character_spans(text, zip(starts, ends, strict=True)), fraction)


def _merge_spans(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the union of the spans as sorted spans that neither overlap nor touch."""
    starts, ends = np.sort(starts), np.sort(ends)
    gaps = np.flatnonzero(starts[1:] > ends[:-1])
    return np.r_[starts[:1], starts[gaps + 1]], np.r_[ends[gaps], ends[-1:]]


def digest_texts(texts: Sequence[str]) -> str:
    """Return the SHA-256 digest of `texts`, in order."""
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()


def find_overlapping_texts(texts: Sequence[str], references: Sequence[str]) -> list[bool]:
    """Return, for each of `texts`, whether it is blank or most of its letters match `references`."""
    if len(references) > len(texts):  # index the smaller side first, to bound memory
        matches = NgramIndex(lambda: texts).find_matches(references)
        references = [references[match.text_index] for match in matches]
    is_overlapping = [not text.strip() for text in texts]
    for match in NgramIndex(lambda: references).find_matches(texts):
        is_overlapping[match.text_index] = match.fraction >= _MIN_OVERLAP_FRACTION
    return is_overlapping
