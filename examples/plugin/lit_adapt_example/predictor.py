"""The learner's network, and prediction with its saved weights."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoTokenizer

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.nn.batch import PackedBatch, pack_sequences
from lit_adapt.nn.encoding import encode_examples
from lit_adapt.predictors.base import Example, LabelPredictor
from lit_adapt.predictors.layout import PredictorMetadata

WEIGHTS_FILE = "embedding_bag.safetensors"


class EmbeddingBagClassifier(nn.Module):
    """A linear layer with `label_count` outputs on the mean of rows of `embeddings`."""

    def __init__(self, embeddings: Tensor, label_count: int) -> None:
        super().__init__()
        self.embeddings = nn.EmbeddingBag.from_pretrained(embeddings, freeze=False)
        self.output = nn.Linear(embeddings.shape[1], label_count)

    def forward(self, batch: PackedBatch) -> Tensor:
        """Return the (examples, labels) logits of `batch`."""
        return self.output(self.embeddings(batch.input_ids, batch.start_indices))


class EmbeddingBagPredictor(LabelPredictor):
    """Runs the classifier in `model_directory` on the CPU."""

    def __init__(self, model_directory: Path, metadata: PredictorMetadata, trainer: TrainerConfig) -> None:
        super().__init__(metadata, metadata["labels"])
        self.tokenizer = AutoTokenizer.from_pretrained(model_directory)
        self.max_length = metadata["max_length"]
        weights = load_file(model_directory / WEIGHTS_FILE)
        self.model = EmbeddingBagClassifier(weights["embeddings.weight"], len(self.labels))
        self.model.load_state_dict(weights)

    @torch.no_grad()
    def compute_logits(self, examples: Sequence[Example]) -> np.ndarray:
        encoded = encode_examples(self.tokenizer, examples, self.max_length)
        return self.model(pack_sequences(encoded.input_ids)).numpy()
