"""The metrics of each task type, cheap enough to compute on thousands of bootstrap resamples.

A metric is a function of per-example statistics, shaped (examples, columns), and of example weights, shaped
(resamples, examples). For labels and numbers, the columns are the gold target and then the predicted one.
For generated text and for spans, they are the counts of `metrics.generation` and `metrics.spans`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

TEXT_MEAN_METRICS = ("rouge1", "rouge2", "rougeL", "exact_match")
"""The first columns of a generated text's statistics. BLEU's counts follow."""

_CountFunction = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Returns each label's true positives, and its gold plus predicted count, both shaped (resamples, labels)."""


@dataclass(frozen=True)
class Metric:
    """A score of per-example statistics."""

    compute_batch: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """Maps statistics and (resamples, examples) weights to one score per resample."""
    higher_is_better: bool = True
    """False for an error, which is in the label's units."""
    is_fraction: bool = True
    """Whether the score lies between 0 and 1."""

    def __call__(self, statistics: np.ndarray, weights: np.ndarray | None = None) -> float:
        """Return the score of `statistics`, in which each example counts `weights` times, by default once."""
        weights = np.ones(len(statistics)) if weights is None else weights
        return float(self.compute_batch(statistics, weights[None])[0])

    def get_signed_score(self, score: float) -> float:
        """Return `score` with the sign that makes a higher value better."""
        return score if self.higher_is_better else -score


def predict_targets(task_type: str, logits: np.ndarray) -> np.ndarray:
    """Convert (examples, outputs) `logits` to targets in the encoding of `Split.encode_targets`."""
    if task_type in ("classification", "multiple_choice"):
        return logits.argmax(axis=1)
    return logits > 0 if task_type == "multilabel" else logits


