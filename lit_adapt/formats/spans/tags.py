"""Decoding of tokens and their tags, in any tag scheme, into a text and its spans."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from itertools import pairwise

import regex

from lit_adapt.formats.characters import UNSPACED_SCRIPTS
from lit_adapt.formats.spans.records import Range, Span

OUTSIDE_TAGS = frozenset({"O", "o", "_", "-"})
UNTYPED_LABEL = "entity"

_POSITIONS = dict(zip("BbIiMELSUW", "BBIIIEESSS", strict=True))
"""Maps the position letters of IO, IOB1, BIO, IOE, BIOES, BILOU, BMES and BMEWO to those of BIOES."""
_POSITION = f"(?P<position>[{''.join(_POSITIONS)}])"
_TYPE = r"(?P<type>(?!.*[|+#;, ][BI]-)\S.*)"  # which excludes stacked tags, as in I-ORG|B-LOC
_NOTATIONS = {
    "B-PER": re.compile(f"{_POSITION}[-_:]{_TYPE}"),
    "PER-B": re.compile(f"{_TYPE}[-_]{_POSITION}"),
    "B": re.compile(_POSITION),
    "PER": re.compile(r"(?![BI][-_:. ])(?P<type>[^\W\d_][\w .:/&-]*)"),
}
"""The pattern of each tag notation, keyed by an example."""
_UNSPACED = regex.compile(f"[{UNSPACED_SCRIPTS}]")
_HANGUL = regex.compile(r"\p{Hangul}")


def detect_notation(tags: Collection[str]) -> str | None:
    """Return the first notation that at least half of the distinct `tags`, other than outside tags, have."""
    entity_tags = set(tags) - OUTSIDE_TAGS
    for notation, pattern in _NOTATIONS.items():
        if notation == "B" and entity_tags.isdisjoint("BIbi"):  # so types may be named L or M
            continue
        if 2 * sum(bool(pattern.fullmatch(tag)) for tag in entity_tags) >= len(entity_tags):
            return notation
    return None


def parse_tag(tag: str, notation: str | None) -> str | None:
    """Return `tag` in BIOES, as in `B-PER`, or None if it is not a tag in `notation`."""
    if tag in OUTSIDE_TAGS:
        return "O"
    if notation is None or not (match := _NOTATIONS[notation].fullmatch(tag)):
        return None
    groups = {"position": "I", "type": UNTYPED_LABEL} | match.groupdict()
    return f"{_POSITIONS[groups['position']]}-{unicodedata.normalize('NFC', groups['type'])}"


def decode_tag_ranges(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Return each entity's first token index, exclusive end index and type, from BIOES `tags`.

    As in conlleval, an I- or E- that continues no entity begins one, which also decodes IO, IOB1 and IOE.
    """
    ranges: list[tuple[int, int, str]] = []
    is_open = False
    for index, tag in enumerate(tags):
        if tag[0] in "IE" and is_open and ranges[-1][2] == tag[2:]:
            ranges[-1] = (ranges[-1][0], index + 1, tag[2:])
        elif tag != "O":
            ranges.append((index, index + 1, tag[2:]))
        is_open = tag[0] in "BI"
    return ranges


def join_tokens(tokens: Sequence[str]) -> tuple[str, list[Range]]:
    """Return `tokens` as a text, and each token's range in it.

    Spaces separate them, except in unspaced scripts and where each token is one character.
    A whitespace token stands for one space, and its range is empty.
    """
    tokens = [token.strip() for token in tokens]
    is_unspaced = [not token.isascii() and bool(_UNSPACED.search(token)) for token in tokens]
    are_characters = all(len(token) <= 1 for token in tokens) and (
        any(is_unspaced) or "" in tokens or any(map(_HANGUL.match, tokens))
    )
    omits_space = any if 2 * sum(is_unspaced) >= len(tokens) else all
    segments: list[str] = []
    ranges: list[Range] = []
    end = 0
    for index, (previous_token, token) in enumerate(pairwise(["", *tokens])):
        is_attached = previous_token and (are_characters or omits_space(is_unspaced[index - 1 : index + 1]))
        if token and end and not is_attached:
            segments.append(" ")
            end += 1
        segments.append(token)
        ranges.append((end, end + len(token)))
        end += len(token)
    return "".join(segments), ranges


def align_tokens(text: str, tokens: Sequence[str]) -> list[Range] | None:
    """Return the range of each of `tokens` in `text`, or None unless they cover all but its whitespace."""
    ranges = []
    end = 0
    for token in map(str.strip, tokens):
        start = text.find(token, end)
        if start < 0 or text[end:start].strip():
            return None
        end = start + len(token)
        ranges.append((start, end))
    return None if text[end:].strip() else ranges


def decode_spans(text: str, token_ranges: Sequence[Range], tags: Sequence[str]) -> list[Span]:
    """Return the spans of `text` that the BIOES `tags` mark, given each token's range in it."""
    return [
        trim_span(text, Span(token_ranges[start_index][0], token_ranges[end_index - 1][1], label))
        for start_index, end_index, label in decode_tag_ranges(tags)
    ]


def trim_span(text: str, span: Span) -> Span:
    """Return `span` without the whitespace of `text` at its ends. Raise ValueError if nothing remains."""
    if not (span_text := text[span.start : span.end]).strip():
        raise ValueError(f"the {span.label} span at character {span.start} holds only whitespace")
    return span._replace(start=span.end - len(span_text.lstrip()), end=span.start + len(span_text.rstrip()))
