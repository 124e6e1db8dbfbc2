"""Prediction with a transformers sequence classifier on the fast path."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.nn.encoding import encode_examples
from lit_adapt.nn.forward import compute_class_logits
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.heads import get_output_layer, get_task_type, load_classifier
from lit_adapt.nn.inference import prepare_for_inference, run_inference
from lit_adapt.nn.pretrained import get_position_limit, load_tokenizer
from lit_adapt.predictors.base import Example, LabelPredictor
from lit_adapt.predictors.layout import PredictorMetadata


class TransformerPredictor(LabelPredictor):
    """Runs the sequence classifier in `model_directory`, with the truncation that it was trained with."""

    def __init__(self, model_directory: Path, metadata: PredictorMetadata, trainer: TrainerConfig) -> None:
        self.hardware = choose_hardware(trainer)
        self.long_texts = metadata.get("long_texts", {})
        self.model = prepare_for_inference(load_classifier(model_directory), self.hardware)
        self.tokenizer = load_tokenizer(model_directory)
        config = self.model.config
        labels = [config.id2label[label_id] for label_id in range(config.num_labels)]
        super().__init__(metadata | {"type": get_task_type(config)}, labels)
        # The export stores the training max_length as the tokenizer's model_max_length.
        self.max_length = min(self.tokenizer.model_max_length, get_position_limit(self.model))
        if self.task_type == "regression":
            get_output_layer(self.model).register_forward_hook(_recompute_in_float32)

    def get_output_parameters(self) -> dict[str, Tensor]:
        output_layer = get_output_layer(self.model)
        prefix = next(name for name, module in self.model.named_modules() if module is output_layer)
        return dict(output_layer.named_parameters(prefix))

    def compute_logits(self, examples: Sequence[Example]) -> np.ndarray:
        encoded = encode_examples(self.tokenizer, examples, self.max_length, **self.long_texts)
        self.num_truncated += encoded.num_truncated
        forward = partial(compute_class_logits, self.model)
        return run_inference(
            lambda batch: batch.average_over_windows(forward, self.max_length), encoded, self.hardware
        ).numpy()


def _recompute_in_float32(layer: nn.Linear, inputs: tuple[Tensor], _output: Tensor) -> Tensor:
    """Return the output of `layer` without autocast: bf16 rounds a value near 2,000 to a multiple of 8."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        return F.linear(inputs[0].float(), layer.weight, layer.bias)
