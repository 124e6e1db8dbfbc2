"""Reads `teacher_labels`: texts with the labels or probabilities of a model outside the run."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lit_adapt.config.schema import TaskConfig
from lit_adapt.datasets.corpus import Corpus, normalize_text
from lit_adapt.datasets.corpus_views import iterate_unlabelled_rows
from lit_adapt.datasets.split import Split
from lit_adapt.datasets.split_files import read_split
from lit_adapt.datasets.targets import canonicalize_label
from lit_adapt.errors import UserError, format_suggestion
from lit_adapt.formats.cells import find_columns, parse_list_cell
from lit_adapt.formats.files import require_path
from lit_adapt.formats.label_sets import normalize_label
from lit_adapt.formats.records import detect_format, format_location, read_records
from lit_adapt.methods.self_training.soft_labels import to_dense_targets
from lit_adapt.pipeline.chain import Planner
from lit_adapt.pipeline.debugging import MAX_DEBUG_TEXTS

_PROBABILITIES_COLUMN = "probabilities"
_PREDICTION_COLUMN = "prediction"
_LABEL_COLUMN_PREFIXES = ("probability_", "")
_MAX_PROBABILITY_SUM = 1.05  # above 1 to allow for rounding


@dataclass(frozen=True, repr=False)
class TeacherLabels:
    """Rows of texts, and an external model's (rows, outputs) probabilities or numbers for them."""

    rows: list[tuple[str, ...]]
    predictions: np.ndarray

    @cached_property
    def identity(self) -> str:
        """A digest of the content, which does not depend on the file's name or format."""
        return hashlib.sha256(json.dumps(self.rows).encode() + self.predictions.tobytes()).hexdigest()


def load_teacher_labels(planner: Planner, step: str) -> TeacherLabels:
    """Return the `teacher_labels` of `step`, without the rows that overlap evaluation text."""
    # The planner's corpora are its cache across seeds, and the report counts the removed texts in them.
    corpus = planner.read_corpus(step, _read_teacher_corpus)
    assert isinstance(corpus, _TeacherCorpus)
    if not corpus.clean_labels.rows:
        raise UserError(
            f"Every row of steps.{step}.teacher_labels overlaps dev, test or domain.exclude, which never get "
            "a pseudo-label. Label other text."
        )
    return corpus.clean_labels


@dataclass(frozen=True, repr=False, kw_only=True)
class _TeacherCorpus(Corpus):
    """The cells of `labels.rows`, and their overlaps with evaluation text."""

    labels: TeacherLabels

    @cached_property
    def clean_labels(self) -> TeacherLabels:
        # A row from which only a span was removed is dropped too, since its label was for the whole text.
        clean_rows = set(iterate_unlabelled_rows(self, len(self.labels.rows[0])))
        indices = [index for index, row in enumerate(self.labels.rows) if row in clean_rows]
        return TeacherLabels([self.labels.rows[index] for index in indices], self.labels.predictions[indices])


def _read_teacher_corpus(planner: Planner, step: str) -> Corpus:
    """Return the `teacher_labels` of `step` as a corpus, with their matches with evaluation text."""
    path = require_path(planner.config.steps[step].teacher_labels, f"steps.{step}.teacher_labels")
    labels = read_teacher_labels(path, planner.config.task, planner.get_task(step).labels)
    if planner.config.debug:
        labels = TeacherLabels(labels.rows[:MAX_DEBUG_TEXTS], labels.predictions[:MAX_DEBUG_TEXTS])
    corpus = planner.inputs.make_corpus(step, [text for row in labels.rows for text in row])
    return _TeacherCorpus(corpus.texts, matches=corpus.matches, labels=labels)


