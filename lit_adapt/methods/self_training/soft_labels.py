"""Conversion of the teachers' predictions to the student's targets.

Distribution alignment follows AdaMatch (Berthelot et al. 2022), but is iterated over the whole unlabelled
sample until it converges. Probabilities are (rows, labels) for `classification`. For `multilabel` they are
(rows, labels, 2), since each label is a distribution over absent and present.
"""

import math
from collections.abc import Sequence

import numpy as np

_ALIGNMENT_ITERATIONS = 30
_MIN_PROBABILITY = 1e-12
_PRIOR_PSEUDOCOUNT = 0.5


def make_soft_labels(
    predictions: np.ndarray,
    teacher_weights: Sequence[float] | np.ndarray,
    task_type: str,
    *,
    gold_targets: np.ndarray | None = None,
    temperature: float = 1.0,
) -> np.ndarray:
    """Return (rows, outputs) targets from the (teachers, rows, outputs) `predictions`.

    Each teacher is aligned to the label distribution of the (rows, labels) indicators `gold_targets`, if
    they are given. The weighted mean is then sharpened by `temperature`, and aligned again. For
    `regression`, the result is the weighted mean alone.
    """
    if task_type == "regression":
        return np.average(predictions, axis=0, weights=teacher_weights)
    probabilities = _to_distributions(predictions.astype(np.float64), task_type)
    if gold_targets is None:
        soft_labels = sharpen_probabilities(
            np.average(probabilities, axis=0, weights=teacher_weights), temperature
        )
    else:
        prior = _normalize_distributions(
            _to_distributions(gold_targets, task_type).sum(axis=0) + _PRIOR_PSEUDOCOUNT
        )
        aligned_probabilities = [align_distribution(teacher, prior) for teacher in probabilities]
        sharpened_probabilities = sharpen_probabilities(
            np.average(aligned_probabilities, axis=0, weights=teacher_weights), temperature
        )
        soft_labels = align_distribution(sharpened_probabilities, prior)
    return soft_labels[..., 1] if task_type == "multilabel" else soft_labels


def align_distribution(probabilities: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return `probabilities` with each label rescaled so that their mean over the rows is `prior`."""
    probabilities = probabilities.clip(min=_MIN_PROBABILITY)
    for _ in range(_ALIGNMENT_ITERATIONS):
        probabilities = _normalize_distributions(probabilities * prior / probabilities.mean(axis=0))
    return probabilities


def sharpen_probabilities(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    """Return `probabilities` to the power 1 / `temperature`, normalised."""
    # Dividing by the maximum keeps a low temperature from underflowing a whole row.
    return _normalize_distributions(
        (probabilities / probabilities.max(axis=-1, keepdims=True)) ** (1 / temperature)
    )


def select_confident_rows(soft_labels: np.ndarray, task_type: str, fraction: float) -> np.ndarray:
    """Return the sorted indices of the most confident `fraction` of `soft_labels`.

    For `classification` the fraction applies to each predicted label, which preserves their distribution.
    For `multilabel`, a row's confidence is that of its least confident label. A regression keeps all rows.
    """
    if task_type == "regression":
        return np.arange(len(soft_labels))
    confidences = _to_distributions(soft_labels, task_type).max(axis=-1)
    if task_type == "multilabel":
        confidences = confidences.min(axis=1)
        groups = soft_labels.max(axis=1) > 0.5  # or rows with no label would displace all others
    else:
        groups = soft_labels.argmax(axis=1)
    ranking = np.argsort(-confidences, kind="stable")
    rankings = [ranking[groups[ranking] == group] for group in np.unique(groups)]
    return np.sort(np.concatenate([rows[: math.ceil(fraction * len(rows))] for rows in rankings]))


def to_dense_targets(targets: np.ndarray, label_count: int) -> np.ndarray:
    """Return the result of `Split.encode_targets` as (rows, outputs) floats, with label ids one-hot."""
    if targets.ndim > 1:
        return targets.astype(np.float64)
    return (targets[:, None] == np.arange(label_count)).astype(np.float64)


def _to_distributions(probabilities: np.ndarray, task_type: str) -> np.ndarray:
    """Return `probabilities` with a distribution on the last axis, as the module docstring describes."""
    return (
        np.stack([1 - probabilities, probabilities], axis=-1) if task_type == "multilabel" else probabilities
    )


def _normalize_distributions(weights: np.ndarray) -> np.ndarray:
    """Return `weights` scaled to sum to 1 on the last axis."""
    return weights / weights.sum(axis=-1, keepdims=True)
