"""Prediction with a transformers multiple-choice model on the fast path."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import softmax

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.choices import count_options
from lit_adapt.errors import UserError, format_value
from lit_adapt.formats.choices import (
    CHOICE_COLUMNS,
    OPTION_LETTERS,
    OPTION_SEPARATOR,
    normalize_question,
    read_choice_inputs,
)
from lit_adapt.formats.in_memory import is_table, open_as_path
from lit_adapt.methods.multiple_choice.model import (
    compute_option_scores,
    encode_questions,
    group_option_scores,
    make_option_indices,
)
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.heads import load_for_choices
from lit_adapt.nn.inference import prepare_for_inference, run_inference
from lit_adapt.nn.pretrained import get_position_limit, load_tokenizer
from lit_adapt.predictors.base import Example, LabelPredictor, Row, Texts
from lit_adapt.predictors.layout import PredictorMetadata


class ChoicePredictor(LabelPredictor):
    """Predicts an option's letter for each (passage, question, options), or for each row of a table.

    `labels` are the letters that occurred in the task. `predict` also takes questions with more options.
    """

    def __init__(self, model_directory: Path, metadata: PredictorMetadata, trainer: TrainerConfig) -> None:
        super().__init__(metadata, metadata["labels"])
        self.hardware = choose_hardware(trainer)
        self.model = prepare_for_inference(
            load_for_choices(model_directory, must_be_trained=True), self.hardware
        )
        self.tokenizer = load_tokenizer(model_directory)
        self.position_limit = get_position_limit(self.model)
        # The export stores the training max_length as the tokenizer's model_max_length.
        self.max_length = min(self.tokenizer.model_max_length, self.position_limit)

    def compute_logits(self, examples: Sequence[Example]) -> np.ndarray:
        for index, example in enumerate(examples):
            if count_options(example) > len(self.labels):
                raise UserError(
                    f"Item {index} has {count_options(example)} options, and this model has probabilities "
                    f"for {len(self.labels)}. Predict it without probabilities."
                )
        return self._score_options(examples, len(self.labels))

    def _score_options(self, examples: Sequence[Example], max_option_count: int) -> np.ndarray:
        """Return the (examples, max_option_count) logits of the options of `examples`."""
        encoded = encode_questions(self.tokenizer, examples, self.max_length, self.position_limit)
        self.num_truncated += encoded.num_truncated
        scores = run_inference(partial(compute_option_scores, self.model), encoded, self.hardware)
        option_counts = np.array(list(map(count_options, examples)))
        return group_option_scores(scores, make_option_indices(option_counts, max_option_count)).numpy()

    def predict_proba(self, texts: Texts) -> np.ndarray:
        return softmax(self.predict_logits(texts), axis=1)

    def predict_rows(self, texts: Texts) -> list[Row]:
        if not (examples := self._normalize_inputs(texts)):
            return []
        logits = self._score_options(examples, len(OPTION_LETTERS))
        return [
            row | {"predicted_option": example[2].split(OPTION_SEPARATOR)[index]}
            for row, example, index in zip(
                self.format_rows(logits), examples, logits.argmax(axis=1), strict=True
            )
        ]

    def format_rows(self, logits: np.ndarray, *, with_probabilities: bool = False) -> list[Row]:
        rows = []
        for probabilities in softmax(logits.astype(float), axis=1):
            row = {
                "prediction": OPTION_LETTERS[probabilities.argmax()],
                "confidence": round(float(probabilities.max()), 4),
            }
            if with_probabilities:
                row["probabilities"] = dict(zip(self.labels, probabilities.round(6).tolist(), strict=True))
            rows.append(row)
        return rows

    def _normalize_inputs(self, texts: Texts) -> list[Example]:
        if isinstance(texts, str):
            raise UserError("Pass a list of (passage, question, options), not one text.")
        questions = texts if is_table(texts) else list(texts)
        if is_table(questions) or any(isinstance(question, Mapping) for question in questions):
            with open_as_path(questions, "questions") as path:
                records = read_choice_inputs(path, self.text_columns or CHOICE_COLUMNS, "task.text=")
                return [record.values for record in records]
        examples: list[Example] = []
        for index, question in enumerate(questions):
            if not isinstance(question, list | tuple) or len(question) != len(CHOICE_COLUMNS):
                raise UserError(
                    "This model takes a list of (passage, question, options), "
                    f"and item {index} is {format_value(question)}."
                )
            try:
                examples.append(normalize_question(*question))
            except ValueError as error:
                raise UserError(f"Item {index}: {error}.") from None
        return examples
