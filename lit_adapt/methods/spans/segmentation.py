"""Where a text is split before tokenization, so that no token crosses the start or end of a span.

Punctuation marks, symbols, Han characters and kana are always split off. Positions inside a word are split
by rules that are learnt from the training spans. Spacing around punctuation is made canonical, so that
`Acme Inc. , ( Oslo )` from a CoNLL file and `Acme Inc., (Oslo)` in running text give the same tokens.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import regex

from lit_adapt.formats.characters import IDEOGRAPHS
from lit_adapt.formats.spans.records import SpanRecord

SEPARATOR = "\ue000"
"""Marks a split where the text has no space. It is a private-use character, whose tokens are discarded."""

_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{IDEOGRAPHS}]]"
_APOSTROPHES = "'\u2019"
_APOSTROPHE = f"[{_APOSTROPHES}]"
_FIXED_BOUNDARY = regex.compile(
    rf"""(?<=[^ ])(?=[^ \p{{M}}])
    (?!(?<={_LETTER}){_APOSTROPHE}?{_LETTER})
    (?!(?<={_LETTER}{_APOSTROPHE}){_LETTER})  # 's and 't are single tokens in pretraining
    """,
    regex.VERBOSE | regex.VERSION1,
)
_OPTIONAL_SPACE = regex.compile(
    rf"""[ ](?:
        (?=[;:!?%\u2026\p{{Pe}}\u201d\u00bb/\-{IDEOGRAPHS}] | [.,](?!{_LETTER}))
      | (?<=[\p{{Ps}}\u201c\u00ab\u00bf\u00a1/\-{IDEOGRAPHS}][ ])
      | (?<=\p{{Sc}}[ ])(?=\d)
      | (?=(?:n{_APOSTROPHE}t | {_APOSTROPHE}[ ]?(?:s|t|d|m|re|ve|ll))\b)  # English clitics
      | (?<={_APOSTROPHE}[ ])(?=(?:s|t|d|m|re|ve|ll)\b)
      | (?<=\b(?i:[cdjlmn]|qu|(?:d|[dn]e|[ds][au])ll|all){_APOSTROPHE}[ ])  # French and Italian elision
    )""",
    regex.VERBOSE | regex.VERSION1,
)
_QUOTATION = regex.compile(r'"([^"]*)"')
_WORD = regex.compile(f"[^ {SEPARATOR}]+")
_GRAPHEME = regex.compile(r"\X")
_SPACES = np.array([chr(code).isspace() for code in range(0x3002)])
_CONTEXT_LENGTH = 4
_MAX_SPLITS_PER_SPAN = 20
_MIN_SUBWORD_FRACTION = 0.02

SplitRule = tuple[str, str]
"""The characters before and after a position in a word. A space is the word's edge; "" matches any."""


@dataclass(frozen=True)
class Segmentation:
    """How a model's input is split. It is stored with the model, as prediction must split as training did."""

    rules: frozenset[SplitRule] = frozenset()
    uses_subwords: bool = False
    """Whether a span may also start at every token inside a word."""

    def split_text(self, text: str) -> str:
        """Return the NFC `text` with canonical spacing, and `SEPARATOR` at each other split."""
        text = " ".join(text.replace(SEPARATOR, "\ufffd").split())
        text = _QUOTATION.sub(lambda match: f'"{match[1].strip()}"', _OPTIONAL_SPACE.sub("", text))
        text = _FIXED_BOUNDARY.sub(SEPARATOR, text)
        return _WORD.sub(lambda match: _split_word(match[0], self.rules), text) if self.rules else text

    def to_json(self) -> dict[str, Any]:
        return {"rules": sorted(self.rules), "uses_subwords": self.uses_subwords}


def read_segmentation(metadata: Mapping[str, Any]) -> Segmentation | None:
    """Return the segmentation in a model's `metadata`, or None if the model was trained on unsplit text."""
    if (stored_segmentation := metadata.get("segmentation")) is None:
        return None
    return Segmentation(
        frozenset(map(tuple, stored_segmentation["rules"])), stored_segmentation["uses_subwords"]
    )


