"""LightningModules for VAMPIRE and its classifier, and the topic coherence that stops VAMPIRE's training."""

import math
from collections.abc import Mapping

import numpy as np
from scipy import sparse
from torch import Tensor

from lit_adapt.methods.classification.module import ClassifierModule
from lit_adapt.methods.vampire.config import VampireStep
from lit_adapt.methods.vampire.model import Vampire
from lit_adapt.nn.batch import MicroBatch, pack_padded_inputs
from lit_adapt.training.module import BaseModule


class VampireModule(BaseModule):
    """Trains the autoencoder on a `VampireDataModule`. Logs `train_loss`, `val_loss` and `val_npmi`.

    Args:
        word_counts: The DataModule's `word_counts`.
        settings: The architecture, the optimizer and the KL schedule.
    """

    settings: VampireStep

    def __init__(self, word_counts: Tensor, settings: VampireStep | None = None) -> None:
        settings = settings or VampireStep()
        model = Vampire(word_counts, settings.topics, settings.activation, settings.dropout)
        super().__init__(model, settings)

    def compute_loss_sum(self, micro_batch: MicroBatch) -> Tensor:
        reconstruction_loss, kl_divergence = self.model(micro_batch.tokens)
        kl_weight = self.get_kl_weight() if self.training else 1.0
        return (reconstruction_loss + kl_weight * kl_divergence) * (not micro_batch.is_dummy)

    def predict_padded_batch(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the (texts, topics) topic proportions for `inputs`, whose `input_ids` are word ids."""
        return self.model.encode(pack_padded_inputs(inputs)).mean.softmax(dim=-1)

    def get_kl_weight(self) -> float:
        """Return the KL term's weight at the current update, under `settings.kl_annealing`."""
        update_fraction = (self.global_step + 1) / self.trainer.estimated_stepping_batches
        progress = max(update_fraction, self.elapsed_time_fraction)
        factors = {
            "linear": progress,
            "sigmoid": 1 / (1 + math.exp(12.5 * (0.3 - progress))),
            "constant": 1.0,
        }
        return self.settings.kl_weight * factors[self.settings.kl_annealing]

    def top_words(self, count: int = 10) -> np.ndarray:
        """Return the ids of each topic's `count` highest-weighted words, shaped (topics, count)."""
        weights = self.model.topic_words.detach()
        return weights.topk(min(count, weights.shape[1])).indices.cpu().numpy()

    def compute_validation_metrics(self) -> dict[str, float]:
        occurrence_matrix = self.trainer.datamodule.occurrence_matrix  # type: ignore[attr-defined]
        return {"val_npmi": float(compute_npmi(self.top_words(), occurrence_matrix).mean())}


class VampireClassifierModule(ClassifierModule):
    """Trains a `VampireClassifier` on a `TaskDataModule` of word ids."""

    def compute_logits(self, micro_batch: MicroBatch) -> Tensor:
        return self.model(micro_batch.tokens)


def compute_npmi(topics: np.ndarray, occurrence_matrix: sparse.csc_array) -> np.ndarray:
    """Return each topic's mean normalized pointwise mutual information (Bouma 2009) over its word pairs.

    `topics` is (topics, words) word ids, and `occurrence_matrix` is binary, (texts, vocabulary). A pair
    scores -1 if its words never co-occur, and 1 if they only occur together.
    """
    text_count = occurrence_matrix.shape[0]
    left_indices, right_indices = np.triu_indices(topics.shape[1], k=1)
    scores = []
    for word_ids in topics:
        columns = occurrence_matrix[:, word_ids]
        probabilities = (columns.T @ columns).toarray() / text_count
        joint = probabilities[left_indices, right_indices]
        marginal = probabilities.diagonal()
        with np.errstate(divide="ignore", invalid="ignore"):
            npmi = np.log(joint / (marginal[left_indices] * marginal[right_indices])) / -np.log(joint)
        scores.append(np.select([joint == 0, joint == 1], [-1, 1], npmi))
    return np.mean(scores, axis=1)
