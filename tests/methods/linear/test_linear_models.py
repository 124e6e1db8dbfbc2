"""The solvers of the linear learners."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression

from lit_adapt.datasets.split import Split
from lit_adapt.methods.linear import model as linear


def fit_random_classifier(feature_count, label_count):
    inputs = sparse.random(200, feature_count, 50 / feature_count, "csr", np.float32, rng=0)
    inputs = sparse.vstack([inputs, inputs[:20]], "csr")  # duplicate rows
    label_names = [str(index) for index in range(label_count)]
    train = Split(Path(), [("",)] * 220, [label_names[index % label_count] for index in range(220)], [])
    model, _ = linear.fit_linear_model(
        inputs, None, train, label_names, dev=None, metric="accuracy", c_values=[10.0]
    )
    return inputs, train.encode_targets(label_names), model


@pytest.mark.parametrize("max_gram_rows", [0, 4096])
def test_low_memory_solvers_reach_the_same_optimum(monkeypatch, max_gram_rows):
    monkeypatch.setattr(linear, "_MAX_LBFGS_WEIGHTS", 0)
    monkeypatch.setattr(linear, "_MAX_GRAM_ROWS", max_gram_rows)
    inputs, targets, model = fit_random_classifier(500, 7)
    expected = LogisticRegression(alpha=0.1, tol=1e-8, max_iter=1000).fit(inputs.astype(float), targets)
    unseen_inputs = sparse.random(50, 500, 0.1, "csr", rng=1)
    assert special.softmax(model.compute_logits(unseen_inputs), axis=1) == pytest.approx(
        expected.predict_proba(unseen_inputs), abs=0.02
    )


def test_memory_for_many_labels_is_close_to_the_size_of_the_weights():
    tracemalloc.start()
    try:
        _, _, model = fit_random_classifier(50_000, 100)
        assert tracemalloc.get_traced_memory()[1] < 2 * model.weights.nbytes
    finally:
        tracemalloc.stop()