def learn_segmentation(records: Iterable[SpanRecord]) -> Segmentation:
    """Return a segmentation that has a split at the start and the end of every span of `records`.

    Rules with context on one side, such as a suffix, generalise to new entities. A rule is dropped if it
    makes over `_MAX_SPLITS_PER_SPAN` splits for each that a span needs, so that one misplaced offset inside
    `the` does not change the tokens of a whole corpus.
    """
    ranges_by_text: dict[str, set[tuple[int, int]]] = {}
    for record in records:
        ranges_by_text.setdefault(record.context, set()).update(span[:2] for span in record.spans)
    word_counts = Counter[str]()
    required_counts = Counter[SplitRule]()
    for text, ranges in ranges_by_text.items():
        normalized, starts, _ = normalize_with_offsets(text)
        words = _WORD.findall(Segmentation().split_text(normalized))
        word_counts.update(words)
        # Only spaces and separators differ, so both texts have the same visible characters.
        boundaries = starts[get_visible_indices(normalized)].searchsorted(np.ravel(list(ranges)))
        for word, index in _find_word_splits(words, boundaries):
            required_counts.update(_get_split_rules(word, index))
    if not required_counts:
        return Segmentation()
    split_counts = Counter[SplitRule]()
    for word, occurrence_count in word_counts.items():
        for rule in (rule for index in range(1, len(word)) for rule in _get_split_rules(word, index)):
            if rule in required_counts:
                split_counts[rule] += occurrence_count
    rules = frozenset(
        rule
        for rule, occurrence_count in required_counts.items()
        if split_counts[rule] <= _MAX_SPLITS_PER_SPAN * occurrence_count
    )
    required_total = sum(
        occurrence_count
        for (left_context, right_context), occurrence_count in required_counts.items()
        if left_context and right_context and left_context[-1] not in _APOSTROPHES
    )
    span_count = sum(map(len, ranges_by_text.values()))
    return Segmentation(rules, required_total >= _MIN_SUBWORD_FRACTION * span_count)


def _find_word_splits(words: list[str], boundaries: np.ndarray) -> Iterator[tuple[str, int]]:
    """Yield a word and an index in it for each of `boundaries`, which are offsets in the joined `words`."""
    word_starts = np.cumsum([0, *map(len, words)])
    for boundary in np.setdiff1d(boundaries, word_starts):
        word_index = word_starts.searchsorted(boundary) - 1
        word = words[word_index]
        index = int(boundary - word_starts[word_index])
        # Tokenizers split before an apostrophe, and a separator there would break up the token 's.
        if word[index] not in _APOSTROPHES:
            yield word, index


@lru_cache(maxsize=2**16)
def _split_word(word: str, rules: frozenset[SplitRule]) -> str:
    indices = [index for index in range(1, len(word)) if not rules.isdisjoint(_get_split_rules(word, index))]
    return SEPARATOR.join(word[start:end] for start, end in pairwise([0, *indices, len(word)]))


def _get_split_rules(word: str, index: int) -> tuple[SplitRule, ...]:
    """Return the three rules that split `word` before `index`."""
    left_context = f" {word[max(0, index - _CONTEXT_LENGTH) : index]}"[-_CONTEXT_LENGTH:]
    right_context = f"{word[index : index + _CONTEXT_LENGTH]} "[:_CONTEXT_LENGTH]
    return (left_context, ""), ("", right_context), (left_context, right_context)


def normalize_with_offsets(text: str) -> tuple[str, np.ndarray, np.ndarray]:
    """Return `text` in NFC, and the start and end offset in `text` of each of its characters."""
    if unicodedata.is_normalized("NFC", text):
        return text, np.arange(len(text)), np.arange(1, len(text) + 1)
    graphemes: list[str] = []
    offsets: list[tuple[int, int]] = []
    for match in _GRAPHEME.finditer(text):  # NFC composes only within a grapheme cluster
        grapheme = unicodedata.normalize("NFC", match[0])
        graphemes.append(grapheme)
        if len(grapheme) == len(match[0]):
            offsets += [(index, index + 1) for index in range(*match.span())]
        else:
            offsets += [match.span()] * len(grapheme)
    starts, ends = np.array(offsets).T
    return "".join(graphemes), starts, ends


def get_visible_indices(text: str) -> np.ndarray:
    """Return the indices of the characters of `text` that are not whitespace."""
    codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
    return np.flatnonzero(~_SPACES.take(codes, mode="clip"))
