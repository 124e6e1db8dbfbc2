"""Temperature scaling (Guo et al. 2017), multi-label thresholds, and the measurement of calibration.

The calibrated logits are `(logits - offsets) / temperature`. The offsets are the logits of the multi-label
thresholds, so a calibrated probability above 0.5 is still the decision rule. Both are affine, so they can be
folded into a model's final linear layer, where plain transformers and ONNX apply them too.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lit_adapt.metrics.scores import Metric, compute_label_statistics, predict_targets
from lit_adapt.predictors.layout import PredictorMetadata

CALIBRATED_TASK_TYPES = ("classification", "multilabel")
_TEMPERATURE_BOUNDS = (0.02, 50.0)
# The logits of 0.05, 0.10, ... 0.95, nearest to 0.5 first, so that a tie keeps the default threshold.
_CANDIDATE_OFFSETS = np.array(sorted((np.log(step / (20 - step)) for step in range(1, 20)), key=abs))
# With fewer positive or negative dev rows, a label's own threshold overfits, so it uses the shared one.
_MIN_ROWS_FOR_LABEL_THRESHOLD = 20
_BIN_COUNT = 15
_COVERAGES = [step / 10 for step in range(1, 11)]


@dataclass(frozen=True)
class Calibration:
    """An affine map of logits. `offsets` has one value per label, or is None."""

    temperature: float
    offsets: list[float] | None = None

    def apply(self, logits: np.ndarray) -> np.ndarray:
        """Return the calibrated (examples, labels) `logits`."""
        return (logits - np.array(self.offsets or 0, logits.dtype)) / self.temperature

    def invert(self, calibrated_logits: np.ndarray) -> np.ndarray:
        """Return the logits that `apply` maps to `calibrated_logits`."""
        return calibrated_logits * self.temperature + np.array(self.offsets or 0)


def read_unfolded_calibration(metadata: PredictorMetadata) -> Calibration | None:
    """Return the calibration in `metadata`, unless there is none or the model's weights include it."""
    fields = metadata.get("calibration")
    return Calibration(fields["temperature"], fields["offsets"]) if fields and not fields["folded"] else None


def compute_probabilities(task_type: str, logits: np.ndarray) -> np.ndarray:
    """Return the sigmoid of (examples, labels) `logits` for `multilabel`, and otherwise their softmax."""
    from scipy import special  # slow to import, and a cached run never needs it

    return special.expit(logits) if task_type == "multilabel" else special.softmax(logits, axis=1)


def compute_confidences(task_type: str, probabilities: np.ndarray) -> np.ndarray:
    """Return the probability of each predicted label, or for `multilabel` of the least certain decision."""
    if task_type == "multilabel":
        return np.maximum(probabilities, 1 - probabilities).min(axis=1)
    return probabilities.max(axis=1)


def fit_calibration(
    task_type: str, logits: np.ndarray, targets: np.ndarray, threshold_metric: Metric | None = None
) -> Calibration:
    """Return the calibration of the dev split's `logits`, whose gold labels are `targets`.

    With `threshold_metric`, multi-label thresholds are chosen to maximize it.
    """
    logits = logits.astype(float)
    if task_type != "multilabel" or threshold_metric is None:
        return Calibration(_fit_temperature(task_type, logits, targets))
    offsets = _choose_offsets(logits, targets, threshold_metric)
    return Calibration(_fit_temperature(task_type, logits - offsets, targets), offsets.tolist())


