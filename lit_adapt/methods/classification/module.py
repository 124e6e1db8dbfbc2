"""LightningModules for classification, multi-label classification and regression."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning import Callback
from torch import Tensor

from lit_adapt.config.steps import TrainingStep
from lit_adapt.methods.classification.config import FinetuneStep
from lit_adapt.methods.classification.regularization import (
    MaskedLMHead,
    WeightAveraging,
    compute_lr_scale,
    find_last_layer_index,
)
from lit_adapt.metrics.scores import compute_label_statistics, predict_targets
from lit_adapt.nn.batch import MicroBatch
from lit_adapt.nn.forward import compute_class_logits, compute_token_states
from lit_adapt.nn.heads import get_output_layer, get_task_type
from lit_adapt.nn.kernels.cross_entropy import compute_vocabulary_loss_sum
from lit_adapt.nn.losses import LabelLoss, compute_distillation_loss
from lit_adapt.nn.pretrained import get_default_max_length
from lit_adapt.training.module import BaseModule


class ClassifierModule(BaseModule):
    """Trains a model with one row of logits per example.

    It logs `train_loss`, `val_loss`, and each metric of the task type, such as `val_macro_f1`.
    """

    def __init__(self, model: Any, settings: TrainingStep, loss: LabelLoss) -> None:
        super().__init__(model, settings)
        self.loss = loss
        self.task_type = loss.task_type

    @abstractmethod
    def compute_logits(self, micro_batch: MicroBatch) -> Tensor:
        """Return the (examples, outputs) logits of `micro_batch`."""

    def compute_loss_sum(self, micro_batch: MicroBatch) -> Tensor:
        return self.compute_label_loss(self.compute_logits(micro_batch), micro_batch.targets)

    def compute_label_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the summed loss of `logits`. During validation, also record their metric statistics."""
        logits = logits[: len(targets)]  # a dummy batch has no targets
        if not self.training:
            outputs = self.loss.to_target_units(logits.detach().cpu()).numpy()
            predictions = predict_targets(self.loss.task_type, outputs)
            self.batch_statistics.append(compute_label_statistics(targets.cpu().numpy(), predictions))
        return self.loss(logits, targets)


class ClsFinetuneModule(ClassifierModule):
    """Trains a transformers sequence classifier, with its family's own head, on a `TaskDataModule`.

    Classification labels are label ids, or a teacher's probabilities at the temperature of a `StudentStep`.

    Args:
        model: The classifier. Its `config.problem_type` determines the task type.
        settings: The optimizer, loss and regularization settings.
        targets: The training targets, for balanced class weights and for standardising a regression.
        lm_head: For a decoder's `lm_weight`: its output embeddings, if they are not tied to the input ones.
        masked_lm: For an encoder's `lm_weight`: the pretrained masked LM, of which only the head is used.
    """

    label_level = "sequence"

    settings: FinetuneStep
    lm_head: Tensor | None

    def __init__(
        self,
        model: Any,
        settings: FinetuneStep | None = None,
        *,
        targets: np.ndarray | None = None,
        lm_head: Tensor | None = None,
        masked_lm: Any = None,
    ) -> None:
        settings = (settings or FinetuneStep()).resolve_lr(model.config.to_dict())
        labels = list(model.config.id2label.values())
        has_bias = get_output_layer(model).bias is not None
        loss = LabelLoss(get_task_type(model.config), labels, settings, targets, has_bias=has_bias)
        super().__init__(model, settings, loss)
        self.max_length = settings.max_length or get_default_max_length(model)
        self._last_layer_index = find_last_layer_index(model)
        self.register_buffer("lm_head", lm_head, persistent=False)
        self.masked_lm_head = None if masked_lm is None else MaskedLMHead(masked_lm, model)

    @property
    def reads_all_embeddings(self) -> bool:
        return self.settings.lm_weight > 0

    @property
    def supports_cuda_graphs(self) -> bool:  # type: ignore[override]
        return self.settings.long_texts != "windows" and self.masked_lm_head is None

    def get_lr_scale(self, parameter_name: str) -> float:
        return compute_lr_scale(
            parameter_name, self._last_layer_index, self.settings.layer_decay, self.settings.head_lr_scale
        )

    def configure_callbacks(self) -> list[Callback]:
        return [WeightAveraging(self.settings.ema_decay)] if self.settings.ema_decay else []

    def compute_logits(self, micro_batch: MicroBatch) -> Tensor:
        forward = partial(compute_class_logits, self.model)
        if self.settings.long_texts == "windows":
            return micro_batch.tokens.average_over_windows(forward, self.max_length)
        return forward(micro_batch.tokens)

    def compute_loss_sum(self, micro_batch: MicroBatch) -> Tensor:
        batch = micro_batch.tokens
        lm_targets = micro_batch.auxiliary_targets
        lm_indices = micro_batch.auxiliary_indices
        if lm_targets is None or lm_indices is None:
            return super().compute_loss_sum(micro_batch)
        if self.masked_lm_head is not None:
            # As in TARTAN (Dery et al. 2022), the masked-LM loss has micro-batches of its own.
            lm_logits = self.masked_lm_head(self.model, batch, lm_indices)
            label_loss = torch.zeros((), device=lm_logits.device)
        else:
            # As in GPT's fine-tuning (Radford et al. 2018), one forward pass serves both losses.
            states = compute_token_states(self.model, batch)
            logits = self.model.score(states[batch.find_last_tokens(self.model.config.pad_token_id)])
            embeddings = self.model.get_input_embeddings().weight if self.lm_head is None else self.lm_head
            lm_logits = F.linear(states[lm_indices], embeddings)
            label_loss = self.compute_label_loss(logits, micro_batch.targets)
        lm_loss = compute_vocabulary_loss_sum(lm_logits, lm_targets)
        return torch.stack([label_loss, self.settings.lm_weight * lm_loss])

    def compute_label_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.task_type == "classification" and targets.is_floating_point():
            temperature = self.settings.distillation_temperature
            return compute_distillation_loss(logits[: len(targets)], targets, temperature)
        return super().compute_label_loss(logits, targets)

    def predict_padded_batch(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the logits for `inputs`. Those of a regression are in the units of the targets."""
        return self.loss.to_target_units(super().predict_padded_batch(inputs)).float()

    def finish(self) -> None:
        """Merge LoRA adapters, and rescale a regression head to the units of the targets."""
        super().finish()
        self.loss.fold_scale_into(get_output_layer(self.model))
