"""Predictors that run an ONNX graph, with the tokenization and decoding of the original model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.methods.onnx.graph import OnnxModel
from lit_adapt.methods.spans.predictor import SpanPredictor, TaggerPredictor
from lit_adapt.methods.spans.tagging import split_log_probs
from lit_adapt.methods.spans.windows import WindowBatch
from lit_adapt.nn.batch import PackedBatch
from lit_adapt.nn.encoding import encode_examples
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.inference import run_inference
from lit_adapt.nn.pretrained import load_tokenizer
from lit_adapt.predictors.base import Example, LabelPredictor
from lit_adapt.predictors.layout import PredictorMetadata

FLOAT32_CPU = TrainerConfig(accelerator="cpu", precision="32-true")
"""The settings of every ONNX predictor, whichever `accelerator` and `precision` are requested."""


class OnnxClassifierPredictor(LabelPredictor):
    """An exported sequence classifier or regressor."""

    def __init__(self, model_directory: Path, metadata: PredictorMetadata, trainer: TrainerConfig) -> None:
        super().__init__(metadata, metadata["labels"])
        self.hardware = choose_hardware(FLOAT32_CPU)
        self.tokenizer = load_tokenizer(model_directory)
        self.max_length = self.tokenizer.model_max_length
        self.model = OnnxModel(
            model_directory, self.tokenizer.pad_token_id, is_quantized=metadata["quantized"]
        )

    def compute_logits(self, examples: Sequence[Example]) -> np.ndarray:
        encoded = encode_examples(
            self.tokenizer, examples, self.max_length, **self.metadata.get("long_texts", {})
        )
        self.num_truncated += encoded.num_truncated
        return run_inference(
            lambda batch: batch.average_over_windows(self.model.compute_logits, self.max_length),
            encoded,
            self.hardware,
        ).numpy()


class OnnxTaggerPredictor(TaggerPredictor):
    """An exported token classifier."""

    def __init__(self, model_directory: Path, metadata: PredictorMetadata, trainer: TrainerConfig) -> None:
        # `TaggerPredictor.__init__` would load the torch weights, which an export does not have.
        SpanPredictor.__init__(self, model_directory, metadata, FLOAT32_CPU, metadata["labels"])
        self.tags = metadata["tags"]
        self.model = OnnxModel(
            model_directory, self.tokenizer.pad_token_id, is_quantized=metadata["quantized"]
        )

    def compute_log_probs(self, tokens: PackedBatch, batch: WindowBatch) -> dict[int, Any]:
        return split_log_probs(self.model.compute_logits(tokens)[batch.slots.input_ids], batch)