def read_teacher_labels(path: Path, task: TaskConfig, labels: Sequence[str]) -> TeacherLabels:
    """Read the columns `task.text` of `path`, and its predictions for `labels`.

    The predictions are the first of these that the file has: a column `probabilities` of objects; a column of
    probabilities per label; a column `prediction`; the label columns of the task's own files.
    """
    if detect_format(path, task.text) == "plain":
        raise UserError(f"teacher_labels: {path} is plain text, which has no labels. Give a table or JSON.")
    if (first_record := next(iter(read_records(path, task.text, "task.text=")), None)) is None:
        raise UserError(f"teacher_labels: {path} is empty. Give a file with texts and labels.")
    column_names = list(first_record.cells)
    if task.type != "regression":
        if indices := find_columns(_PROBABILITIES_COLUMN, column_names):
            return _read_probabilities(path, task, labels, column_names[indices[0]])
        for prefix in _LABEL_COLUMN_PREFIXES:
            matches = [find_columns(prefix + label, column_names) for label in labels]
            columns = [column_names[indices[0]] for indices in matches if indices]
            # A file without a header has the column names 0, 1, ..., and these may be labels too.
            if len(columns) == len(labels) and not {*columns} & {*task.text, task.label, *task.label_columns}:
                return _read_probabilities(path, task, labels, dict(zip(labels, columns, strict=True)))
    has_predictions = bool(find_columns(_PREDICTION_COLUMN, column_names))
    split = read_split(
        path,
        task.text,
        _PREDICTION_COLUMN if has_predictions else task.label,
        task.type,
        label_columns=() if has_predictions else task.label_columns,
        separator=task.separator,
        declared_labels=task.labels,
    )
    rows = [tuple(map(normalize_text, row)) for row in split.texts]
    return TeacherLabels(rows, _encode_labels(split, labels))


def _encode_labels(split: Split, labels: Sequence[str]) -> np.ndarray:
    """Return the labels of `split` as one-hot rows over `labels`, or a regression's numbers."""
    if split.type == "regression":
        return to_dense_targets(split.encode_targets(labels), 1)
    label_ids = _index_labels(labels)
    indicators = np.zeros((len(split), len(labels)))
    for row_index, (names, line_number) in enumerate(zip(split.class_names, split.line_numbers, strict=True)):
        try:
            indicators[row_index, [_get_label_id(name, label_ids) for name in names]] = 1
        except ValueError as error:
            raise UserError(f"{format_location(split.path, line_number)}: {error}") from None
    return indicators


def _read_probabilities(
    path: Path, task: TaskConfig, labels: Sequence[str], columns: str | Mapping[str, str]
) -> TeacherLabels:
    """Read the probabilities of `labels` from `columns`: one column of objects, or a column per label."""
    label_ids = _index_labels(labels)
    rows = []
    predictions = []
    for line_number, cells, texts in read_records(path, task.text, "task.text="):
        if isinstance(columns, str):
            raw_probabilities = cells.get(columns)
        else:
            raw_probabilities = {label: cells.get(column) for label, column in columns.items()}
        try:
            predictions.append(_parse_probabilities(raw_probabilities, label_ids, task.type))
        except ValueError as error:
            raise UserError(f"{format_location(path, line_number)}: {error}") from None
        rows.append(tuple(map(normalize_text, texts)))
    return TeacherLabels(rows, np.array(predictions))


def _parse_probabilities(raw_probabilities: Any, label_ids: Mapping[str, int], task_type: str) -> np.ndarray:
    """Return the probability of each label from the object `raw_probabilities`. Omitted labels get 0."""
    raw_probabilities = (
        parse_list_cell(raw_probabilities) if isinstance(raw_probabilities, str) else raw_probabilities
    )
    if not isinstance(raw_probabilities, Mapping):
        raise ValueError('the probabilities must name their labels, as in {"yes": 0.9, "no": 0.1}.')
    probabilities = np.zeros(len(label_ids))
    for name, cell in raw_probabilities.items():
        try:
            probability = float(cell)
        except (TypeError, ValueError):
            probability = np.nan
        if not 0 <= probability <= 1:
            raise ValueError(f"the probability of {name!r} must be from 0 to 1, got {str(cell)[:40]!r}.")
        probabilities[_get_label_id(str(name), label_ids)] = probability
    if task_type == "multilabel":
        return probabilities
    if not 0 < (probability_sum := probabilities.sum()) <= _MAX_PROBABILITY_SUM:
        raise ValueError(
            f"the probabilities sum to {probability_sum:.3g}. For classification they must sum to 1."
        )
    return probabilities / probability_sum


def _index_labels(labels: Sequence[str]) -> dict[str, int]:
    """Return each label's id by its canonical name."""
    return {canonicalize_label(label): label_id for label_id, label in enumerate(labels)}


def _get_label_id(name: str, label_ids: Mapping[str, int]) -> int:
    """Return the id of the label `name`, or raise a `ValueError` if it is not in `label_ids`."""
    if (label_id := label_ids.get(canonicalize_label(normalize_label(name)))) is None:
        raise ValueError(f"{name[:100]!r} is not a label of the task. {format_suggestion(name, label_ids)}")
    return label_id
