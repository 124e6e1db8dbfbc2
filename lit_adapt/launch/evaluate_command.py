"""`lit-adapt evaluate`: scores an exported model on labelled data, without a run or a cache."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lit_adapt.config.loader import apply_values, get_section
from lit_adapt.config.schema import Config, TaskConfig
from lit_adapt.datasets.split import Split
from lit_adapt.errors import UserError, abbreviate_text, format_suggestion
from lit_adapt.formats.downloads import resolve_local_path
from lit_adapt.formats.in_memory import open_as_path
from lit_adapt.formats.records import format_location
from lit_adapt.metrics.scores import METRICS, Metric, count_entities
from lit_adapt.pipeline.inputs import read_split_file
from lit_adapt.predictors.base import Predictor
from lit_adapt.predictors.calibration import CALIBRATED_TASK_TYPES, summarize_calibration
from lit_adapt.predictors.evaluation import predict_split
from lit_adapt.predictors.layout import READER_SETTINGS
from lit_adapt.report.formatting import Table
from lit_adapt.report.render import print_lines, print_table
from lit_adapt.report.statistics import resample_scores

_VALID_KEYS = [f"task.{name}" for name in ("text", *READER_SETTINGS)]


def evaluate_predictor(predictor: Predictor, data: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics of `predictor` on `data`, a file or in-memory rows. See `lit_adapt.evaluate`.

    `overrides` are nested `task` settings that change how `data` is read.
    """
    settings = _build_task_settings(predictor, overrides)
    if predictor.text_columns and len(settings.text) != len(predictor.text_columns):
        raise UserError(
            f"The model's text columns are {predictor.text_columns}, but --text or task.text is "
            f"{settings.text}. Name the same number of columns."
        )
    if isinstance(data, str):
        data = resolve_local_path(data, Path(Config.cache_dir), refresh=True)
    with open_as_path(data, "data") as path:
        split = read_split_file(settings, os.fspath(path), "FILE")
    labels = predictor.labels
    if split.type == "ner":
        # An entity of a type that the model cannot predict counts as a miss.
        labels = sorted({*labels, *set().union(*split.class_names)})
    elif split.type in CALIBRATED_TASK_TYPES:
        split = split.align_labels(Split(split.path, [], labels, []))
        _check_labels(split, labels)
    previous_truncated_count = predictor.num_truncated
    _, statistics, logits = predict_split(predictor, split, labels)
    metrics = METRICS[split.type]
    results: dict[str, Any] = {
        "rows": len(split),
        "type": split.type,
        "metrics": {name: metric(statistics) for name, metric in metrics.items()},
        "intervals": {name: _compute_interval(metric, statistics) for name, metric in metrics.items()},
        "truncated": predictor.num_truncated - previous_truncated_count,
    }
    if split.type in (*CALIBRATED_TASK_TYPES, "ner"):
        results["labels"] = _score_labels(split.type, statistics, labels)
    if logits is not None:
        results["calibration"] = summarize_calibration(split.type, logits, split.encode_targets(labels))
    return results


def print_evaluation(results: dict[str, Any]) -> None:
    """Print the tables of `results`, which `evaluate_predictor` returned."""
    metric_rows = []
    for name, score in results["metrics"].items():
        is_percentage = METRICS[results["type"]][name].is_fraction
        values = [score, *results["intervals"][name]]
        formatted_score, low, high = (f"{value:.1%}" if is_percentage else f"{value:.4g}" for value in values)
        metric_rows.append([name, formatted_score, f"{low} to {high}"])
    print_table(Table(f"{results['rows']:,} rows", ["metric", "score", "95% interval"], metric_rows))
    if "labels" in results:
        columns = ["precision", "recall", "f1"]
        label_rows = [
            [label, f"{scores['support']:,}", *(f"{scores[column]:.1%}" for column in columns)]
            for label, scores in results["labels"].items()
        ]
        print_table(Table("By label", ["label", "support", *columns], label_rows))
    if calibration := results.get("calibration"):
        coverages = [f"{coverage:.0%}" for coverage in calibration["coverage"]]
        accuracies = [f"{accuracy:.1%}" for accuracy in calibration["accuracy"]]
        rows = [list(row) for row in zip(coverages, accuracies, strict=True)]
        print_table(Table("The most confident rows", ["coverage", "accuracy"], rows))
        print_lines([f"Expected calibration error: {calibration['error']:.1%}"])
    if results["truncated"]:
        print_lines([f"{results['truncated']:,} texts were truncated, as in training."])


def _build_task_settings(predictor: Predictor, overrides: Mapping[str, Any]) -> TaskConfig:
    """Return the settings with which the training data of `predictor` was read, with `overrides` applied."""
    task_overrides = get_section(overrides.get("task"), "task")
    keys = [key for key in overrides if key != "task"] + [f"task.{key}" for key in task_overrides]
    if invalid_keys := [key for key in keys if key not in _VALID_KEYS]:
        suggestion = format_suggestion(invalid_keys[0], _VALID_KEYS)
        raise UserError(f"evaluate has no setting {invalid_keys[0]}. {suggestion}")
    training_settings = {"type": predictor.task_type, **predictor.metadata.get("task", {})}
    if predictor.text_columns:
        training_settings["text"] = predictor.text_columns
    if "label" in task_overrides:
        training_settings.pop("label_columns", None)  # which would take precedence
    if "label_columns" in task_overrides:
        training_settings.pop("label", None)
    return apply_values(TaskConfig(), training_settings | task_overrides, "task.")


def _check_labels(split: Split, labels: list[str]) -> None:
    """Raise a `UserError` for the first label of `split` that is not among the model's `labels`."""
    valid_labels = set(labels)
    for names, line_number in zip(split.class_names, split.line_numbers, strict=True):
        if unknown_names := sorted(set(names) - valid_labels):
            location = format_location(split.path, line_number)
            raise UserError(
                f"{location}: the model has no label {unknown_names[0][:100]!r}. "
                f"Its labels are {abbreviate_text(', '.join(labels))}. Correct the row, or set task.label=."
            )


def _compute_interval(metric: Metric, statistics: np.ndarray) -> list[float]:
    """Return the 95% percentile bootstrap interval of `metric` over the rows of `statistics`."""
    low, high = np.quantile(resample_scores(metric, [statistics])[0, 1:], [0.025, 0.975]).tolist()
    if low == high and metric.is_fraction:
        # The rule of three: resampling cannot show an outcome that no row exhibits.
        return [max(low - 3 / len(statistics), 0.0), min(high + 3 / len(statistics), 1.0)]
    return [low, high]


def _score_labels(task_type: str, statistics: np.ndarray, labels: list[str]) -> dict[str, dict[str, float]]:
    """Return the precision, recall, F1 and number of gold occurrences of each of `labels`."""
    if task_type == "ner":
        counts = count_entities(statistics)
    elif task_type == "multilabel":
        gold, predicted = np.hsplit(statistics.astype(bool), 2)
        counts = np.array([flags.sum(axis=0) for flags in (gold & predicted, gold, predicted)])
    else:
        gold, predicted = statistics.T
        label_ids = (gold[gold == predicted], gold, predicted)
        counts = np.array([np.bincount(ids, minlength=len(labels)) for ids in label_ids])
    return {
        label: {
            "precision": correct_count / max(predicted_count, 1),
            "recall": correct_count / max(gold_count, 1),
            "f1": 2 * correct_count / max(gold_count + predicted_count, 1),
            "support": int(gold_count),
        }
        for label, (correct_count, gold_count, predicted_count) in zip(labels, counts.T.tolist(), strict=True)
    }
