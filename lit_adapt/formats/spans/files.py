"""Files of entities, questions or relations. The format is detected from the content."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lit_adapt.errors import UserError
from lit_adapt.formats.annotations import get_label_studio_results, skip_rejected
from lit_adapt.formats.cells import Record
from lit_adapt.formats.choices import read_choice_inputs
from lit_adapt.formats.records import detect_format, format_location, read_records
from lit_adapt.formats.spans.conll import Sentence, select_tags
from lit_adapt.formats.spans.conll_layout import TOKEN_LIST_KEYS
from lit_adapt.formats.spans.entity_rows import Entities, parse_entities, parse_text, select_entity_key
from lit_adapt.formats.spans.fields import find_key, parse_label
from lit_adapt.formats.spans.offsets import detect_offset_mismatch, resolve_mentions
from lit_adapt.formats.spans.query_rows import (
    get_question_texts,
    is_question,
    is_relation,
    parse_answers,
    parse_mrc_row,
    parse_relation,
)
from lit_adapt.formats.spans.raw_rows import (
    LocationFormatter,
    add_location,
    format_object_location,
    is_squad,
    open_sentences,
    read_first_row,
    read_span_objects,
    read_squad_contexts,
    select_columns,
)
from lit_adapt.formats.spans.records import Span, SpanOptions
from lit_adapt.formats.spans.tags import decode_spans, detect_notation, parse_tag
from lit_adapt.formats.streams import read_lines
from lit_adapt.formats.text_files import read_directory


class SpanRow(NamedTuple):
    """One labelled row of a span file."""

    line: int
    """As in `Record`. In a SQuAD file, the question's 1-based index."""
    type: str
    """`ner`, `qa` or `relation`."""
    texts: tuple[str, ...]
    """The text, after the question or the relation's head entity if there is one."""
    spans: tuple[Span, ...]
    queries: tuple[tuple[str, str], ...] = ()
    """Types with their descriptions, if the file has them."""


def read_span_rows(path: Path, options: SpanOptions | None = None) -> list[SpanRow]:
    """Return the labelled rows of `path`, which are all of one type."""
    options = options or SpanOptions()
    if (sentences := open_sentences(path, options.text, is_labelled=True)) is not None:
        rows = _parse_sentences(path, list(sentences), options)
    else:
        rows = _parse_objects(path, options)
    if not rows:
        raise UserError(f"{path} is empty: it has no labelled rows. Give a file with texts and their spans.")
    return _merge_queries(rows) if rows[0].queries else rows


def _parse_sentences(path: Path, sentences: list[Sentence], options: SpanOptions) -> list[SpanRow]:
    """Return the `sentences` of the token-per-line file `path` as entity rows."""
    if not sentences:
        return []
    format_row_location = partial(format_location, path)
    rows = []
    columns = select_tags(path, sentences, options.label, f"{options.section}.label")
    notation = detect_notation(options.tags or {tag for tags in columns for tag in tags})
    for sentence, raw_tags in zip(sentences, columns, strict=True):
        tags = []
        for line_number, raw_tag in zip(sentence.line_numbers, raw_tags, strict=True):
            if (tag := parse_tag(raw_tag, notation)) is None:
                with add_location(format_row_location, line_number):
                    name = parse_label(
                        int(raw_tag) if raw_tag.isdecimal() else raw_tag,
                        options.tags,
                        f"{options.section}.tags",
                    )
                    tag = _require_tag(name, notation)
            tags.append(tag)
        with add_location(format_row_location, sentence.line_numbers[0]):
            spans = decode_spans(sentence.text, sentence.token_ranges, tags)
        rows.append(SpanRow(sentence.line_numbers[0], "ner", (sentence.text,), tuple(spans)))
    return rows


def _require_tag(raw_tag: str, notation: str | None) -> str:
    """Return `parse_tag(raw_tag, notation)`. Raise ValueError if `raw_tag` is not a tag."""
    if (tag := parse_tag(raw_tag, notation)) is None:
        raise ValueError(f"{raw_tag[:40]!r} is not O or a tag written like {notation or 'B-PER'}. Correct it")
    return tag


def _parse_objects(path: Path, options: SpanOptions) -> list[SpanRow]:
    """Return the rows of `path`, in any format but token-per-line, without those that were rejected."""
    format_row_location = partial(format_object_location, path)
    objects = list(skip_rejected(read_span_objects(path, options.text), [*options.text, options.label]))
    rows = []
    entity_objects = []
    for line_number, cells in objects:
        with add_location(format_row_location, line_number):
            if (results := get_label_studio_results(cells)) is not None:
                spans = [result for result in results if "start" in result.get("value", ())]
                cells = cells["data"] | {options.label: spans}
            if row := _parse_query_object(line_number, cells, options):
                rows.append(row)
            else:
                entity_objects.append((line_number, cells))
    rows = sorted(
        rows + _parse_entity_objects(entity_objects, options, format_row_location),
        key=lambda row: row.line,
    )
    if mismatched_row := next((row for row in rows if row.type != rows[0].type), None):
        raise UserError(
            f"{format_row_location(mismatched_row.line)}: it is a {mismatched_row.type} row, and the first "
            f"is {rows[0].type}. Use one file for each task type."
        )
    return rows


def _parse_query_object(line_number: int, cells: dict[str, Any], options: SpanOptions) -> SpanRow | None:
    """Return the row if it is a question, a relation or an MRC-NER query."""
    if "start_position" in cells and "end_position" in cells and len(options.text) == 1:
        context, label, query, spans = parse_mrc_row(cells)
        return SpanRow(line_number, "ner", (context,), tuple(spans), ((label, query),))
    if is_question(cells, options.text):
        question, context = get_question_texts(cells, options.text)
        return SpanRow(line_number, "qa", (question, context), tuple(parse_answers(cells, context, options)))
    if is_relation(cells):
        text, head_entity, spans = parse_relation(cells)
        return SpanRow(line_number, "relation", (head_entity, text), tuple(spans))
    return None


