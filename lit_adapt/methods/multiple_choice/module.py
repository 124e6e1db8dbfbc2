"""The LightningModule for multiple-choice questions."""

from typing import Any

from lightning import Callback
from torch import Tensor

from lit_adapt.formats.choices import OPTION_LETTERS
from lit_adapt.methods.classification.config import FinetuneStep
from lit_adapt.methods.classification.module import ClassifierModule
from lit_adapt.methods.classification.regularization import (
    WeightAveraging,
    compute_lr_scale,
    find_last_layer_index,
)
from lit_adapt.methods.multiple_choice.model import compute_option_scores, group_option_scores
from lit_adapt.nn.batch import MicroBatch
from lit_adapt.nn.losses import LabelLoss, compute_distillation_loss


class ChoiceModule(ClassifierModule):
    """Trains an `AutoModelForMultipleChoice` on a `ChoiceDataset`. It logs the losses and `val_accuracy`."""

    settings: FinetuneStep

    def __init__(self, model: Any, settings: FinetuneStep) -> None:
        settings = settings.resolve_lr(model.config.to_dict())
        super().__init__(model, settings, LabelLoss("classification", OPTION_LETTERS))
        self.task_type = "multiple_choice"
        self._last_layer_index = find_last_layer_index(model)

    def get_lr_scale(self, parameter_name: str) -> float:
        return compute_lr_scale(
            parameter_name, self._last_layer_index, self.settings.layer_decay, self.settings.head_lr_scale
        )

    def configure_callbacks(self) -> list[Callback]:
        return [WeightAveraging(self.settings.ema_decay)] if self.settings.ema_decay else []

    def compute_logits(self, micro_batch: MicroBatch) -> Tensor:
        return group_option_scores(compute_option_scores(self.model, micro_batch.tokens), micro_batch.details)

    def compute_label_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            return compute_distillation_loss(logits, targets, self.settings.distillation_temperature)
        return super().compute_label_loss(logits, targets)
