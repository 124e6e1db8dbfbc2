"""Offset conventions of annotation tools, and detection of the one that a file uses.

A span that includes its text determines its convention. Otherwise offsets count characters, unless another
convention matches the word boundaries better. The file is then rejected, as that evidence is statistical.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

import regex

from lit_adapt.formats.characters import UNSPACED_SCRIPTS
from lit_adapt.formats.spans.records import Range, Span
from lit_adapt.formats.spans.tags import trim_span


class Mention(NamedTuple):
    """A span whose offsets are still in the file's convention."""

    start: int
    end: int | None
    """None if the file has no end offset, so that the length of `text` determines it."""
    label: str
    text: str | None = None


class Convention(NamedTuple):
    """The unit and the origin of offsets."""

    description: str
    get_width: Callable[[str], int] | None = None
    """The number of units in a character, if that is not always 1."""
    start_shift: int = 0
    end_shift: int = 0


_COMPOSING = re.compile("[\u0300-\u036f\u1160-\u11ff\u3099\u309a]")  # accents, Hangul jamo, kana voicing

CONVENTIONS = {
    "characters": Convention("characters from 0, with the end excluded"),
    "utf16": Convention("UTF-16 code units, as JavaScript does", lambda char: 1 + (char > "\uffff")),
    "utf8": Convention("UTF-8 bytes", lambda char: len(char.encode())),
    "lf": Convention("a CRLF as one character", lambda char: char != "\r"),
    "nfc": Convention("characters of the text in NFC", lambda char: not _COMPOSING.match(char)),
    "words": Convention("words"),
    "inclusive": Convention("from 0, with the end included", end_shift=1),
    "one_based_inclusive": Convention("from 1, with the end included", start_shift=-1),
    "one_based": Convention("from 1, with the end excluded", start_shift=-1, end_shift=-1),
}
"""Keyed by the value of the `offsets` setting."""

_SAMPLE_SIZE = 2000
_MIN_DISTINCT_ENTITIES = 4
_INSIDE_WORD = regex.compile(
    rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED_SCRIPTS}\p{{Hangul}}]]{{2}}", regex.VERSION1
)
# Korean writes these one-syllable particles directly after a name.
_UNSPACED_LETTER = regex.compile(
    rf"[[[{UNSPACED_SCRIPTS}\p{{Hangul}}]&&[\p{{L}}\p{{M}}]]--[은는이가을를에의와과도로만]]", regex.VERSION1
)


def convert_offsets(
    text: str, mentions: Sequence[Mention], convention_name: str, token_ranges: Sequence[Range] | None = None
) -> list[Range | None]:
    """Return each of `mentions` as a character range of `text`, or None if it is empty or out of range.

    Offsets follow `convention_name`. With `token_ranges`, they count those tokens.
    """
    convention = CONVENTIONS[convention_name]
    starts: Sequence[int] | dict[int, int] = range(len(text))
    ends: Sequence[int] | dict[int, int] = range(len(text) + 1)
    if token_ranges is None and convention_name == "words":
        token_ranges = [match.span() for match in re.finditer(r"\S+", text)]
    if token_ranges is not None:
        starts = [start for start, _ in token_ranges]
        ends = [0, *(end for _, end in token_ranges)]
    elif convention.get_width and any(convention.get_width(character) != 1 for character in set(text)):
        units = accumulate(map(convention.get_width, text), initial=0)
        starts = ends = {unit: index for index, unit in enumerate(units)}
    ranges: list[Range | None] = []
    for mention in mentions:
        start_offset = mention.start + convention.start_shift
        try:
            start = starts[start_offset]
            if mention.end is None:
                end = start + len(mention.text or "")
            else:
                end = ends[max(0, mention.end + convention.end_shift)]
            end -= convention_name == "lf" and text[end - 1 : end] == "\r"
            ranges.append((start, end) if start_offset >= 0 and start < end <= len(text) else None)
        except LookupError:
            ranges.append(None)
    return ranges


