"""The entities of a row, as doccano, Label Studio, Prodigy, spaCy and `datasets` write them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lit_adapt.formats.cells import format_scalar, parse_list_cell
from lit_adapt.formats.spans.conll_layout import TOKEN_LIST_KEYS
from lit_adapt.formats.spans.fields import (
    Cells,
    find_key,
    get_field,
    get_list,
    get_optional_field,
    get_text,
    is_offset,
    parse_label,
    parse_offset,
    transpose_lists,
    unwrap_result,
)
from lit_adapt.formats.spans.offsets import Mention
from lit_adapt.formats.spans.records import Range, SpanOptions
from lit_adapt.formats.spans.tags import align_tokens, join_tokens

ENTITY_KEYS = ("ner_tags", "entities", "ents", "spans", "label", "labels", "annotations", "ner", "tags")
_TEXT_KEYS = ("text", "sentence", "content", "context", "data")
_START_KEYS = ("start", "start_offset", "start_char", "startOffset", "begin", "offset")
_END_KEYS = ("end", "end_offset", "end_char", "endOffset")
_RANGE_KEYS = ("span", "offsets", "offset")
_TYPE_KEYS = ("label", "labels", "type", "entity_type", "entity_group", "tag", "category", "entity")
_SURFACE_KEYS = ("text", "mention", "surface")
_TAG_SEQUENCE = re.compile(r"\s*((O|[BIESLUM]-[^\s,]+)([\s,]+|$))+")


class Entities(NamedTuple):
    """A text with either tags or mentions, which are resolved once the whole file has been read."""

    text: str
    token_ranges: Sequence[Range] | None = None
    """The units that tags and offsets refer to. None stands for characters."""
    tags: Sequence[str] = ()
    mentions: Sequence[Mention] = ()


def select_entity_key(rows: Sequence[Cells], options: SpanOptions) -> str:
    """Return the key of the entities of `rows`: `options.label`, or else the first non-empty default."""
    is_selected = options.label != "entities" and any(find_key(cells, options.label) for cells in rows)
    names = (
        [options.label, *ENTITY_KEYS] if options.label in ENTITY_KEYS and not is_selected else [options.label]
    )
    for name in names:
        values = (get_optional_field(cells, name) for cells in rows)
        if any(_is_annotation(value) and not _is_keyword_list(value) for value in values):
            return name
    for name in names:
        if any(find_key(cells, name) for cells in rows):
            return name
    keys = ", ".join(map(repr, list(rows[0])[:20]))
    raise ValueError(
        f"it has no {options.label!r}, only {keys}. Name the entities' column with {options.section}.label="
    )


def _is_keyword_list(value: Any) -> bool:
    """Return whether `value` lists only strings that are not tags, as a document's topics do."""
    return isinstance(value, list) and all(
        isinstance(element, str) and not _TAG_SEQUENCE.fullmatch(element) for element in value
    )


def _is_annotation(value: Any) -> bool:
    """Return whether `value` is a non-empty list or object, or a string that represents one or lists tags."""
    if isinstance(value, str):
        return bool(re.match(r"\s*[\[({]\s*[^\s\])}]", value) or _TAG_SEQUENCE.fullmatch(value))
    return isinstance(value, list | dict) and bool(value)


def parse_text(cells: Cells, text_column: str) -> tuple[str, list[str] | None, bool]:
    """Return a row's text, its tokens if it lists them, and whether the text was joined from those."""
    default_keys = _TEXT_KEYS if text_column == "text" else ("text",) if text_column == "context" else ()
    text_key = find_key(cells, text_column, *default_keys)
    token_key = find_key(cells, *TOKEN_LIST_KEYS, "token")
    if text_key is not None and (isinstance(cells[text_key], list) or text_key == token_key):
        token_key = text_key
        text_key = None
    if text_key is None and (
        token_key is None or not (default_keys or token_key == find_key(cells, text_column))
    ):
        get_field(cells, text_column)  # raises, and lists the keys
    tokens = None
    if token_key is not None and (text_key is None or _is_annotation(cells[token_key])):
        raw_tokens = get_list(cells, token_key)
        # Prodigy's and spaCy's tokens are objects, and their spans count characters.
        if text_key is None or not any(isinstance(raw_token, dict) for raw_token in raw_tokens):
            tokens = [_parse_token(raw_token) for raw_token in raw_tokens]
    if text_key is None:
        return join_tokens(tokens or [])[0], tokens, True
    return get_text(cells, text_key), tokens, False


def _parse_token(raw_token: Any) -> str:
    """Return the text of `raw_token`: a string, a number, or an object with `text`."""
    token = {
        "text": format_scalar(raw_token)
        if isinstance(raw_token, int | float) and raw_token == raw_token
        else raw_token
    }
    return get_text(raw_token if isinstance(raw_token, dict) else token, "text")


