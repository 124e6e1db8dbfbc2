"""The base classes of predictors, and the validation of their inputs."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lit_adapt.config.learners import SPAN_TYPES
from lit_adapt.datasets.split import Split
from lit_adapt.errors import UserError
from lit_adapt.formats.cells import find_column
from lit_adapt.formats.streams import is_valid_unicode
from lit_adapt.metrics.scores import predict_targets
from lit_adapt.predictors.calibration import (
    Calibration,
    compute_confidences,
    compute_probabilities,
    read_unfolded_calibration,
)
from lit_adapt.predictors.layout import PredictorMetadata

if TYPE_CHECKING:
    from torch import Tensor

Example = tuple[str, ...]
"""One text, or the two texts of a pair."""
Texts = Iterable[str | Sequence[str]]
"""A pair is a sequence of two texts. A table, or rows as mappings, must have the model's text columns."""
Row = dict[str, Any]


class Predictor(ABC):
    """An exported model, as `lit_adapt.load` returns it. `labels` are its label or entity type names."""

    num_truncated = 0
    """The number of inputs so far that exceeded the maximum length."""

    def __init__(self, metadata: PredictorMetadata, labels: Sequence[str] = ()) -> None:
        self.metadata = metadata
        self.text_columns: list[str] | None = metadata["text"]
        self.task_type: str = metadata.get("type", "classification")
        self.labels = list(labels)

    @abstractmethod
    def predict_rows(self, texts: Texts) -> list[Row]:
        """Return the output columns for each of `texts`: `prediction`, and others such as `confidence`."""

    def predict(self, texts: Texts) -> list[Any]:
        """Return the label, list of labels, number or output text of each of `texts`.

        Args:
            texts: Strings, pairs of strings, rows as mappings, or a table with the model's text columns.

        Raises:
            UserError: If `texts` is a single text, or has an item that is not what the model takes.
        """
        return [row["prediction"] for row in self.predict_rows(texts)]

    def predict_proba(self, texts: Texts) -> np.ndarray:
        """Return (texts, labels) probabilities in the order of `labels`. `texts` is as for `predict`.

        Raises:
            UserError: Unless the task type is `classification` or `multilabel`.
        """
        raise UserError(
            f"A {self.task_type} model has no label probabilities: only classification and multilabel do."
        )

    def ask_for(self, types: Mapping[str, str | None]) -> None:
        """Predict the entity `types` from now on, each by its description or else by its name.

        Raises:
            UserError: Unless the model finds entities by their descriptions.
        """
        raise UserError("Only an `mrc` or `multitask` model of entities can be asked for other types.")

    def start_evaluation(self, split: Split, **options: Any) -> None:  # noqa: B027
        """Prepare to predict `split`. `options` are the evaluation stage's method-specific arguments."""

    def summarize_evaluation(self, split: Split) -> dict[str, Any]:
        """Return method-specific entries for the evaluation summary, after all of `split` was predicted."""
        return {}

    def _normalize_inputs(self, texts: Texts) -> list[Example]:
        """Return `texts` as tuples in NFC, as in training. Span offsets need the texts unchanged."""
        if isinstance(texts, str):
            raise UserError("Pass a list of texts, not one text: predict([text]).")
        examples = _convert_to_examples(texts, self.text_columns or ["text"])
        for index, example in enumerate(examples):
            column_count = len(self.text_columns or examples[0])
            if len(example) != column_count or not all(isinstance(text, str) for text in example):
                expected = "single texts" if column_count == 1 else "pairs of texts"
                raise UserError(f"This model takes {expected}, and item {index} is {str(example)[:80]}.")
            if not all(map(is_valid_unicode, example)):
                raise UserError(
                    f"Item {index} contains a lone surrogate, which is invalid Unicode. Remove it."
                )
        if self.task_type in SPAN_TYPES:
            return examples
        return [tuple(unicodedata.normalize("NFC", text) for text in example) for example in examples]