def resolve_mentions(
    text: str,
    mentions: Sequence[Mention],
    convention_name: str | None,
    setting: str,
    token_ranges: Sequence[Range] | None = None,
) -> list[Span]:
    """Return `mentions` as spans of `text`, by `convention_name` or else the one that matches their texts.

    Raise ValueError, which names `setting`, if an offset is out of range or does not match its stated text.
    """
    has_texts = convention_name is None and all(mention.text is not None for mention in mentions)
    errors = []
    for candidate in CONVENTIONS if has_texts else [convention_name or "characters"]:
        pairs = list(zip(mentions, convert_offsets(text, mentions, candidate, token_ranges), strict=True))
        if not (error := next(filter(None, (_find_error(text, *pair, setting) for pair in pairs)), None)):
            return [
                trim_span(text, Span(*char_range, mention.label))
                for mention, char_range in pairs
                if char_range
            ]
        errors.append(error)
    raise ValueError(errors[0])


def _find_error(text: str, mention: Mention, char_range: Range | None, setting: str) -> str | None:
    """Return an error message if `char_range` of `text` does not match `mention`, or else None."""
    if char_range is None:
        end = mention.start + len(mention.text or "") if mention.end is None else mention.end
        return (
            f"the span {mention.start} to {end} is empty or out of range. Count from 0 and exclude the end, "
            f"or set {setting} to one of {', '.join(CONVENTIONS)}"
        )
    actual = text[slice(*char_range)]
    if (
        mention.text is not None
        and actual != mention.text
        and _remove_whitespace(actual) != _remove_whitespace(mention.text)
    ):
        return f"offset {mention.start} holds {actual[:40]!r}, not {mention.text[:40]!r}. Correct the offset"
    return None


def _remove_whitespace(text: str) -> str:
    """Return `text` without whitespace, as Label Studio collapses spaces and escapes line breaks in it."""
    return "".join(unicodedata.normalize("NFC", text).replace("\\n", " ").split())


class _Comparison(NamedTuple):
    """One mention as a range in characters and as a range by another convention."""

    row_index: int
    text: str
    default: Range | None
    alternative: Range | None


def detect_offset_mismatch(
    rows: Sequence[tuple[str, Sequence[Mention]]], setting: str
) -> tuple[int, str] | None:
    """Return a row index and a message that names `setting`, if `rows` seem not to count characters."""
    for name, convention in islice(CONVENTIONS.items(), 1, None):
        unchanged_texts: set[str] = set()
        comparisons = list(islice(_compare_conventions(rows, name, unchanged_texts), _SAMPLE_SIZE))
        example = _find_better_alignment(comparisons, name, unchanged_texts)
        if example is None and name == "inclusive":
            example = _find_truncated_word(comparisons)
        if example:
            default, alternative = (
                repr(example.text[slice(*char_range)][:40]) if char_range else "out of range"
                for char_range in (example.default, example.alternative)
            )
            return example.row_index, (
                f"the offsets seem to count {convention.description}: a span is {alternative} that way, and "
                f"{default} in characters. Set {setting}={name}, or {setting}=characters if that is right"
            )
    comparisons = list(islice(_compare_conventions(rows, "inclusive", set()), _SAMPLE_SIZE))
    shifted = [
        (row_index, text[slice(*char_range)])
        for row_index, text, char_range, _ in comparisons
        if char_range and _is_shifted(text, *char_range)
    ]
    if len(shifted) > max(2, len(comparisons) / 4):
        return shifted[0][0], (
            f"{len(shifted):,} of {len(comparisons):,} spans seem shifted, such as {shifted[0][1][:40]!r}. "
            f"Correct the offsets, or set {setting}=characters if they are right"
        )
    return None


def _compare_conventions(
    rows: Sequence[tuple[str, Sequence[Mention]]], convention_name: str, unchanged_texts: set[str]
) -> Iterator[_Comparison]:
    """Yield the mentions that `convention_name` changes, and add the other texts to `unchanged_texts`."""
    for row_index, (text, mentions) in enumerate(rows):
        ranges = (convert_offsets(text, mentions, name) for name in ("characters", convention_name))
        for default, alternative in zip(*ranges, strict=True):
            if default != alternative:
                yield _Comparison(row_index, text, default, alternative)
            elif default:
                unchanged_texts.add(text[slice(*default)])