def _parse_entity_objects(
    objects: list[tuple[int, dict[str, Any]]], options: SpanOptions, format_row_location: LocationFormatter
) -> list[SpanRow]:
    """Return the rows of `objects`. All share one key, tag notation and offset convention."""
    if not objects:
        return []
    with add_location(format_row_location, objects[0][0]):
        key = select_entity_key([cells for _, cells in objects], options)
    parsed_rows: list[Entities] = []
    for line_number, cells in objects:
        with add_location(format_row_location, line_number):
            parsed_rows.append(parse_entities(cells, key, options))
    setting = f"{options.section}.offsets"
    mentions_without_text = [
        (row.text, [mention for mention in row.mentions if mention.text is None and row.token_ranges is None])
        for row in parsed_rows
    ]
    if options.offsets is None and (mismatch := detect_offset_mismatch(mentions_without_text, setting)):
        raise UserError(f"{format_row_location(objects[mismatch[0]][0])}: {mismatch[1]}.")
    notation = detect_notation({tag for row in parsed_rows for tag in row.tags})
    rows = []
    for (line_number, _), (text, token_ranges, tags, mentions) in zip(objects, parsed_rows, strict=True):
        with add_location(format_row_location, line_number):
            spans = decode_spans(text, token_ranges or [], [_require_tag(tag, notation) for tag in tags])
            spans += resolve_mentions(text, mentions, options.offsets, setting, token_ranges)
        rows.append(SpanRow(line_number, "ner", (text,), tuple(sorted(set(spans)))))
    return rows


def _merge_queries(rows: list[SpanRow]) -> list[SpanRow]:
    """Return one row for each sentence, which the MRC-NER format repeats for each type."""
    groups: dict[tuple[str, ...], list[SpanRow]] = {}
    for row in rows:
        groups.setdefault(row.texts, []).append(row)
    merged_rows = []
    for group in groups.values():
        spans = {span for row in group for span in row.spans}
        queries = [type_and_query for row in group for type_and_query in row.queries]
        merged_rows.append(group[0]._replace(spans=tuple(sorted(spans)), queries=tuple(queries)))
    return merged_rows


def read_span_inputs(path: Path, columns: Sequence[str], setting: str) -> Iterator[Record]:
    """Yield records as `read_records` does, and also from token-per-line, SQuAD and `tokens` files."""
    if path.is_dir() and len(columns) == 1:
        yield from read_directory(path, labelled=False, preserve_whitespace=True)
    elif len(columns) == 1 and (sentences := open_sentences(path, columns)) is not None:
        yield from (
            Record(sentence.line_numbers[0], {"text": sentence.text}, (sentence.text,))
            for sentence in sentences
        )
    elif detect_format(path) in ("json", "arrow") or _has_token_column(path, columns):
        for line_number, cells in read_span_objects(path, columns):
            with add_location(partial(format_object_location, path), line_number):
                is_label_studio_task = isinstance(cells.get("data"), dict)
                fields = cells["data"] if is_label_studio_task else cells
                if len(columns) == 2:
                    texts: tuple[str, ...] = get_question_texts(fields, columns)
                else:
                    text, _, is_joined = parse_text(fields, columns[0])
                    texts = (text,)
                    cells = {"text": text} | cells if is_joined else cells
            yield Record(line_number, cells, texts)
    else:
        yield from read_records(path, columns, setting)


def _has_token_column(path: Path, columns: Sequence[str]) -> bool:
    """Return whether `path` is a table whose text column has an alternative name, such as `tokens`."""
    if len(columns) != 1 or detect_format(path, columns) not in ("delimited", "workbook"):
        return False
    return select_columns(path, columns)[0] in (*TOKEN_LIST_KEYS, "sentence")


def read_span_texts(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, str]] | None:
    """Return the numbered texts of a token-per-line, SQuAD or `tokens` file, or else None."""
    if (sentences := open_sentences(path, columns)) is not None:
        return ((sentence.line_numbers[0], sentence.text) for sentence in sentences if sentence.text)
    first_row = read_first_row(path)
    if is_squad(first_row):
        return enumerate(read_squad_contexts(path), start=1)
    if _has_token_lists(path, first_row, columns):
        return ((record[0], record.values[0]) for record in read_span_inputs(path, ["text"], ""))
    return None


def _has_token_lists(path: Path, first_row: dict[str, Any], columns: Sequence[str]) -> bool:
    """Return whether `path` has lists of tokens and no other text column. A table has no `first_row`."""
    if token_key := find_key(first_row, *TOKEN_LIST_KEYS):
        text_key = find_key(first_row, *columns or ["text"])
        return isinstance(first_row[token_key], list) and text_key in (None, token_key)
    if detect_format(path) != "delimited" or list(columns) not in ([], ["text"], ["tokens"]):
        return False
    if "tokens" not in next(read_lines(path), "") or select_columns(path, ["text"]) != ["tokens"]:
        return False
    return next(read_records(path, ["tokens"], "")).values[0].startswith("[")


def get_input_reader(task_type: str | None) -> Callable[[Path, Sequence[str], str], Iterator[Record]]:
    """Return the function that reads the prediction inputs of a `task_type` model."""
    if task_type == "multiple_choice":
        return read_choice_inputs
    return read_span_inputs if task_type in ("ner", "qa") else read_records
