"""The arithmetic from teachers' predictions to a student's targets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special

from lit_adapt.methods.self_training.soft_labels import (
    align_distribution,
    make_soft_labels,
    select_confident_rows,
)


@given(st.integers(0, 999), st.integers(2, 6))
def test_alignment_matches_the_prior_by_one_logit_offset_per_label(seed, label_count):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(50, label_count)) + 3 * rng.normal(size=label_count)
    prior = rng.dirichlet([5] * label_count)
    aligned = align_distribution(special.softmax(logits, axis=1), prior)
    np.testing.assert_allclose(aligned.mean(axis=0), prior, atol=1e-5)
    offsets = np.log(aligned) - logits
    np.testing.assert_allclose(np.ptp(offsets - offsets[:, :1], axis=0), 0, atol=1e-5)


def test_multilabel_alignment_matches_a_root_finder():
    logits = np.random.default_rng(0).normal(size=(40, 2))
    gold_targets = np.array([[1.0, 1], [0, 1], [0, 1], [0, 0]])
    soft_labels = make_soft_labels(special.expit(logits)[None], [1], "multilabel", gold_targets=gold_targets)
    for label_logits, actual, rate in zip(logits.T, soft_labels.T, [1.5 / 5, 3.5 / 5], strict=True):
        offset = optimize.brentq(
            lambda offset, values, mean: special.expit(values + offset).mean() - mean,
            -9,
            9,
            (label_logits, rate),
        )
        np.testing.assert_allclose(actual, special.expit(label_logits + offset), atol=1e-6)


def test_alignment_recovers_a_label_that_a_biased_teacher_never_predicts():
    predictions = np.array([[[0.9, 0.1]] * 5 + [[0.6, 0.4]] * 5])
    soft_labels = make_soft_labels(
        predictions, [1], "classification", gold_targets=np.eye(2), temperature=0.5
    )
    assert soft_labels.argmax(axis=1).tolist() == [0] * 5 + [1] * 5
    np.testing.assert_allclose(soft_labels.mean(axis=0), [0.5, 0.5], atol=1e-4)


def test_teachers_are_averaged_by_weight_and_sharpened():
    predictions = np.array([[[1.0, 0]], [[0, 1.0]]])
    soft_labels = make_soft_labels(predictions, [3, 1], "classification", temperature=0.5)
    np.testing.assert_allclose(soft_labels, [[0.9, 0.1]])
    assert make_soft_labels(predictions[..., :1], [3, 1], "regression", temperature=0.5).tolist() == [[0.75]]


@pytest.mark.parametrize("task_type", ["classification", "multilabel"])
def test_saturated_predictions_and_a_low_temperature_stay_finite(task_type):
    predictions = np.array([[[1.0, 0, 0], [0.4, 0.6, 0]]])
    soft_labels = make_soft_labels(predictions, [1], task_type, gold_targets=np.eye(3), temperature=1e-4)
    assert ((soft_labels >= 0) & (soft_labels <= 1)).all()


def test_the_confidence_filter_keeps_each_predicted_label():
    soft_labels = np.array([[0.9, 0.1], [0.99, 0.01], [0.45, 0.55], [0.4, 0.6]])
    assert select_confident_rows(soft_labels, "classification", 0.5).tolist() == [1, 3]
    assert select_confident_rows(soft_labels, "classification", 1).tolist() == [0, 1, 2, 3]
    label_sets = np.array([[0.01, 0.01], [0.02, 0.02], [0.9, 0.4], [0.8, 0.1]])
    assert select_confident_rows(label_sets, "multilabel", 0.5).tolist() == [0, 3]