class LabelPredictor(Predictor):
    """A classifier or regressor: a predictor that computes one row of logits per example."""

    def __init__(self, metadata: PredictorMetadata, labels: Sequence[str] = ()) -> None:
        super().__init__(metadata, labels)
        self.calibration: Calibration | None = read_unfolded_calibration(metadata)
        """Applied to the result of `compute_logits`. None if there is none, or the weights include it."""

    @abstractmethod
    def compute_logits(self, examples: Sequence[Example]) -> np.ndarray:
        """Return the model's (examples, outputs) logits for the non-empty, normalized `examples`."""

    def get_output_parameters(self) -> "dict[str, Tensor]":
        """Return the final linear layer's parameters by stored name, if plain transformers loads the model.

        A calibration is then folded into them, so that it also applies outside lit-adapt.
        """
        return {}

    def predict_logits(self, texts: Texts) -> np.ndarray:
        """Return calibrated (texts, outputs) logits for `texts`."""
        if not (examples := self._normalize_inputs(texts)):
            return np.empty((0, len(self.labels) or 1))
        logits = self.compute_logits(examples)
        return self.calibration.apply(logits) if self.calibration else logits

    def predict_proba(self, texts: Texts) -> np.ndarray:
        if self.task_type == "regression":
            return super().predict_proba(texts)
        return compute_probabilities(self.task_type, self.predict_logits(texts))

    def predict_rows(self, texts: Texts) -> list[Row]:
        return self.format_rows(self.predict_logits(texts))

    def format_rows(self, logits: np.ndarray, *, with_probabilities: bool = False) -> list[Row]:
        """Return the output columns for each row of `logits`. `with_probabilities` adds every label's."""
        if self.task_type == "regression":
            # Through `str`, so that a float32 is written with only its significant digits.
            return [{"prediction": float(str(prediction))} for prediction in logits[:, 0]]
        targets = predict_targets(self.task_type, logits)
        probabilities = compute_probabilities(self.task_type, logits)
        confidences = compute_confidences(self.task_type, probabilities).tolist()
        rows: list[Row] = [
            {"prediction": self._decode_target(target), "confidence": round(confidence, 4)}
            for target, confidence in zip(targets, confidences, strict=True)
        ]
        if with_probabilities:
            for row, row_probabilities in zip(
                rows, probabilities.astype(float).round(6).tolist(), strict=True
            ):
                row["probabilities"] = dict(zip(self.labels, row_probabilities, strict=True))
        return rows

    def _decode_target(self, target: Any) -> str | list[str]:
        if self.task_type == "classification":
            return self.labels[target]
        return [self.labels[label_id] for label_id in np.flatnonzero(target)]


def _select_columns(table: Any, column_names: Sequence[Any], text_columns: Sequence[str]) -> list[Any]:
    """Return `table[name]` for each of `text_columns`, given the table's `column_names`."""
    names = list(map(str, column_names))
    indices = [find_column(column, names, "The table", "predict(table[COLUMN])") for column in text_columns]
    return [table[column_names[index]] for index in indices]


def _convert_to_examples(texts: Any, text_columns: Sequence[str]) -> list[tuple]:
    """Return a tuple for each row of `texts`. Iterating over a table would yield its column names."""
    column_names = texts if isinstance(texts, Mapping) else getattr(texts, "column_names", None)
    if column_names is None:
        column_names = getattr(texts, "columns", None)
    if column_names is not None:
        columns = _select_columns(texts, list(column_names), text_columns)
        if any(isinstance(column, str) for column in columns):
            raise UserError("Pass a list of rows, not one row: predict([row]).")
        columns = [column.to_pylist() if hasattr(column, "to_pylist") else column for column in columns]
        # `DataFrame.to_dict()` maps each row's index to its cell.
        columns = [column.values() if isinstance(column, Mapping) else column for column in columns]
        return list(zip(*columns, strict=True))
    rows = (
        _select_columns(row, list(row), text_columns) if isinstance(row, Mapping) else row for row in texts
    )
    return [tuple(row) if isinstance(row, list | tuple | np.ndarray) else (row,) for row in rows]
