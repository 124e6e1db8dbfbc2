"""Continued pretraining (Gururangan et al. 2020, "Don't Stop Pretraining")."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_adapt.methods.pretraining.config import MLMStep
from lit_adapt.nn.batch import MicroBatch
from lit_adapt.nn.forward import compute_token_states
from lit_adapt.nn.kernels.cross_entropy import compute_vocabulary_loss_sum
from lit_adapt.training.language_module import LanguageModule


def _freeze_lower_layers(model: Any, fraction: float) -> None:
    """Freeze the embeddings and the lowest `fraction` of the layers of `model`.

    The backward pass then stops above them, and tied embeddings need no gradient from the vocabulary head.
    """
    layers = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    embeddings = [
        module
        for name, module in model.base_model.named_modules()
        if name == "embeddings" or isinstance(module, nn.Embedding)
    ]
    for module in (*embeddings, *layers[: int(fraction * len(layers))]):
        module.requires_grad_(False)


class MLMAdaptModule(LanguageModule):
    """Trains a masked, causal or seq2seq language model, and logs `train_loss` and `val_loss`.

    It takes a `DomainDataModule`, or any DataLoader with a transformers collator.

    Args:
        model: A transformers model with a language-model head. Next-sentence prediction needs a
            `BertForPreTraining`, and also logs `val_auxiliary_loss`.
        settings: The optimizer, schedule, dropout, freezing and LoRA settings.
        new_tokens: Token ids whose embeddings are trained although LoRA freezes the others.
    """

    supports_cuda_graphs = True

    def __init__(self, model: Any, settings: MLMStep | None = None, new_tokens: Sequence[int] = ()) -> None:
        settings = settings or MLMStep()
        super().__init__(model, settings, settings.dropout, new_tokens)
        if settings.freeze:
            _freeze_lower_layers(model, settings.freeze)
        if new_tokens and self.has_adapters:
            self.supports_cuda_graphs = False  # peft copies their indices from the host in each forward pass

    def finish(self) -> None:
        super().finish()
        self.model.requires_grad_()

    def compute_loss_sum(self, micro_batch: MicroBatch) -> Tensor:
        if micro_batch.auxiliary_targets is None or micro_batch.auxiliary_indices is None:
            return super().compute_loss_sum(micro_batch)
        indices = torch.cat([micro_batch.target_indices, micro_batch.auxiliary_indices])
        states = compute_token_states(self.model, micro_batch.tokens, indices)
        masked_states, cls_states = states.split(micro_batch.count_targets())
        pooled = self.model.bert.pooler(cls_states[:, None])
        token_logits, next_sentence_logits = self.model.cls(masked_states, pooled)
        masked_lm_loss = compute_vocabulary_loss_sum(token_logits, micro_batch.targets)
        next_sentence_loss = compute_vocabulary_loss_sum(next_sentence_logits, micro_batch.auxiliary_targets)
        return torch.stack([masked_lm_loss, next_sentence_loss])
