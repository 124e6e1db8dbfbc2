"""Rows with a query: a question and its answers, an entity type in the MRC-NER format, or a relation.

An error is a `ValueError`, to which the caller adds the location.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from lit_adapt.formats.cells import format_scalar, parse_list_cell
from lit_adapt.formats.spans.fields import (
    Cells,
    find_key,
    get_field,
    get_list,
    get_optional_field,
    get_text,
    parse_offset,
    transpose_lists,
    unwrap_result,
)
from lit_adapt.formats.spans.offsets import Mention, resolve_mentions
from lit_adapt.formats.spans.records import Span, SpanOptions
from lit_adapt.formats.spans.tags import join_tokens

_ANSWER_KEYS = ("answers", "answer", "answer_text", "spans", "entities")
_LIST_CELL = re.compile(r"""\s*(\[\s*[{"'\]]|\{\s*["'])""")
_MARKED_ENTITY = re.compile(r"<<(?!<) ?(.+?) ?>>|\[\[(?!\[) ?(.+?) ?\]\]", re.DOTALL)


def is_question(cells: Cells, text_columns: Sequence[str]) -> bool:
    """Return whether the row `cells` is a question with its context, given the task's `text_columns`."""
    return len(text_columns) == 2 or bool(find_key(cells, "context") and find_key(cells, "question", "query"))


def get_question_texts(cells: Cells, text_columns: Sequence[str]) -> tuple[str, str]:
    """Return the question and the context of `cells`. The default `text_columns` have alternatives."""
    question, context = text_columns if len(text_columns) == 2 else ("question", "context")
    question_keys = [question, "query"] if question == "question" else [question]
    context_keys = [context, "text"] if context == "context" else [context]
    return get_text(cells, *question_keys), get_text(cells, *context_keys)


def parse_answers(cells: Cells, context: str, options: SpanOptions) -> list[Span]:
    """Return the answers of a row, those with a position in `context` first. An unanswerable row has none."""
    if str(get_optional_field(cells, "is_impossible")).lower() in ("true", "1"):
        return []
    answers = get_field(cells, *[options.label] * (options.label != "entities"), *_ANSWER_KEYS)
    if answers is None or answers != answers:
        raise ValueError("its answer has no value. Fill it in, or give an empty text if there is none")
    if isinstance(answers, str) and _LIST_CELL.match(answers) and answers not in context:
        answers = parse_list_cell(answers)
    if isinstance(answers, dict) and isinstance(answers.get("text"), list):
        answers = transpose_lists(answers)
    elif not isinstance(answers, list | dict):
        answers = {"text": answers, "answer_start": get_optional_field(cells, "answer_start")}
    spans = [
        _parse_answer(answer, context, options)
        for answer in (answers if isinstance(answers, list) else [answers])
    ]
    return sorted(filter(None, spans), key=lambda span: not span.has_offsets)


def _parse_answer(answer: Any, context: str, options: SpanOptions) -> Span | None:
    """Return `answer`, a text or an object, as a span of `context`, or None if it is blank."""
    answer = unwrap_result(answer) if isinstance(answer, dict) else {"text": answer}
    text = None
    if "text" in answer or "end" not in answer:
        if isinstance(raw_text := get_field(answer, "text"), int | float):
            answer = answer | {"text": format_scalar(raw_text)}
        if not (text := get_text(answer, "text")).strip():
            return None
    start = get_optional_field(answer, "answer_start", "start")
    if text is not None and (start is None or str(start).startswith("-")):
        return _locate_answer(text.strip(), context)
    mention = Mention(
        parse_offset(start), parse_offset(answer["end"]) if "end" in answer else None, "answer", text
    )
    (span,) = resolve_mentions(context, [mention], options.offsets, f"{options.section}.offsets")
    return span._replace(label=context[span.start : span.end])


def _locate_answer(answer: str, context: str) -> Span:
    """Return the first occurrence of `answer`, preferably as whole words, or else an empty span."""
    forms = dict.fromkeys(
        [answer, unicodedata.normalize("NFC", answer), unicodedata.normalize("NFD", answer)]
    )
    pattern = "|".join(r"\s+".join(map(re.escape, form.split())) for form in forms)
    for candidate in (rf"(?<!\w)(?:{pattern})(?!\w)", rf"(?i)(?<!\w)(?:{pattern})(?!\w)", pattern):
        if match := re.search(candidate, context):
            return Span(*match.span(), match[0])
    return Span(0, 0, answer)


def parse_mrc_row(cells: Cells) -> tuple[str, str, str, list[Span]]:
    """Return the MRC-NER format's context, type, query and mentions. Positions count words, ends included."""
    context, word_ranges = join_tokens(get_text(cells, "context").split())
    query = get_text(cells, "query")
    label = str(cells.get("entity_label") or query)
    position_pairs = zip(get_list(cells, "start_position"), get_list(cells, "end_position"), strict=True)
    spans = []
    for start, end in ((parse_offset(start), parse_offset(end)) for start, end in position_pairs):
        if not start <= end < len(word_ranges):
            raise ValueError(f"the positions {start} to {end} are not among its {len(word_ranges)} words")
        spans.append(Span(word_ranges[start][0], word_ranges[end][1], label))
    return context, label, query, spans


def is_relation(cells: Cells) -> bool:
    """Return whether the row `cells` has a single label and a text with `<< >>` and `[[ ]]` markers."""
    text = cells.get("text")
    return (
        isinstance(text, str)
        and "<<" in text
        and "[[" in text
        and not isinstance(cells.get("label", []), list)
    )


def parse_relation(cells: Cells) -> tuple[str, str, list[Span]]:
    """Return the text of `cells` without markers, the head entity in `<< >>`, and the tail in `[[ ]]`."""
    marked_text = get_text(cells, "text")
    label = str(get_field(cells, "label")).strip()
    text = ""
    offset = 0
    entities: dict[int | None, Span] = {}
    for match in _MARKED_ENTITY.finditer(marked_text):
        text += marked_text[offset : match.start()]
        entity = match[1] or match[2]
        entities[match.lastindex] = Span(len(text), len(text) + len(entity), label)
        text += entity
        offset = match.end()
    if len(entities) < 2:
        raise ValueError("its text does not mark one entity with << >> and another with [[ ]]")
    return text + marked_text[offset:], text[entities[1].start : entities[1].end], [entities[2]]
