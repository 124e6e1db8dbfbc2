"""Evaluation of a predictor on a labelled split, and the stage that calibrates and evaluates a learner.

It is a separate stage, so that a changed test file retrains nothing, so that a sweep's unselected trials are
never calibrated, and so that the scores are those of the exported model.
"""

from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lit_adapt.datasets.split import Split
from lit_adapt.formats.cells import Record
from lit_adapt.formats.spans.records import Span
from lit_adapt.formats.writing import write_rows
from lit_adapt.metrics.scores import METRICS, compute_label_statistics
from lit_adapt.metrics.spans import compute_answer_statistics, compute_entity_statistics
from lit_adapt.pipeline.learners import EvaluateArguments
from lit_adapt.pipeline.stage import PREDICTIONS_FILE, STATISTICS_FILE, StageContext, Summary
from lit_adapt.predictors.base import Example, LabelPredictor, Predictor, Row
from lit_adapt.predictors.calibration import (
    CALIBRATED_TASK_TYPES,
    Calibration,
    compute_calibration_error,
    compute_probabilities,
    fit_calibration,
    summarize_calibration,
)
from lit_adapt.predictors.calibration_files import install_calibration
from lit_adapt.predictors.files import predict_records
from lit_adapt.predictors.loading import load_predictor

_DEV_CHUNK_SIZE = 512


class SplitPredictions(NamedTuple):
    """A predictor's output on a labelled split."""

    rows: list[Row]
    """The texts, the gold `label` and the output columns of each row."""
    statistics: np.ndarray
    """The per-example statistics that `metrics.scores.METRICS` take."""
    logits: np.ndarray | None
    """The calibrated (rows, labels) logits, if the predictor has label probabilities."""


def predict_split(predictor: Predictor, split: Split, labels: list[str]) -> SplitPredictions:
    """Predict `split` with `predictor`. `labels` are the label or entity type names of the statistics."""
    logit_chunks = []

    def predict_rows(examples: list[Example]) -> list[Row]:
        if not (isinstance(predictor, LabelPredictor) and split.type in CALIBRATED_TASK_TYPES):
            return predictor.predict_rows(examples)
        logit_chunks.append(predictor.predict_logits(examples))
        return predictor.format_rows(logit_chunks[-1])

    columns = predictor.text_columns or ["text", "text_pair"][: len(split.texts[0])]
    records = (
        Record(line, dict(zip(columns, texts, strict=True), label=_format_label(label, split.type)), texts)
        for line, texts, label in zip(split.line_numbers, split.texts, split.labels, strict=True)
    )
    rows = list(predict_records(predict_rows, records, len(split), columns))
    statistics = _compute_statistics(split, [row["prediction"] for row in rows], labels)
    return SplitPredictions(rows, statistics, np.concatenate(logit_chunks) if logit_chunks else None)


def run_evaluation(context: StageContext, arguments: EvaluateArguments) -> Summary:
    """Calibrate `arguments.model` on `arguments.dev`, if any, and write its predictions for the split."""
    split = arguments.split
    model_directory = context.get_path(arguments.model)
    predictor = load_predictor(model_directory, arguments.trainer)
    calibration = None
    if arguments.dev and isinstance(predictor, LabelPredictor):
        dev_features = context.get_path(arguments.dev_features)
        calibration = _fit_on_dev(predictor, arguments.dev, dev_features, arguments.threshold_metric)
        install_calibration(predictor, calibration, model_directory, context.directory)
    queries = arguments.queries if isinstance(arguments.queries, dict) else None
    predictor.start_evaluation(split, features=context.get_path(arguments.features), queries=queries)
    labels = sorted({*predictor.labels, *(queries or ())}) if split.type == "ner" else predictor.labels
    rows, statistics, logits = predict_split(predictor, split, labels)
    write_rows(context.directory / PREDICTIONS_FILE, rows)
    np.save(context.directory / STATISTICS_FILE, statistics)
    summary = {
        "rows": len(split),
        "truncated": {"scored": predictor.num_truncated},
        "collapsed": all(row["prediction"] == rows[0]["prediction"] for row in rows),
    }
    if logits is not None:
        summary["calibration"] = _describe_calibration(calibration, logits, split, labels)
    return summary | predictor.summarize_evaluation(split)


def _fit_on_dev(
    predictor: LabelPredictor, dev: Split, features_path: Path | None, threshold_metric: str | None
) -> Calibration:
    """Return the calibration of `predictor` on `dev`, with thresholds that maximize `threshold_metric`."""
    predictor.start_evaluation(dev, features=features_path)
    logits = np.concatenate(
        [predictor.predict_logits(chunk) for chunk in batched(dev.texts, _DEV_CHUNK_SIZE)]
    )
    predictor.num_truncated = 0  # the summary counts the scored split only
    # Thresholds are folded into the bias, which a decoder's head lacks.
    lacks_bias = len(predictor.get_output_parameters()) == 1
    metric = METRICS[dev.type][threshold_metric] if threshold_metric and not lacks_bias else None
    return fit_calibration(dev.type, logits, dev.encode_targets(predictor.labels), metric)


def _describe_calibration(
    calibration: Calibration | None, logits: np.ndarray, split: Split, labels: list[str]
) -> dict[str, Any]:
    """Return the `calibration` entry of the stage summary, from the calibrated `logits` of `split`."""
    targets = split.encode_targets(labels)
    summary = summarize_calibration(split.type, logits, targets)
    summary |= {"error_before": None, "temperature": None, "thresholds": None}
    if calibration:
        summary["error_before"] = compute_calibration_error(split.type, calibration.invert(logits), targets)
        summary["temperature"] = calibration.temperature
    if calibration and calibration.offsets:
        thresholds = compute_probabilities(split.type, np.array(calibration.offsets)).round(2).tolist()
        summary["thresholds"] = dict(zip(labels, thresholds, strict=True))
    return summary


def _format_label(label: Any, task_type: str) -> Any:
    if task_type == "ner":
        return [{"start": span.start, "end": span.end, "label": span.label} for span in label]
    return [span.label for span in label] if task_type == "qa" else label


def _compute_statistics(split: Split, predictions: list[Any], labels: list[str]) -> np.ndarray:
    if split.type == "seq2seq":
        from lit_adapt.metrics.generation import compute_text_statistics  # loads torch

        return compute_text_statistics(split.labels, predictions)
    if split.type == "qa":
        return compute_answer_statistics(split.labels, [[Span(0, 0, text)] for text in predictions])
    if split.type == "ner":
        predicted_spans = [
            [Span(span["start"], span["end"], span["label"]) for span in row] for row in predictions
        ]
        return compute_entity_statistics(split.labels, predicted_spans, labels)
    return compute_label_statistics(
        split.encode_targets(labels), replace(split, labels=predictions).encode_targets(labels)
    )