def _find_better_alignment(
    comparisons: list[_Comparison], convention_name: str, unchanged_texts: set[str]
) -> _Comparison | None:
    """Return an example if `convention_name` aligns clearly more of `comparisons` with word boundaries."""

    def score_range(text: str, char_range: Range | None) -> float:
        if char_range is None:
            return -5
        span_text = text[slice(*char_range)]
        penalty = (
            sum(_is_inside_word(text, index) for index in char_range)
            + span_text[0].isspace()
            + span_text[-1].isspace()
        )
        return (span_text in unchanged_texts) / 2 - penalty

    gains = [
        score_range(comparison.text, comparison.alternative)
        - score_range(comparison.text, comparison.default)
        for comparison in comparisons
    ]
    improved_comparisons = [
        comparison for comparison, gain in zip(comparisons, gains, strict=True) if gain > 0
    ]
    if len(improved_comparisons) <= 3 * sum(gain < 0 for gain in gains):
        return None
    if CONVENTIONS[convention_name].get_width:  # which changes only the few rows that have wide characters
        return improved_comparisons[0]
    text_pairs = {
        (comparison.text[slice(*comparison.default)], comparison.text[slice(*comparison.alternative)])
        for comparison in improved_comparisons
        if comparison.default and comparison.alternative
    }
    if convention_name == "words":
        is_plausible = (
            all(len(default) <= 3 for default, _ in text_pairs)
            or len(improved_comparisons) == len(gains) >= 20
        )
    else:  # the same letter after, or before, many different entities is an affix
        affixes = {alternative.replace(default, "", 1) for default, alternative in text_pairs}
        is_plausible = len(affixes) > 1 or len(text_pairs) < _MIN_DISTINCT_ENTITIES
    return improved_comparisons[0] if is_plausible and 3 * len(improved_comparisons) >= len(gains) else None


def _find_truncated_word(comparisons: list[_Comparison]) -> _Comparison | None:
    """Return an example if spans seem to lack their last character, in a script without spaces.

    No such span ends before punctuation. The characters after them vary between entities, and either are
    the same after every mention of one entity, or often end before punctuation themselves.
    """
    next_characters: dict[str, Counter[str]] = defaultdict(Counter)
    boundary_count = alternative_boundary_count = 0
    mentions = {
        (comparison.text, comparison.default): comparison for comparison in comparisons if comparison.default
    }
    for text, (start, end) in mentions:
        next_characters[text[start:end]][text[end : end + 1]] += 1
        boundary_count += not _UNSPACED_LETTER.match(text, end)
        alternative_boundary_count += not _UNSPACED_LETTER.match(text, end + 1)
    modal_characters = Counter(counts.most_common(1)[0][0] for counts in next_characters.values())
    if boundary_count > 0.1 * len(mentions) or len(modal_characters) < _MIN_DISTINCT_ENTITIES:
        return None
    is_consistent = [len(counts) == 1 for counts in next_characters.values() if counts.total() > 1]
    is_determined = len(is_consistent) >= _MIN_DISTINCT_ENTITIES and sum(is_consistent) >= 0.8 * len(
        is_consistent
    )
    is_varied = 3 * max(modal_characters.values()) <= modal_characters.total()
    ends_words = alternative_boundary_count >= max(3, 0.2 * len(mentions), 4 * boundary_count)
    return next(iter(mentions.values())) if is_varied and (is_determined or ends_words) else None


def _is_inside_word(text: str, index: int) -> bool:
    return index > 0 and bool(_INSIDE_WORD.match(text, index - 1))


def _is_shifted(text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` splits a word and includes whitespace, unlike an affixed entity."""
    has_space = any(map(str.isspace, text[start:end]))
    return (has_space and _is_inside_word(text, start)) or (
        text[start].isspace() and _is_inside_word(text, end)
    )
