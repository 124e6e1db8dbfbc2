"""Runs the stages of `self_train`. `arguments.py` describes each one's inputs."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from lit_adapt.datasets.corpus import iterate_texts
from lit_adapt.datasets.corpus_views import iterate_unlabelled_rows
from lit_adapt.datasets.fingerprints import sample_bottom_k, to_duplicate_key
from lit_adapt.datasets.split import Split
from lit_adapt.errors import UserError
from lit_adapt.formats.files import read_versioned_json, write_json
from lit_adapt.methods.classification.stages import TrainingExamples
from lit_adapt.methods.self_training.arguments import (
    EnsembleArguments,
    EnsembleEvaluationArguments,
    PseudoLabelArguments,
    StudentArguments,
    StudentFinetuneArguments,
    StudentSampleArguments,
)
from lit_adapt.methods.self_training.soft_labels import (
    make_soft_labels,
    select_confident_rows,
    to_dense_targets,
)
from lit_adapt.methods.self_training.teacher_labels import TeacherLabels
from lit_adapt.metrics.scores import METRICS, compute_label_statistics, predict_targets
from lit_adapt.pipeline.stage import STATISTICS_FILE, Output, StageContext, Summary
from lit_adapt.predictors.loading import load_predictor
from lit_adapt.progress import create_progress_bar

type Row = tuple[str, ...]

_FORMAT = 1
_ROWS_FILE = "rows.json"
_PREDICTIONS_FILE = "predictions.npy"
"""(teachers, rows, outputs) probabilities or numbers."""
_PREDICTION_CHUNK_SIZE = 4096


def run_sampling(context: StageContext, arguments: StudentSampleArguments) -> Summary:
    """Write the sample that `arguments` describes."""
    candidates: Iterable[Row]
    if isinstance(arguments.source, Output):
        candidates = ((text,) for text in iterate_texts(context.get_path(arguments.source)))
    else:
        candidates = iterate_unlabelled_rows(arguments.source, arguments.column_count)
    rows = sample_bottom_k(((_hash_row(row), row) for row in candidates), arguments.max_rows)
    if not rows:
        raise UserError("Every unlabelled row overlaps dev or test. Set task.unlabelled to other text.")
    write_json(context.directory / _ROWS_FILE, {"format": _FORMAT, "rows": rows})
    return {"unlabelled": len(rows)}


def read_sample(stage_directory: Path) -> list[Row]:
    """Return the rows that `run_sampling` wrote to `stage_directory`."""
    return [tuple(row) for row in read_versioned_json(stage_directory / _ROWS_FILE, _FORMAT)["rows"]]


def _hash_row(row: Row) -> int:
    """Return a 64-bit hash that is equal for rows that differ only in case and spacing."""
    key = "\t".join(map(to_duplicate_key, row))
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest())


def run_pseudo_labelling(context: StageContext, arguments: PseudoLabelArguments) -> Summary:
    """Write each teacher's predictions for the sample."""
    rows = read_sample(context.get_path(arguments.sample))
    np.save(context.directory / _PREDICTIONS_FILE, np.stack(list(_predict_rows(context, arguments, rows))))
    return {"teachers": len(arguments.teachers), "rows": len(rows)}


def _predict_rows(
    context: StageContext, arguments: EnsembleArguments, rows: Sequence[Row]
) -> Iterator[np.ndarray]:
    """Yield each teacher's (rows, outputs) probabilities or numbers. Only one teacher is loaded at a time."""
    with create_progress_bar("label", len(arguments.teachers) * len(rows), "texts", delay=2) as progress_bar:
        for teacher in arguments.teachers:
            predictor = load_predictor(context.get_path(teacher), arguments.trainer)
            chunks = []
            for start in range(0, len(rows), _PREDICTION_CHUNK_SIZE):
                chunk = rows[start : start + _PREDICTION_CHUNK_SIZE]
                if predictor.task_type == "regression":
                    chunks.append(np.array(predictor.predict(chunk))[:, None])
                else:
                    chunks.append(predictor.predict_proba(chunk).astype(np.float32))
                progress_bar.update(len(chunk))
            del predictor
            yield np.concatenate(chunks)


