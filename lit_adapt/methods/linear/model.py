"""scikit-learn's linear models on any features, stored as arrays because loading a pickle executes code."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils.extmath import safe_sparse_dot

from lit_adapt.datasets.split import Split
from lit_adapt.metrics.scores import METRICS, compute_label_statistics, predict_targets
from lit_adapt.predictors.base import Example, LabelPredictor
from lit_adapt.predictors.layout import PredictorMetadata

_WEIGHTS_FILE = "linear.npz"
_CONSTANT_LABEL_LOGIT = 20.0  # the magnitude for a label that is on every training row, or on none
_MAX_LBFGS_WEIGHTS = 2**21  # L-BFGS uses about 250 bytes per weight, and Newton-CG about 45
_MAX_GRAM_ROWS = 4096
_GRAM_JITTER = 1e-8  # relative to the mean diagonal entry; duplicate rows make the Gram matrix singular

FeatureFunction = Callable[[Sequence[Example]], Any]
"""Maps examples to a dense or sparse (examples, features) matrix."""


class LinearModel(NamedTuple):
    """(outputs, features) `weights` and (outputs,) `bias`."""

    weights: np.ndarray
    bias: np.ndarray

    def compute_logits(self, features: Any) -> np.ndarray:
        """Return (examples, outputs) logits for the (examples, features) matrix `features`."""
        return features @ self.weights.T + self.bias

    def save(self, model_directory: Path) -> None:
        """Write the arrays to `model_directory`."""
        np.savez(model_directory / _WEIGHTS_FILE, weights=self.weights, bias=self.bias)


def fit_linear_model(
    train_features: Any,
    extract_features: FeatureFunction,
    train: Split,
    labels: list[str],
    *,
    dev: Split | None,
    metric: str,
    c_values: list[float],
) -> tuple[LinearModel, dict[str, Any]]:
    """Fit a model to `train` for each inverse regularization strength in `c_values`.

    Returns the model with the best `metric` on `dev`, or without `dev` that of the median value, and a stage
    summary. `extract_features` computes the features of `dev`.
    """
    targets = train.encode_targets(labels)
    summary = {"tokens": sum(len(text.split()) for example in train.texts for text in example)}
    if not dev:
        c = median_low(c_values)
        return _fit_model(train.type, train_features, targets, c), summary | {"dev_score": None, "c": c}
    dev_features = extract_features(dev.texts)
    dev_targets = dev.encode_targets(labels)
    dev_metric = METRICS[dev.type][metric]

    def fit_and_score(c: float) -> tuple[LinearModel, dict[str, Any]]:
        model = _fit_model(train.type, train_features, targets, c)
        predictions = predict_targets(dev.type, model.compute_logits(dev_features))
        score = dev_metric(compute_label_statistics(dev_targets, predictions))
        return model, summary | {"dev_score": score, "c": c}

    # `map` is lazy, so only the best model so far stays in memory.
    candidates = map(fit_and_score, c_values)
    return max(candidates, key=lambda candidate: dev_metric.get_signed_score(candidate[1]["dev_score"]))


def _fit_model(task_type: str, features: Any, targets: np.ndarray, c: float) -> LinearModel:
    if task_type == "regression":
        ridge = Ridge(alpha=1 / c).fit(features.astype(float), targets[:, 0])
        return LinearModel(ridge.coef_[None], np.array([ridge.intercept_]))
    if task_type == "multilabel":
        binary_models = [_fit_logistic_regression(features, column, c) for column in targets.T]
        return LinearModel(*map(np.concatenate, zip(*binary_models, strict=True)))
    weights, bias = _fit_logistic_regression(features, targets, c)
    if len(bias) == 1:  # scikit-learn fits a single logit for two labels
        return LinearModel(np.r_[0 * weights, weights], np.r_[0, bias])
    return LinearModel(weights, bias)


def _fit_logistic_regression(features: Any, targets: np.ndarray, c: float) -> LinearModel:
    row_count, feature_count = features.shape
    class_count = len(set(targets))
    if class_count == 1:
        logit = _CONSTANT_LABEL_LOGIT if targets[0] else -_CONSTANT_LABEL_LOGIT
        return LinearModel(np.zeros((1, feature_count), features.dtype), np.array([logit]))
    is_large = feature_count * class_count > _MAX_LBFGS_WEIGHTS
    model = LogisticRegression(alpha=1 / c, max_iter=1000, solver="newton-cg" if is_large else "lbfgs")
    if is_large and row_count <= min(feature_count, _MAX_GRAM_ROWS):
        return _fit_in_row_space(model, features, targets)
    model.fit(features, targets)
    return LinearModel(model.coef_, model.intercept_)


def _fit_in_row_space(model: LogisticRegression, features: Any, targets: np.ndarray) -> LinearModel:
    """Fit `model` with one feature per row of `features`, and return the equivalent weights for `features`.

    L2-regularized weights are a combination of the rows (the representer theorem), so a Cholesky factor of
    the Gram matrix gives the same optimum as `features`.
    """
    float64_features = features.astype(float)
    gram = safe_sparse_dot(float64_features, float64_features.T, dense_output=True)
    gram[np.diag_indices_from(gram)] += _GRAM_JITTER * gram.diagonal().mean()
    factor = linalg.cholesky(gram, lower=True, overwrite_a=True)
    model.fit(factor, targets)
    row_weights = linalg.solve_triangular(factor.T, model.coef_.T).astype(features.dtype)
    return LinearModel((features.T @ row_weights).T, model.intercept_.astype(features.dtype))


class LinearPredictor(LabelPredictor):
    """Runs the `LinearModel` in `model_directory` on the output of `extract_features`."""

    def __init__(
        self, model_directory: Path, metadata: PredictorMetadata, extract_features: FeatureFunction
    ) -> None:
        super().__init__(metadata, metadata["labels"])
        self.extract_features = extract_features
        with np.load(model_directory / _WEIGHTS_FILE, allow_pickle=False) as arrays:
            self.model = LinearModel(**arrays)

    def compute_logits(self, examples: Sequence[Example]) -> np.ndarray:
        return self.model.compute_logits(self.extract_features(examples))