def compute_label_statistics(gold: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the per-example statistics of the targets `gold` and `predicted`."""
    return np.column_stack([gold, predicted])


def count_entities(statistics: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the correct, gold and predicted entity counts of span `statistics`, shaped (3, types).

    With (resamples, examples) `weights`, the result is shaped (3, resamples, types).
    """
    totals = statistics.sum(axis=0) if weights is None else _sum_weighted(statistics, weights)
    return np.stack(np.split(totals[..., 2:], 3, axis=-1))


def _sum_weighted(statistics: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the sum of `statistics` over examples for each resample in `weights`."""
    return weights.astype(float) @ statistics.astype(float)  # an integer product would not use BLAS


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, or 0 where `denominator` is 0."""
    return np.divide(numerator, denominator, out=np.zeros(numerator.shape), where=denominator > 0)


def _count_classes(statistics: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    gold, predicted = statistics.T
    class_count = statistics.max() + 1

    def count_by_class(class_ids: np.ndarray, resamples: np.ndarray) -> np.ndarray:
        # One-hot rows would allow a matrix product, but would need examples x classes of memory.
        return np.array([np.bincount(class_ids, resample, class_count) for resample in resamples])

    true_positives = count_by_class(gold, weights * (gold == predicted))
    return true_positives, count_by_class(gold, weights) + count_by_class(predicted, weights)


def _count_label_sets(statistics: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    gold, predicted = np.hsplit(statistics.astype(np.int8), 2)
    return _sum_weighted(gold * predicted, weights), _sum_weighted(gold + predicted, weights)


def _count_entity_types(statistics: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    correct, gold, predicted = count_entities(statistics, weights)
    return correct, gold + predicted


def _compute_macro_f1(
    count_labels: _CountFunction, statistics: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the mean F1 of the labels that occur as gold or as a prediction."""
    true_positives, totals = count_labels(statistics, weights)
    return _divide_or_zero(_divide_or_zero(2 * true_positives, totals).sum(axis=1), (totals > 0).sum(axis=1))


def _compute_micro_f1(
    count_labels: _CountFunction, statistics: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    true_positives, totals = count_labels(statistics, weights)
    return _divide_or_zero(2 * true_positives.sum(axis=1), totals.sum(axis=1))


def _compute_accuracy(statistics: np.ndarray, weights: np.ndarray) -> np.ndarray:
    gold, predicted = np.hsplit(statistics, 2)
    return _divide_or_zero(_sum_weighted((gold == predicted).all(axis=1), weights), weights.sum(axis=1))


def _compute_entity_precision(statistics: np.ndarray, weights: np.ndarray) -> np.ndarray:
    correct, _, predicted = count_entities(statistics, weights).sum(axis=-1)
    return _divide_or_zero(correct, predicted)


def _compute_entity_recall(statistics: np.ndarray, weights: np.ndarray) -> np.ndarray:
    correct, gold, _ = count_entities(statistics, weights).sum(axis=-1)
    return _divide_or_zero(correct, gold)


def _compute_nested_recall(statistics: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the recall of nested entities, whose gold and correct counts are the first two columns."""
    gold, correct = _sum_weighted(statistics[:, :2], weights).T
    return _divide_or_zero(correct, gold)


def _compute_correlation(
    statistics: np.ndarray, weights: np.ndarray, *, use_ranks: bool = False
) -> np.ndarray:
    """Return Pearson's correlation, or with `use_ranks` Spearman's. It is 0 if either column is constant."""
    from scipy import stats

    def correlate_columns(rows: np.ndarray) -> float:
        if not np.ptp(rows, axis=0).all():
            return 0.0
        return np.corrcoef((stats.rankdata(rows, axis=0) if use_ranks else rows).T)[0, 1]

    return np.array(
        [correlate_columns(statistics.repeat(resample.astype(int), axis=0)) for resample in weights]
    )


def _compute_regression_metric(function_name: str, statistics: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the scores of the function `function_name` of `sklearn.metrics`."""
    from sklearn import metrics

    compute_score = getattr(metrics, function_name)
    # R² is undefined for one example.
    return np.nan_to_num([compute_score(*statistics.T, sample_weight=resample) for resample in weights])


def _compute_column_mean(column: int, statistics: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _sum_weighted(statistics[:, column], weights) / weights.sum(axis=1)


def _compute_bleu(statistics: np.ndarray, weights: np.ndarray) -> np.ndarray:
    from sacrebleu import BLEU

    totals = _sum_weighted(statistics[:, len(TEXT_MEAN_METRICS) :], weights).round().astype(int)
    scores = [
        BLEU.compute_bleu(
            counts[:4], counts[4:], predicted_length, reference_length, smooth_method="exp"
        ).score
        for predicted_length, reference_length, *counts in totals.tolist()
    ]
    return np.array(scores) / 100


def _create_error_metric(function_name: str) -> Metric:
    return Metric(
        partial(_compute_regression_metric, function_name), higher_is_better=False, is_fraction=False
    )


METRICS: dict[str, dict[str, Metric]] = {
    "classification": {
        "macro_f1": Metric(partial(_compute_macro_f1, _count_classes)),
        "micro_f1": Metric(_compute_accuracy),  # equal when each example has one label
        "accuracy": Metric(_compute_accuracy),
    },
    "multilabel": {
        "macro_f1": Metric(partial(_compute_macro_f1, _count_label_sets)),
        "micro_f1": Metric(partial(_compute_micro_f1, _count_label_sets)),
        "accuracy": Metric(_compute_accuracy),
    },
    "multiple_choice": {"accuracy": Metric(_compute_accuracy)},
    "regression": {
        "pearson": Metric(_compute_correlation, is_fraction=False),
        "spearman": Metric(partial(_compute_correlation, use_ranks=True), is_fraction=False),
        "r2": Metric(partial(_compute_regression_metric, "r2_score"), is_fraction=False),
        "mae": _create_error_metric("mean_absolute_error"),
        "rmse": _create_error_metric("root_mean_squared_error"),
    },
    "ner": {
        "micro_f1": Metric(partial(_compute_micro_f1, _count_entity_types)),
        "macro_f1": Metric(partial(_compute_macro_f1, _count_entity_types)),
        "precision": Metric(_compute_entity_precision),
        "recall": Metric(_compute_entity_recall),
        "nested_recall": Metric(_compute_nested_recall),
    },
    "qa": {
        "f1": Metric(partial(_compute_column_mean, 0)),
        "exact_match": Metric(partial(_compute_column_mean, 1)),
    },
    "seq2seq": {
        **{
            name: Metric(partial(_compute_column_mean, TEXT_MEAN_METRICS.index(name)))
            for name in ("rougeL", *TEXT_MEAN_METRICS)
        },
        "bleu": Metric(_compute_bleu),
    },
}
"""By task type and name. The first metric of each type is its default."""
