"""Text reduced to its letters and digits, the form in which decontamination compares it.

Case, spacing, punctuation, accents, Unicode normalization form and HTML markup do not affect the result.
A Han character counts as three letters and a kana as two, and a Hangul syllable decomposes into two or
three. A letter count therefore stands for a similar amount of information in every script.
"""

import html
import re
import unicodedata
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate

from lit_adapt.formats.characters import MARKUP_PATTERN

_ENTITY = re.compile(r"&#?\w{1,30};")
_MARKUP = re.compile(MARKUP_PATTERN.pattern, re.IGNORECASE)
_TERMINATORS = (
    ".!?:\n\t\u2026"
    "\u0589\u061f\u06d4\u0964\u0965\u104b\u1362\u17d4"  # Armenian, Arabic, Indic, Burmese, Ethiopic, Khmer
    "\u3002\uff01\uff0e\uff1a\uff1f"  # Chinese and Japanese
)
_THAI_AND_LAO = "\u0e00-\u0eff"  # these scripts end a sentence with a space
_SENTENCE = re.compile(
    rf"(?:[^{_TERMINATORS}{_THAI_AND_LAO}]++|[{_THAI_AND_LAO}](?! )|[.:](?=[\da-z]))*+"
    rf"(?:.[{_TERMINATORS}]*+)?",
    re.DOTALL,
)
_LETTER_COUNT_BY_SCRIPT = {"CJK": 3, "HIRAGANA": 2, "KATAKANA": 2}


def _fold_character(character: str) -> str:
    """Return the letters of one decomposed `character`, with a space wherever a token ends."""
    category = unicodedata.category(character)
    name = unicodedata.name(character, "")
    if unicodedata.combining(character) or category == "Cf" or name.startswith("VARIATION"):
        return ""
    if category[0] not in "LNM":  # marks that are not accents are Indic and Thai vowels
        return " "
    if name.startswith("HANGUL CHOSEONG"):  # the consonant that begins a syllable
        return f" {character}"
    letter_count = _LETTER_COUNT_BY_SCRIPT.get(name.partition(" ")[0])
    return f" {character * letter_count} " if letter_count else character


class _FoldingTable(dict[int, str | None]):
    """A lazily filled table for `str.translate` that writes `separator` between tokens."""

    def __init__(self, separator: str) -> None:
        self.separator = separator

    def __missing__(self, code_point: int) -> str | None:
        decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(code_point)).casefold())
        # None rather than "", which would disable the ASCII fast path of `str.translate`.
        self[code_point] = "".join(map(_fold_character, decomposed)).replace(" ", self.separator) or None
        return self[code_point]


_LETTER_TABLE = _FoldingTable("")
_TOKEN_TABLE = _FoldingTable(" ")


def _mask_markup(text: str) -> str:
    """Return `text` with entities decoded and tags replaced by spaces. Character offsets are preserved."""
    if "&" in text:
        text = _ENTITY.sub(lambda match: html.unescape(match[0]).rjust(len(match[0])), text)
    if "<" in text or ";" in text:
        text = _MARKUP.sub(lambda match: " " * len(match[0]), text)
    return text


def extract_letters(text: str) -> str:
    """Return the folded letters and digits of `text`, with nothing between tokens."""
    return _mask_markup(text).translate(_LETTER_TABLE)


def tokenize_sentences(text: str) -> list[tuple[list[str], bool]]:
    """Return `extract_letters(text)` as sentences of words, or of characters in Chinese, Japanese and Korean.

    Each sentence comes with whether it is delimited by a capital letter and a terminator.
    """
    return [
        (tokens, sentence.lstrip()[0].isupper() and sentence[-1] in ".!?")
        for sentence in _SENTENCE.findall(_mask_markup(text))
        if (tokens := sentence.translate(_TOKEN_TABLE).split())
    ]


@lru_cache(maxsize=1)  # a long line is converted once, however many overlaps it has
def _compute_letter_offsets(text: str) -> array:
    """Return the number of letters before each character of `text`, and their total."""
    letter_counts = (len(_LETTER_TABLE[ord(character)] or "") for character in _mask_markup(text))
    return array("L", accumulate(letter_counts, initial=0))


def to_character_spans(text: str, letter_spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Convert spans of `extract_letters(text)` to spans of `text` that include attached punctuation."""
    offsets = _compute_letter_offsets(text)
    spans = []
    for letter_start, letter_end in letter_spans:
        start, end = bisect_right(offsets, letter_start) - 1, bisect_left(offsets, letter_end)
        gap_start = bisect_left(offsets, offsets[start])
        gap_end = bisect_right(offsets, offsets[end]) - 1
        # Punctuation that touches the previous word belongs to that word, as in "one.Two".
        gap = text[gap_start:start]
        if not gap_start or any(map(str.isspace, gap)):
            while start > gap_start and not text[start - 1].isspace():
                start -= 1
        while end < gap_end and not text[end].isspace():
            end += 1
        spans.append((start, end))
    return spans
