"""Per-label scores, confusion matrices and changed predictions, from a run's prediction files."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lit_adapt.errors import UserError
from lit_adapt.formats.streams import read_lines
from lit_adapt.report.formatting import Matrix, Table
from lit_adapt.report.records import Results

_MAX_LABELS = 30
_MAX_EXAMPLES = 5
_MAX_TEXT_LENGTH = 300
_NON_TEXT_COLUMNS = ("label", "prediction", "confidence")

LabelSet = tuple[str, ...]
"""The sorted labels of one row."""
Predictions = dict[str, list[list[LabelSet]]]
"""Indexed by arm, seed and row."""


def analyze_errors(
    results: Results, prediction_paths: Mapping[str, list[Path]]
) -> tuple[list[Table], list[Matrix]]:
    """Return the tables and confusion matrices of a classification or multi-label task.

    `prediction_paths` has each arm's files, by seed. An arm with a missing or edited file is skipped.
    """
    if results["metric"] is None or results["task"]["type"] not in ("classification", "multilabel"):
        return [], []
    task = results["task"]
    predictions = _read_predictions(prediction_paths, task["rows"].get("test") or task["rows"]["dev"])
    if not predictions:
        return [], []
    first_arm = next(iter(predictions))
    rows_path = prediction_paths[first_arm][0]
    gold = [_to_label_set(row["label"]) for row in _read_rows(rows_path)]
    tables = [_build_label_table(gold, predictions), *_build_change_tables(gold, predictions, rows_path)]
    if task["type"] == "multilabel" or len(task["labels"]) > _MAX_LABELS:
        return tables, []
    arm = str(results["best"]) if results["best"] in predictions else first_arm
    return tables, [_build_confusion_matrix(arm, task["labels"], gold, predictions[arm])]


def _read_predictions(prediction_paths: Mapping[str, list[Path]], row_count: int) -> Predictions:
    predictions = {}
    for arm, paths in prediction_paths.items():
        with suppress(UserError, OSError, ValueError, KeyError):  # exports may be deleted or edited
            runs = [[_to_label_set(row["prediction"]) for row in _read_rows(path)] for path in paths]
            if {len(run) for run in runs} == {row_count}:
                predictions[arm] = runs
    return predictions


def _read_rows(path: Path) -> Iterator[dict[str, Any]]:
    return map(json.loads, read_lines(path))


def _to_label_set(label_or_labels: str | list[str]) -> LabelSet:
    return (label_or_labels,) if isinstance(label_or_labels, str) else tuple(sorted(label_or_labels))


def _build_confusion_matrix(
    arm: str, labels: list[str], gold: list[LabelSet], runs: list[list[LabelSet]]
) -> Matrix:
    pair_counts = Counter(pair for run in runs for pair in zip(gold, run, strict=True))
    counts = [[pair_counts[(label,), (predicted,)] for predicted in labels] for label in labels]
    title = f"Confusion matrix of {arm}: gold labels in rows, predictions in columns"
    if len(runs) > 1:
        title += f", summed over {len(runs)} seeds"
    return Matrix(title, labels, labels, np.array(counts, float), ",.0f")


def _build_label_table(gold: list[LabelSet], predictions: Predictions) -> Table:
    gold_counts = Counter(label for label_set in gold for label in label_set)
    labels = [label for label, _ in gold_counts.most_common(_MAX_LABELS)]

    def compute_f1_percentages(run: list[LabelSet]) -> list[float]:
        predicted_counts = Counter(label for label_set in run for label in label_set)
        true_positives = Counter(
            label
            for expected, predicted in zip(gold, run, strict=True)
            for label in predicted
            if label in expected
        )
        return [
            200 * true_positives[label] / (gold_counts[label] + predicted_counts[label]) for label in labels
        ]

    means = [np.mean(list(map(compute_f1_percentages, runs)), axis=0) for runs in predictions.values()]
    rows = [
        [label, f"{gold_counts[label]:,}", *(f"{score:.1f}" for score in scores)]
        for label, scores in zip(labels, np.transpose(means), strict=True)
    ]
    suffix = f", for the {len(labels)} most frequent" if len(gold_counts) > len(labels) else ""
    return Table(f"F1 by label in %{suffix}", ["label", "rows", *predictions], rows)


def _build_change_tables(gold: list[LabelSet], predictions: Predictions, rows_path: Path) -> Iterator[Table]:
    """Yield, for each arm, the rows that it fixed and those that it broke relative to the first arm.

    A row is correct if it is for a majority of seeds. Rows on which the seeds agree most are listed.
    """
    accuracy = {
        arm: np.mean(
            [[expected == predicted for expected, predicted in zip(gold, run, strict=True)] for run in runs],
            axis=0,
        )
        for arm, runs in predictions.items()
    }
    reference_arm, *other_arms = predictions
    for arm in other_arms:
        for verb, correct_arm, incorrect_arm in (
            ("fixed", arm, reference_arm),
            ("broke", reference_arm, arm),
        ):
            changed_indices = np.flatnonzero((accuracy[correct_arm] > 0.5) & (accuracy[incorrect_arm] < 0.5))
            differences = (accuracy[incorrect_arm] - accuracy[correct_arm])[changed_indices]
            listed_indices = set(changed_indices[np.argsort(differences, kind="stable")[:_MAX_EXAMPLES]])
            rows = [
                [
                    _format_text(row),
                    ", ".join(gold[index]),
                    ", ".join(Counter(run[index] for run in predictions[incorrect_arm]).most_common(1)[0][0]),
                ]
                for index, row in (enumerate(_read_rows(rows_path)) if listed_indices else ())
                if index in listed_indices
            ]
            header = ["text", "label", f"{incorrect_arm} predicted"]
            yield Table(f"Rows that {arm} {verb}: {len(changed_indices):,}", header, rows)


def _format_text(row: dict[str, Any]) -> str:
    cells = (cell for column, cell in row.items() if column not in _NON_TEXT_COLUMNS)
    text = " / ".join(" ".join(str(cell).split()) for cell in cells)
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}..."
