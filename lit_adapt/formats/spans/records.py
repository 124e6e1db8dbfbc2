"""The span and the span record, which represent entities, relations and answers alike."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

Range = tuple[int, int]
"""A start offset and an exclusive end offset."""

_ABBREVIATIONS = {"per": "person", "org": "organisation", "loc": "location", "misc": "miscellaneous"}


class Span(NamedTuple):
    """A character range of a text, with the end excluded. An answer's `label` is its text."""

    start: int
    end: int
    label: str = ""
    confidence: float = 1.0

    @property
    def has_offsets(self) -> bool:
        """False for a reference answer that is not in its context, which is scored but not trained on."""
        return self.start < self.end


class SpanOptions(NamedTuple):
    """The `text`, `label`, `offsets` and `tags` settings with which a span file is read."""

    text: Sequence[str] = ("text",)
    label: str = "entities"
    offsets: str | None = None
    tags: Sequence[str] = ()
    section: str = "task"
    """The prefix of the settings' keys, for error messages."""


class SpanRecord(NamedTuple):
    """A `query`, a `context`, and the `spans` of the context that the query asks for."""

    query: str
    context: str
    spans: tuple[Span, ...] = ()
    kind: Literal["tags", "mentions", "answer"] = "mentions"
    """The target: all spans with their labels, all spans that match `query`, or at most one span."""
    label: str = ""
    """The entity type or relation of `mentions`."""
    row_index: int = 0
    """The index of the source row. A row has one `mentions` record for each queried type."""

    def get_texts(self) -> tuple[str, ...]:
        """Return the cells of the source row: a question and its context, or else the context alone."""
        return (self.query, self.context) if self.kind == "answer" else (self.context,)


def describe_label(label: str) -> str:
    """Return `label` as words: `ProgramLanguage` and `program_language` give `program language`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_\-]+", " ", label).split()
    words = [
        _ABBREVIATIONS.get(word.lower(), word if len(word) <= 4 and word.isupper() else word.lower())
        for word in words
    ]
    return " ".join(words) or label


def build_records(
    texts: Sequence[Sequence[str]],
    gold_spans: Sequence[Sequence[Span]] | None,
    queries: Mapping[str, str] | None,
) -> list[SpanRecord]:
    """Return the records of the rows `texts`, with their `gold_spans` if they are labelled.

    A (question, context) row gives an `answer` record. A single text gives a `tags` record if `queries` is
    None, and otherwise a `mentions` record for each type in `queries`.
    """
    records = []
    for row_index, (row, spans) in enumerate(zip(texts, gold_spans or [()] * len(texts), strict=True)):
        if len(row) == 2:
            records.append(SpanRecord(row[0], row[1], tuple(spans), "answer", row_index=row_index))
        elif queries is None:
            records.append(SpanRecord("", row[0], tuple(spans), "tags", row_index=row_index))
        else:
            for label, query in queries.items():
                mentions = tuple(span for span in spans if span.label == label)
                records.append(SpanRecord(query, row[0], mentions, "mentions", label, row_index))
    return records


def filter_located(records: Iterable[SpanRecord]) -> list[SpanRecord]:
    """Return `records` without spans that have no offsets, omitting those that have only such spans."""
    return [
        record._replace(spans=spans)
        for record in records
        if (spans := tuple(span for span in record.spans if span.has_offsets)) or not record.spans
    ]


def remove_overlaps(ranked_spans: Iterable[Span]) -> list[Span]:
    """Return the `ranked_spans`, in order, that overlap no retained span of a higher rank."""
    retained_spans = []
    covered_offsets = set[int]()
    for span in ranked_spans:
        if covered_offsets.isdisjoint(offsets := range(span.start, span.end)):
            retained_spans.append(span)
            covered_offsets.update(offsets)
    return retained_spans


def find_nested_spans(spans: Iterable[Span]) -> list[Span]:
    """Return the `spans` that are contained in another one."""
    nested_spans = []
    max_end = 0
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if span.end <= max_end:
            nested_spans.append(span)
        max_end = max(max_end, span.end)
    return nested_spans


def has_overlaps(records: Iterable[SpanRecord]) -> bool:
    """Return whether two entities of one row of `records` overlap."""
    spans_by_row: dict[int, list[Span]] = {}
    for record in records:
        if record.kind != "answer":
            spans_by_row.setdefault(record.row_index, []).extend(record.spans)
    return any(len(remove_overlaps(spans)) < len(spans) for spans in spans_by_row.values())