def run_ensemble_evaluation(context: StageContext, arguments: EnsembleEvaluationArguments) -> Summary:
    """Write the per-example statistics of the teachers' weighted mean, and return its and their scores."""
    split = arguments.split
    dev = arguments.dev
    metric = METRICS[split.type][arguments.metric]
    rows = [*split.texts, *(dev.texts if dev else ())]
    predictions = np.stack(list(_predict_rows(context, arguments, rows)))
    mean_predictions = np.average(predictions, axis=0, weights=arguments.teacher_weights)

    def compute_statistics(scored_split: Split, outputs: np.ndarray) -> np.ndarray:
        logits = outputs - 0.5 if split.type == "multilabel" else outputs  # only their sign is used
        targets = scored_split.encode_targets(arguments.labels)
        return compute_label_statistics(targets, predict_targets(split.type, logits))

    statistics = compute_statistics(split, mean_predictions[: len(split)])
    np.save(context.directory / STATISTICS_FILE, statistics)
    return {
        "teachers": len(arguments.teachers),
        "teacher_scores": [
            metric(compute_statistics(split, outputs[: len(split)])) for outputs in predictions
        ],
        "ensemble_score": metric(statistics),
        "ensemble_dev_score": metric(compute_statistics(dev, mean_predictions[len(split) :]))
        if dev
        else None,
    }


def run_student_training(context: StageContext, arguments: StudentArguments) -> Summary:
    """Train and save a student on the soft labels, mixed with the labelled rows."""
    train = arguments.train
    rows, targets = _make_pseudo_labelled_examples(context, arguments)
    pseudo_labelled_count = len(rows)
    if train:
        repeat_count = arguments.settings.count_gold_repeats(len(rows), len(train))
        gold_targets = to_dense_targets(train.encode_targets(arguments.labels), len(arguments.labels))
        rows += train.texts * repeat_count
        targets = np.concatenate([targets, *[gold_targets] * repeat_count])
    summary = resolve_name(arguments.settings.training_function)(
        context, arguments, TrainingExamples("student", arguments.task_type, rows, targets)
    )
    return summary | {"pseudo_labelled": pseudo_labelled_count}


def _make_pseudo_labelled_examples(
    context: StageContext, arguments: StudentArguments
) -> tuple[list[Row], np.ndarray]:
    """Return the rows that have no gold label, and their soft labels."""
    settings = arguments.settings
    train = arguments.train
    source = arguments.pseudo_labels
    if isinstance(source, TeacherLabels):
        rows = source.rows
        predictions = source.predictions[None]
        teacher_weights = [1.0]
    else:
        source_arguments = source.stage.arguments
        assert isinstance(source_arguments, PseudoLabelArguments)
        rows = read_sample(context.get_path(source_arguments.sample))
        predictions = np.load(context.get_path(source) / _PREDICTIONS_FILE)
        teacher_weights = source_arguments.teacher_weights
    gold_hashes = set(map(_hash_row, train.texts))
    indices = np.flatnonzero([_hash_row(row) not in gold_hashes for row in rows])
    if not len(indices):
        raise UserError("Every unlabelled row is also a labelled row. Give the teachers other text to label.")
    gold_targets = None
    if settings.balance and train:
        gold_targets = to_dense_targets(train.encode_targets(arguments.labels), len(arguments.labels))
    soft_labels = make_soft_labels(
        predictions[:, indices],
        teacher_weights,
        arguments.task_type,
        gold_targets=gold_targets,
        temperature=settings.temperature,
    )
    confident_indices = select_confident_rows(soft_labels, arguments.task_type, settings.confident_fraction)
    return [rows[index] for index in indices[confident_indices]], soft_labels[confident_indices]


def run_student_finetuning(context: StageContext, arguments: StudentFinetuneArguments) -> Summary:
    """Continue training the student on the labelled rows, and save it."""
    train = arguments.train
    examples = TrainingExamples("train", train.type, train.texts, train.encode_targets(arguments.labels))
    return resolve_name(arguments.settings.training_function)(context, arguments, examples, new_head=False)
