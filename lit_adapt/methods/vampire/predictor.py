"""Serialization of VAMPIRE and its classifier as JSON and safetensors, and the classifier's predictor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.formats.files import read_versioned_json, write_json
from lit_adapt.lexical.vocabulary import Vocabulary
from lit_adapt.methods.vampire.model import Vampire, VampireClassifier
from lit_adapt.nn.batch import pack_sequences
from lit_adapt.predictors.base import Example, LabelPredictor
from lit_adapt.predictors.layout import PredictorMetadata

_FORMAT = 1
_CONFIG_FILE = "vampire.json"
_WEIGHTS_FILE = "vampire.safetensors"


def save_vampire(
    model_directory: Path,
    model: Vampire | VampireClassifier,
    vocabulary: Vocabulary,
    max_length: int | None,
    **extra_fields: Any,
) -> None:
    """Write `model`, its `vocabulary` and its input limit `max_length` to `model_directory`."""
    vampire = model if isinstance(model, Vampire) else model.vampire
    config = {"autoencoder": vampire and vampire.architecture, "max_length": max_length, **extra_fields}
    write_json(model_directory / _CONFIG_FILE, {"format": _FORMAT, **config, "words": vocabulary.words})
    save_file(model.state_dict(), model_directory / _WEIGHTS_FILE)


def load_vampire(model_directory: Path) -> tuple[Vampire, Vocabulary, int | None]:
    """Return the frozen autoencoder in `model_directory`, its vocabulary and its maximum words per text."""
    config = read_versioned_json(model_directory / _CONFIG_FILE, _FORMAT)
    vampire = _create_autoencoder(**config["autoencoder"])
    _load_frozen_weights(vampire, model_directory)
    return vampire, Vocabulary(config["words"]), config["max_length"]


class VampirePredictor(LabelPredictor):
    """Runs a `VampireClassifier`, always on the CPU: it is too small to benefit from a GPU."""

    def __init__(self, model_directory: Path, metadata: PredictorMetadata, trainer: TrainerConfig) -> None:
        config = read_versioned_json(model_directory / _CONFIG_FILE, _FORMAT)
        super().__init__(metadata, config["labels"])
        self.vocabulary = Vocabulary(config["words"])
        self.max_length = config["max_length"]
        vampire = config["autoencoder"] and _create_autoencoder(**config["autoencoder"])
        self.model = VampireClassifier(len(self.vocabulary), len(self.labels), vampire)
        _load_frozen_weights(self.model, model_directory)

    def compute_logits(self, examples: Sequence[Example]) -> np.ndarray:
        sequences = list(self.vocabulary.encode(map(" ".join, examples)))
        if self.max_length:
            self.num_truncated += sum(len(word_ids) > self.max_length for word_ids in sequences)
        return self.model(pack_sequences([word_ids[: self.max_length] for word_ids in sequences])).numpy()


def _create_autoencoder(words: int, topics: int, activation: str) -> Vampire:
    """Return an untrained autoencoder. The parameters are the keys of `Vampire.architecture`."""
    return Vampire(torch.ones(words), topics, activation)


def _load_frozen_weights(model: torch.nn.Module, model_directory: Path) -> None:
    model.load_state_dict(load_file(model_directory / _WEIGHTS_FILE))
    model.eval().requires_grad_(False)
