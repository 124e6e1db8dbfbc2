"""The label metrics, against scikit-learn."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score

from lit_adapt.metrics.scores import METRICS, compute_label_statistics

REFERENCE_METRICS = {
    "accuracy": accuracy_score,
    "micro_f1": partial(f1_score, average="micro"),
    "macro_f1": partial(f1_score, average="macro"),
}


def test_a_majority_class_predictor_has_the_hand_computed_scores():
    statistics = compute_label_statistics(np.array([0, 0, 0, 1]), np.zeros(4, int))
    assert METRICS["classification"]["accuracy"](statistics) == 0.75
    assert METRICS["classification"]["macro_f1"](statistics) == pytest.approx(0.4286, abs=5e-5)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.integers(1, 4)), min_size=1, max_size=30))
def test_weighted_classification_metrics_equal_scikit_learn(rows):
    gold, predicted, weights = map(np.array, zip(*rows, strict=True))
    for name, metric in METRICS["classification"].items():
        expected = REFERENCE_METRICS[name](gold, predicted, sample_weight=weights)
        assert metric(compute_label_statistics(gold, predicted), weights) == pytest.approx(expected)


@pytest.mark.parametrize("task_type", ["classification", "multilabel"])
@pytest.mark.parametrize("name", REFERENCE_METRICS)
def test_batched_scores_equal_scikit_learn(task_type, name):
    rng = np.random.default_rng(0)
    gold, noise = (
        rng.integers(0, 4, (2, 80)) if task_type == "classification" else rng.random((2, 80, 6)) < 0.4
    )
    predicted = np.where(rng.random(gold.shape) < 0.2, noise, gold)
    weights = rng.integers(0, 4, (5, 80))
    scores = METRICS[task_type][name].compute_batch(compute_label_statistics(gold, predicted), weights)
    expected = [REFERENCE_METRICS[name](gold, predicted, sample_weight=resample) for resample in weights]
    assert scores == pytest.approx(expected)
