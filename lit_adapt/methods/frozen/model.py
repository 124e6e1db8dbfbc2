"""Frozen-model features, and their head: ELMo's scalar mix of layers (Peters et al. 2018) and a linear layer.

The features are each layer's mean over the text. Mixing them equals mean-pooling the mixed token states, and
they are small enough to store.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.nn.dropout import Dropout
from lit_adapt.nn.encoding import encode_examples
from lit_adapt.nn.forward import compute_layer_means
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.inference import run_inference
from lit_adapt.nn.pretrained import load_encoder, load_tokenizer
from lit_adapt.predictors.base import Example

HEAD_WEIGHTS_FILE = "layer_mix.safetensors"
_STATISTICS_SAMPLE_SIZE = 10_000


class FeatureExtractor:
    """Computes per-layer mean states with the encoder in `model_directory`."""

    def __init__(
        self,
        model_directory: Path,
        max_length: int,
        truncation_options: dict[str, Any],
        trainer: TrainerConfig,
    ) -> None:
        self.hardware = choose_hardware(trainer)
        self.max_length = max_length
        self.truncation_options = truncation_options
        self.model = load_encoder(model_directory).to(self.hardware.device)
        self.tokenizer = load_tokenizer(model_directory)

    def extract_features(self, examples: Sequence[Example]) -> tuple[np.ndarray, int]:
        """Return (examples, 1 + layers, hidden_size) features, and the number of truncated `examples`."""
        encoded = encode_examples(self.tokenizer, examples, self.max_length, **self.truncation_options)
        forward = partial(compute_layer_means, self.model)
        features = run_inference(
            lambda batch: batch.average_over_windows(forward, self.max_length), encoded, self.hardware
        )
        return features.numpy(), encoded.num_truncated


class ScalarMixHead(nn.Module):
    """Standardizes each layer's features, mixes the layers, and applies a linear layer.

    These names are keys of stored weights: `centre` and `spread` are each feature's mean and standard
    deviation, and `shares` are the softmax logits of the layer weights.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, layer_count: int, hidden_size: int, output_count: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(layer_count, hidden_size))
        self.register_buffer("spread", torch.ones(layer_count, hidden_size))
        self.shares = nn.Parameter(torch.zeros(layer_count))
        self.gain = nn.Parameter(torch.ones(()))
        self.dropout = Dropout(dropout)
        self.output = nn.Linear(hidden_size, output_count)
        nn.init.zeros_(self.output.weight)

    def fit_standardization(self, features: np.ndarray) -> None:
        """Estimate the mean and standard deviation from a sample of `features`.

        Layers differ in scale, and a few outlier dimensions of each are far larger than the others.
        """
        sample = torch.tensor(features[:: 1 + len(features) // _STATISTICS_SAMPLE_SIZE])
        standard_deviation = sample.std(dim=0, correction=0)
        self.centre = sample.mean(dim=0)
        self.spread = torch.where(standard_deviation > 1e-6, standard_deviation, 1.0)

    def get_layer_weights(self) -> Tensor:
        """Return the (layers,) mixing weights, which sum to 1."""
        return self.shares.softmax(dim=0)

    def forward(self, features: Tensor) -> Tensor:
        """Map (examples, layers, hidden_size) `features` to (examples, outputs) logits."""
        mixed_features = self.get_layer_weights() @ ((features - self.centre) / self.spread)
        return self.output(self.dropout(self.gain * mixed_features))
