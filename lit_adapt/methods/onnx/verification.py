"""Compares an ONNX export with its original: predictions and speed."""

import os
import statistics
import time
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lit_adapt.config.schema import Config
from lit_adapt.errors import UserError
from lit_adapt.formats.downloads import resolve_local_path
from lit_adapt.formats.files import require_path
from lit_adapt.formats.in_memory import open_as_path
from lit_adapt.formats.spans.files import get_input_reader
from lit_adapt.predictors.base import Example, LabelPredictor, Predictor
from lit_adapt.predictors.calibration import compute_probabilities

_MAX_ROWS = 2000
_MAX_DEFAULT_ROWS = 256
_SYNTHETIC_ROW_COUNT = 32
_LATENCY_SAMPLE_SIZE = 20
_REGRESSION_TOLERANCE = 0.05  # in standard deviations of the original's predictions


class Measurement(NamedTuple):
    """A predictor's results on the verification examples."""

    predictions: list[Any]
    scores: np.ndarray | None
    """(examples, outputs) probabilities or regression values. None for a tagger."""
    rows_per_second: float
    latency_ms: float
    """The median time to predict one example alone."""


def read_examples(predictor: Any, model_directory: Path, data: Any) -> tuple[list[Example], str]:
    """Return the examples on which to compare `predictor` with its export, and a description of their source.

    They come from `data`, or else from the predictions of the run that has `model_directory`, or else they
    are random sequences of the tokenizer's tokens.
    """
    max_rows = _MAX_ROWS
    text_columns = predictor.text_columns or ["text"]
    if isinstance(data, str):
        data = resolve_local_path(data, Path(Config.cache_dir), refresh=True)
    if data is None:
        model_directory = Path(os.path.abspath(model_directory))
        predictions_directory = model_directory.parent.parent / "predictions" / model_directory.name
        data = min(predictions_directory.glob("seed-*.jsonl"), default=None)
        max_rows = _MAX_DEFAULT_ROWS
    if data is None:
        return _generate_examples(predictor.tokenizer, len(text_columns)), "random tokens"
    with open_as_path(data, "data") as path:
        read_records = get_input_reader(predictor.task_type)
        records = read_records(require_path(path, "--data"), text_columns, "--data")
        examples = [record.values for record in islice(records, max_rows)]
    if not examples:
        raise UserError(f"{path} is empty. Set --data to a file with at least one text.")
    return examples, path.name if isinstance(data, str | os.PathLike) else "in-memory data"


def measure_predictor(predictor: Predictor, examples: list[Example]) -> Measurement:
    """Predict `examples` together and a few of them alone, and return the results and the wall times."""
    predictor.predict(examples[:1])  # the first call allocates buffers
    latencies = []
    for example in examples[:_LATENCY_SAMPLE_SIZE]:
        start_time = time.perf_counter()
        predictor.predict([example])
        latencies.append(time.perf_counter() - start_time)
    start_time = time.perf_counter()
    scores = None
    if isinstance(predictor, LabelPredictor):
        logits = predictor.predict_logits(examples)
        predictions = [row["prediction"] for row in predictor.format_rows(logits)]
        scores = (
            logits
            if predictor.task_type == "regression"
            else compute_probabilities(predictor.task_type, logits)
        )
    else:
        predictions = [
            [(entity["start"], entity["end"], entity["label"]) for entity in entities]
            for entities in predictor.predict(examples)
        ]
    rows_per_second = len(examples) / (time.perf_counter() - start_time)
    return Measurement(predictions, scores, rows_per_second, 1000 * statistics.median(latencies))


def compare_measurements(
    task_type: str, original: Measurement, exported: Measurement
) -> tuple[float, float | None]:
    """Return the fraction of equal predictions, and the largest difference in a probability or a value.

    Regression values are equal if they differ by at most 5% of the standard deviation of the original's, or
    by float32 rounding.
    """
    if original.scores is None or exported.scores is None:
        max_difference = None
    else:
        max_difference = float(np.abs(exported.scores - original.scores).max())
    if task_type == "regression":
        tolerance = _REGRESSION_TOLERANCE * np.std(original.predictions) + 1e-6
        is_equal = np.isclose(exported.predictions, original.predictions, rtol=1e-4, atol=tolerance).tolist()
    else:
        pairs = zip(exported.predictions, original.predictions, strict=True)
        is_equal = [actual == expected for actual, expected in pairs]
    return statistics.fmean(is_equal), max_difference


def _generate_examples(tokenizer: Any, column_count: int) -> list[Example]:
    """Return texts of random tokens, from one token to more than the maximum length."""
    rng = np.random.default_rng(0)
    lengths = np.geomspace(1, min(tokenizer.model_max_length, 512) + 8, _SYNTHETIC_ROW_COUNT).astype(int)

    def generate_text(length: int) -> str:
        return tokenizer.decode(rng.integers(len(tokenizer), size=length).tolist(), skip_special_tokens=True)

    return [tuple(generate_text(length) for _ in range(column_count)) for length in rng.permutation(lengths)]
