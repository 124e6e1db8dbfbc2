"""The LightningModule that trains a head on precomputed features."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lit_adapt.methods.classification.module import ClassifierModule
from lit_adapt.methods.frozen.config import FrozenStep
from lit_adapt.methods.frozen.model import ScalarMixHead
from lit_adapt.nn.batch import MicroBatch
from lit_adapt.nn.losses import LabelLoss


class FrozenModule(ClassifierModule):
    """Trains a `ScalarMixHead` on `features`: the train split's array, then optionally the dev split's.

    Its `TaskDataModule` holds row indices into those arrays in place of token ids.
    """

    def __init__(self, features: Sequence[np.ndarray], loss: LabelLoss, settings: FrozenStep) -> None:
        _, layer_count, hidden_size = features[0].shape
        head = ScalarMixHead(layer_count, hidden_size, len(loss.weights) or 1, settings.dropout)
        head.fit_standardization(features[0])
        super().__init__(head, settings, loss)
        self.features = features

    def compute_logits(self, micro_batch: MicroBatch) -> Tensor:
        row_indices = micro_batch.tokens.input_ids.cpu().numpy()
        features = self.features[0 if self.training else 1][row_indices]
        return self.model(torch.from_numpy(features).to(self.device))

    def finish(self) -> None:
        self.loss.fold_scale_into(self.model.output)