def parse_entities(cells: Cells, key: str, options: SpanOptions) -> Entities:
    """Return the row's entities, from `key`. With a text, offsets count characters, and otherwise tokens."""
    text, tokens, is_joined = parse_text(cells, options.text[0])
    if (field_value := get_optional_field(cells, key)) is None:
        _check_unannotated(cells, key, is_joined)
    annotations = _list_items(field_value, key)
    if not annotations or isinstance(annotations[0], list | dict):
        mentions = [mention for annotation in annotations for mention in _parse_mentions(annotation, options)]
        return Entities(
            text, _select_token_ranges(text, tokens, is_joined, mentions, options), mentions=mentions
        )
    if tokens is None:
        tokens = list(text) if len(annotations) == len(text) else text.split()
    if len(annotations) != len(tokens):
        raise ValueError(
            f"it has {len(annotations)} tags in {key!r} for {len(tokens)} tokens. Give one tag for each"
        )
    tags = [parse_label(annotation, options.tags, f"{options.section}.tags") for annotation in annotations]
    if (ranges := align_tokens(text, tokens)) is None:
        text, ranges = join_tokens(tokens)
    return Entities(text, ranges, tags)


def _select_token_ranges(
    text: str, tokens: list[str] | None, is_joined: bool, mentions: list[Mention], options: SpanOptions
) -> list[Range] | None:
    """Return the ranges of `tokens` if `mentions` count those, or None if they count characters."""
    if not (tokens and mentions and (ranges := align_tokens(text, tokens))):
        return None
    if is_joined or options.offsets == "words":
        return ranges
    boundaries = {offset for token_range in ranges for offset in token_range}
    fits_characters = all(
        mention.text is not None or {mention.start, mention.end} <= boundaries for mention in mentions
    )
    if (
        options.offsets is None
        and not fits_characters
        and all((mention.end or 0) <= len(tokens) for mention in mentions)
    ):
        raise ValueError(
            f"its offsets seem to count tokens. Set {options.section}.offsets=words, or "
            f"{options.section}.offsets=characters if that is right"
        )
    return None


def _check_unannotated(cells: Cells, key: str, is_joined: bool) -> None:
    """Raise ValueError unless the row `cells`, which has no value for `key`, is a text without entities.

    Annotation tools omit the key from such a row, but they never omit tags.
    """
    if is_joined and "tags" in key:
        raise ValueError(f"its {key!r} has no value. Give one tag for each token")
    for name, value in cells.items():
        first_element = value[0] if isinstance(value, list) and value else None
        is_object = (
            isinstance(first_element, dict)
            and find_key(first_element, *_START_KEYS)
            and find_key(first_element, *_TYPE_KEYS)
        )
        if (is_object or (isinstance(first_element, list) and len(first_element) == 3)) and find_key(
            cells, key
        ) is None:
            raise ValueError(f"it has spans in {name!r}, and other rows have them in {key!r}. Use one key")


def _list_items(value: Any, key: str) -> list:
    """Return `value` as a list of tags or of entities."""
    if isinstance(value, str):
        value = re.findall(r"[^\s,]+", value) if _TAG_SEQUENCE.fullmatch(value) else parse_list_cell(value)
    if isinstance(value, dict):
        if find_key(value, *_START_KEYS, *_RANGE_KEYS):
            return (
                transpose_lists(value)
                if isinstance(get_optional_field(value, *_START_KEYS), list)
                else [value]
            )
        if all(isinstance(mentions, dict) for mentions in value.values()):  # CLUENER's {type: {text: ranges}}
            return [
                {"label": label, "text": text, "span": offsets}
                for label, mentions in value.items()
                for text in mentions
                for offsets in get_list(mentions, text)
            ]
        if len(value) == 1:  # spaCy's {"entities": [...]}, or its one span group
            (value,) = value.values()
    if value is not None and not isinstance(value, list):
        raise ValueError(f"its {key!r} is not a list")
    return value or []


def _parse_mentions(entity: Any, options: SpanOptions) -> Iterator[Mention]:
    """Yield a mention for each type of `entity`."""
    if isinstance(entity, list) and len(entity) == 3:
        keys = ("start", "end", "label") if is_offset(entity[0]) else ("label", "start", "end")
        entity = dict(zip(keys, entity, strict=True))
    entity = unwrap_result(entity)
    labels = get_field(entity, *_TYPE_KEYS)
    if entity.get("answer") in ("reject", "ignore"):  # Prodigy's binary recipes accept or reject each span
        return
    offsets = get_optional_field(entity, *_RANGE_KEYS)
    if isinstance(offsets, list):
        offsets = offsets[0] if len(offsets) == 1 and isinstance(offsets[0], list) else offsets
        if len(offsets) != 2 or not all(map(is_offset, offsets)):
            raise ValueError(f"{str(offsets)[:40]!r} is not one start and one end offset")
        start, end = map(parse_offset, offsets)
    else:
        start = parse_offset(get_field(entity, *_START_KEYS))
        has_length = "length" in entity and not find_key(entity, *_END_KEYS)
        end = (
            start + parse_offset(entity["length"])
            if has_length
            else parse_offset(get_field(entity, *_END_KEYS))
        )
    surface = get_optional_field(entity, *_SURFACE_KEYS)
    surface = surface[0] if isinstance(surface, list) and len(surface) == 1 else surface
    for label in labels if isinstance(labels, list) and labels else [labels]:
        name = parse_label(label, options.tags, f"{options.section}.tags")
        yield Mention(start, end, name, surface if isinstance(surface, str) else None)
