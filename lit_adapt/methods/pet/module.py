"""Pattern-exploiting training of one ensemble member (Schick and Schütze 2021)."""

from typing import Any

import torch
from torch import Tensor

from lit_adapt.methods.classification.module import ClassifierModule
from lit_adapt.methods.pet.config import PETStep
from lit_adapt.methods.pet.prompt import Prompt
from lit_adapt.nn.batch import MicroBatch
from lit_adapt.nn.forward import compute_vocabulary_logits
from lit_adapt.nn.kernels.cross_entropy import compute_vocabulary_loss_sum
from lit_adapt.nn.losses import LabelLoss


class PETModule(ClassifierModule):
    """Trains on a `PETDataModule` with the loss (1 - alpha) x label loss + alpha x masked-LM loss.

    Args:
        model: A transformers masked LM.
        prompt: The pattern and verbalizer that turn its logits into label scores.
        settings: The optimizer settings and `alpha`.
    """

    settings: PETStep

    def __init__(self, model: Any, prompt: Prompt, settings: PETStep | None = None) -> None:
        super().__init__(model, settings or PETStep(), LabelLoss("classification", prompt.labels))
        self.prompt = prompt

    def compute_logits(self, micro_batch: MicroBatch) -> Tensor:
        return self.prompt.compute_scores(self.model, micro_batch.tokens, micro_batch.target_indices)

    def compute_loss_sum(self, micro_batch: MicroBatch) -> Tensor:
        if micro_batch.auxiliary_targets is None or micro_batch.auxiliary_indices is None:
            return (1 - self.settings.alpha) * super().compute_loss_sum(micro_batch)
        logits = compute_vocabulary_logits(self.model, micro_batch.tokens, micro_batch.auxiliary_indices)
        masked_lm_loss = compute_vocabulary_loss_sum(logits, micro_batch.auxiliary_targets)
        return torch.stack([torch.zeros_like(masked_lm_loss), self.settings.alpha * masked_lm_loss])