def compute_calibration_error(task_type: str, logits: np.ndarray, targets: np.ndarray) -> float:
    """Return the expected calibration error of `logits` against `targets`, over 15 equal-width bins.

    It is that of the predicted label's probability, or for `multilabel` that of every label's decision.
    """
    probabilities = compute_probabilities(task_type, logits.astype(float))
    is_correct = (predict_targets(task_type, logits) == targets).ravel()
    if task_type == "multilabel":
        confidences = np.maximum(probabilities, 1 - probabilities).ravel()
    else:
        confidences = probabilities.max(axis=1)
    bin_indices = np.minimum((confidences * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
    return float(np.abs(np.bincount(bin_indices, is_correct - confidences)).sum() / len(confidences))


def summarize_calibration(task_type: str, logits: np.ndarray, targets: np.ndarray) -> dict[str, Any]:
    """Return the calibration `error` of `logits`, and their `accuracy` at each `coverage`.

    A coverage of 0.3 is the 30% of rows with the highest confidence. A multi-label row is correct only if
    all its labels are.
    """
    confidences = compute_confidences(task_type, compute_probabilities(task_type, logits.astype(float)))
    is_correct = (predict_targets(task_type, logits) == targets).reshape(len(logits), -1).all(axis=1)
    is_correct = is_correct[np.argsort(-confidences, kind="stable")]
    row_counts = [max(1, round(coverage * len(logits))) for coverage in _COVERAGES]
    return {
        "error": compute_calibration_error(task_type, logits, targets),
        "coverage": _COVERAGES,
        "accuracy": [float(is_correct[:row_count].mean()) for row_count in row_counts],
    }


def _fit_temperature(task_type: str, logits: np.ndarray, targets: np.ndarray) -> float:
    """Return the temperature that minimizes the cross-entropy of `logits` against smoothed `targets`.

    The smoothing is Platt's (1999). Without it, a dev split with no error would drive the temperature to 0.
    Its logarithm is then shrunk toward 0, James-Stein fashion, so that the sampling error of a small dev
    split does not degrade a model that is already calibrated.
    """
    from scipy import optimize, special

    if task_type == "multilabel":  # each decision is a two-class problem
        logits = np.column_stack([np.zeros(logits.size), logits.ravel()])
        targets = targets.ravel().astype(int)
    row_count, class_count = logits.shape
    smoothing = 1 / (row_count + 2)
    gold_logits = logits[np.arange(row_count), targets]
    mean_non_gold_logits = (logits.sum(axis=1) - gold_logits) / (class_count - 1)
    mean_target_logit = ((1 - smoothing) * gold_logits + smoothing * mean_non_gold_logits).mean()

    def compute_loss(log_temperature: float) -> float:
        scale = np.exp(-log_temperature)
        return special.logsumexp(scale * logits, axis=1).mean() - scale * mean_target_logit

    minimum = optimize.minimize_scalar(compute_loss, bounds=np.log(_TEMPERATURE_BOUNDS), method="bounded")
    # The likelihood-ratio statistic against a temperature of 1. Sampling error alone makes it 1 on average.
    statistic = 2 * row_count * (compute_loss(0.0) - minimum.fun)
    shrinkage = 1 - 1 / statistic if statistic > 1 else 0.0
    return float(np.exp(shrinkage * minimum.x))


def _choose_offsets(logits: np.ndarray, targets: np.ndarray, metric: Metric) -> np.ndarray:
    """Return each label's threshold as a logit: the best shared one, or a frequent label's own.

    Labels' own thresholds maximize their F1, and are used only if they improve `metric` on `targets`.
    """

    def compute_score(offsets: Any) -> float:
        return metric(compute_label_statistics(targets, logits > offsets))

    shared_offsets = np.full(logits.shape[1], max(_CANDIDATE_OFFSETS, key=compute_score))
    positive_counts = targets.sum(axis=0)
    f1_scores = []
    for offset in _CANDIDATE_OFFSETS:
        is_predicted = logits > offset
        totals = is_predicted.sum(axis=0) + positive_counts
        f1_scores.append(2 * (is_predicted & targets).sum(axis=0) / totals.clip(min=1))
    is_frequent = np.minimum(positive_counts, len(targets) - positive_counts) >= _MIN_ROWS_FOR_LABEL_THRESHOLD
    label_offsets = np.where(is_frequent, _CANDIDATE_OFFSETS[np.argmax(f1_scores, axis=0)], shared_offsets)
    return max(shared_offsets, label_offsets, key=compute_score)
