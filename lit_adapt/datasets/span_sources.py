"""Labelled files of other tasks, read as span records for transfer learning."""

import hashlib
import json
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path

from lit_adapt.datasets.decontamination import NgramIndex
from lit_adapt.errors import UserError
from lit_adapt.formats.spans.files import SpanRow, read_span_inputs, read_span_rows
from lit_adapt.formats.spans.records import (
    Span,
    SpanOptions,
    SpanRecord,
    build_records,
    describe_label,
    filter_located,
)


@dataclass(frozen=True, repr=False)
class SpanSource:
    """The training records of one source file."""

    records: list[SpanRecord]
    num_texts: int
    """The number of rows that `records` were built from."""
    contaminated_text_count: int = 0
    """The number of rows that were removed because they contain evaluation text."""
    queries: Mapping[str, str] = field(default_factory=dict)
    """The description of each entity type. Empty for questions and relations."""

    def merge_types(self) -> list[SpanRecord]:
        """Return one record for each row: its `answer` record, or a `tags` record with all its entities."""
        if self.records[0].kind == "answer":
            return self.records
        return [
            SpanRecord(
                "", text, tuple(span for record in group for span in record.spans), "tags", "", row_index
            )
            for (row_index, text), group in groupby(self.records, attrgetter("row_index", "context"))
        ]

    @cached_property
    def identity(self) -> str:
        """A digest of `records`, for stage keys."""
        digest = hashlib.sha256()
        for record in self.records:
            digest.update(json.dumps(record).encode())
            # Stages stored before NFC normalization trained on unnormalized text, and must not be reused.
            if not unicodedata.is_normalized("NFC", f"{record.query} {record.context}"):
                digest.update(b"NFC")
        return digest.hexdigest()


def read_span_source(
    path: Path,
    descriptions: Mapping[str, str],
    exclusions: NgramIndex | None,
    max_rows: int | None,
    options: SpanOptions | None = None,
) -> SpanSource:
    """Read a pseudo-random sample of at most `max_rows` rows of `path` that do not match `exclusions`.

    `descriptions` override the file's own descriptions of its types. Raise UserError if no span remains.
    """
    all_rows = [row for row in read_span_rows(path, options) if not row.spans or row.spans[0].has_offsets]
    if not all_rows:
        raise UserError(f"No answer in {path} occurs in its context. Give a file with extractive answers.")
    rows = _remove_leaks(path, all_rows, exclusions)
    leak_count = len(all_rows) - len(rows)
    if max_rows and max_rows < len(rows):
        rows = sorted(rows, key=lambda row: _hash_texts(*row.texts))[:max_rows]
    if not (labels := sorted({span.label for row in rows for span in row.spans})):
        raise UserError(f"The rows sampled from {path} have no spans. Give a labelled file.")
    file_queries = dict(pair for row in rows for pair in row.queries)
    queries = {
        label: descriptions.get(label) or file_queries.get(label) or describe_label(label)
        for label in (() if rows[0].type == "qa" else labels)
    }
    if rows[0].type == "relation":
        return SpanSource(_build_relation_records(rows, all_rows, queries), len(rows), leak_count)
    records = build_records([row.texts for row in rows], [row.spans for row in rows], queries)
    return SpanSource(filter_located(records), len(rows), leak_count, queries)


def read_unlabelled_questions(
    path: Path, columns: Sequence[str], exclusions: NgramIndex | None, max_rows: int | None
) -> SpanSource:
    """Read the first `max_rows` questions of `path`, without answers or contexts that match `exclusions`.

    `columns` are those of the question and the context.
    """
    inputs = islice(read_span_inputs(path, columns, "task.unlabelled=, which must hold questions"), max_rows)
    all_rows = [SpanRow(line, "qa", texts, ()) for line, _, texts in inputs]
    rows = _remove_leaks(path, all_rows, exclusions)
    return SpanSource(
        build_records([row.texts for row in rows], None, None), len(rows), len(all_rows) - len(rows)
    )


def _remove_leaks(path: Path, rows: list[SpanRow], exclusions: NgramIndex | None) -> list[SpanRow]:
    """Return the `rows` of `path` whose text has no match in `exclusions`, or raise if none remains."""
    texts = list(dict.fromkeys(row.texts[-1] for row in rows))
    leaked_texts = {texts[match.text_index] for match in exclusions.find_matches(texts)} if exclusions else ()
    if not (retained := [row for row in rows if row.texts[-1] not in leaked_texts]):
        raise UserError(f"Every row of {path} is also in dev, test or domain.exclude. Give another file.")
    return retained


def _hash_texts(*texts: str) -> bytes:
    return hashlib.sha256(json.dumps(texts).encode()).digest()


def _build_relation_records(
    rows: list[SpanRow], all_rows: list[SpanRow], queries: Mapping[str, str]
) -> list[SpanRecord]:
    """Return a record for each relation of each head entity in `rows`, and one for a relation it lacks."""
    tails: dict[tuple[str, ...], list[Span]] = defaultdict(list)
    for row in all_rows:  # the sample `rows` may contain only one of an entity's rows
        tails[row.texts] += row.spans
    records = []
    for row_index, (head, text) in enumerate(dict.fromkeys(row.texts for row in rows)):
        positives = sorted({span.label for span in tails[head, text]} & queries.keys())
        negatives = sorted(queries.keys() - positives, key=lambda label: _hash_texts(label, head, text))
        for label in positives + negatives[:1]:
            spans = tuple(sorted({span for span in tails[head, text] if span.label == label}))
            records.append(SpanRecord(f"{queries[label]}: {head}", text, spans, "mentions", label, row_index))
    return records
