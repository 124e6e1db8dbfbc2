"""Label losses: cross-entropy, focal (Lin et al. 2017), the Dice family (Li et al. 2020), squared error.

The Dice functions take probabilities and 0/1 targets of the same shape, and reduce the last dimension.
A position where both are zero is ignored.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_adapt.config.learners import LossSettings
from lit_adapt.errors import UserError

_CROSS_ENTROPY_LOSSES = ("cross_entropy", "focal")
_MIN_ERROR_PROBABILITY = 1e-6  # (1 - p) to a power below 1 has an unbounded gradient at p = 1
_MAX_TARGET_OFFSET = 20  # standard deviations from zero


def compute_dice_loss(
    probabilities: Tensor,
    targets: Tensor,
    *,
    smoothing: float = 1.0,
    squared: bool = True,
    alpha: float = 0.0,
) -> Tensor:
    """Return the Dice loss or, with a nonzero `alpha`, the DSC loss, which down-weights easy positives."""
    if alpha:
        probabilities = (1 - probabilities).clamp(min=_MIN_ERROR_PROBABILITY) ** alpha * probabilities
    denominator = (probabilities**2 + targets**2 if squared else probabilities + targets).sum(dim=-1)
    return 1 - (2 * (probabilities * targets).sum(dim=-1) + smoothing) / (denominator + smoothing)


def compute_tversky_loss(
    probabilities: Tensor, targets: Tensor, *, smoothing: float = 1.0, beta: float = 0.7
) -> Tensor:
    """Return the Tversky loss, with weight `beta` on false negatives and 1 - `beta` on false positives."""
    true_positives = (probabilities * targets).sum(dim=-1) + smoothing
    errors = (1 - beta) * probabilities * (1 - targets) + beta * (1 - probabilities) * targets
    return 1 - true_positives / (true_positives + errors.sum(dim=-1))


def compute_focal_loss(cross_entropy: Tensor, gamma: float) -> Tensor:
    """Return the element-wise focal loss with exponent `gamma`, from the element-wise `cross_entropy`."""
    error_probabilities = (-torch.expm1(-cross_entropy)).clamp(min=_MIN_ERROR_PROBABILITY)
    return error_probabilities**gamma * cross_entropy


def compute_class_loss(logits: Tensor, targets: Tensor, settings: LossSettings) -> Tensor:
    """Return the loss of each example, for (examples, labels) `logits` and label ids `targets`."""
    if settings.loss in _CROSS_ENTROPY_LOSSES:
        return _apply_focal_weights(F.cross_entropy(logits.float(), targets, reduction="none"), settings)
    one_hot = F.one_hot(targets, logits.shape[-1]).float()
    return _compute_elementwise_overlap_loss(logits.float().softmax(dim=-1), one_hot, settings).sum(dim=-1)


def compute_binary_loss(logits: Tensor, targets: Tensor, settings: LossSettings) -> Tensor:
    """Return the element-wise loss of independent binary `logits`, for `targets` of the same shape."""
    if settings.loss in _CROSS_ENTROPY_LOSSES:
        cross_entropy = F.binary_cross_entropy_with_logits(logits.float(), targets, reduction="none")
        return _apply_focal_weights(cross_entropy, settings)
    return _compute_elementwise_overlap_loss(logits.float().sigmoid(), targets, settings)


def compute_sequence_loss(logits: Tensor, targets: Tensor, mask: Tensor, *, settings: LossSettings) -> Tensor:
    """Return the loss of binary `logits` over the positions of the last dimension where `mask` is true."""
    if settings.loss in _CROSS_ENTROPY_LOSSES:
        return (compute_binary_loss(logits, targets, settings) * mask).sum(dim=-1)
    return _compute_overlap_loss(logits.float().sigmoid() * mask, targets, settings)


def compute_choice_loss(logits: Tensor, target_indices: Tensor, settings: LossSettings) -> Tensor:
    """Return the loss of selecting `target_indices` along the last dimension, which Dice sums over."""
    if settings.loss in _CROSS_ENTROPY_LOSSES:
        losses = compute_class_loss(logits.flatten(0, -2), target_indices.flatten(), settings)
        return losses.view(target_indices.shape)
    one_hot = F.one_hot(target_indices, logits.shape[-1]).float()
    return _compute_overlap_loss(logits.float().softmax(dim=-1), one_hot, settings)


def compute_distillation_loss(logits: Tensor, probabilities: Tensor, temperature: float) -> Tensor:
    """Return the sum over examples of KL(`probabilities` || softmax(`logits` / `temperature`))."""
    log_probabilities = (logits.float() / temperature).log_softmax(dim=-1)
    # Softening scales gradients by 1 / temperature², which would change the best learning rate.
    return F.kl_div(log_probabilities, probabilities, reduction="sum") * temperature**2


def _apply_focal_weights(cross_entropy: Tensor, settings: LossSettings) -> Tensor:
    if settings.loss == "focal":
        return compute_focal_loss(cross_entropy, settings.focal_gamma)
    return cross_entropy


def _compute_elementwise_overlap_loss(
    probabilities: Tensor, targets: Tensor, settings: LossSettings
) -> Tensor:
    # Element-wise, as in the paper. Sums over a batch would depend on how it is sharded across devices.
    return _compute_overlap_loss(probabilities[..., None], targets[..., None], settings)


def _compute_overlap_loss(probabilities: Tensor, targets: Tensor, settings: LossSettings) -> Tensor:
    smoothing = settings.dice_smoothing
    if settings.loss == "tversky":
        return compute_tversky_loss(probabilities, targets, smoothing=smoothing, beta=settings.tversky_beta)
    alpha = settings.dsc_alpha if settings.loss == "dsc" else 0.0
    return compute_dice_loss(
        probabilities, targets, smoothing=smoothing, squared=settings.dice_squared, alpha=alpha
    )


class LabelLoss(nn.Module):
    """The loss of a head with one row of logits per example.

    A regression trains on standardised targets, so that one learning rate works for any unit.

    Args:
        task_type: `classification`, `multilabel` or `regression`.
        labels: The label names, in the order of the logits.
        settings: The loss function and class weights. Default: cross-entropy.
        targets: The training targets, which determine balanced class weights and the regression scale.
        has_bias: Whether the output layer has a bias. Without one, targets are scaled but not centred.

    Raises:
        UserError: If balanced weights lack `targets`, or a head without a bias cannot fit their offset.
    """

    weights: Tensor

    def __init__(
        self,
        task_type: str,
        labels: Sequence[str],
        settings: LossSettings | None = None,
        targets: np.ndarray | None = None,
        *,
        has_bias: bool = True,
    ) -> None:
        super().__init__()
        self.task_type = task_type
        self.settings = settings or LossSettings()
        self.shift = 0.0
        self.scale = 1.0
        if task_type == "regression" and targets is not None:
            self.shift = float(np.mean(targets)) if has_bias else 0.0
            self.scale = float(np.sqrt(np.mean(np.square(targets - self.shift)))) or 1.0
            if self.scale > _MAX_TARGET_OFFSET * np.std(targets) > 0:
                raise UserError(
                    f"This model's head has no bias, so it cannot fit regression targets that are all near "
                    f"{np.mean(targets):.4g}. Subtract a constant from them, or use an encoder or `frozen`."
                )
        weights = _compute_class_weights(self.settings.class_weights, labels, targets)
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32), persistent=False)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the sum over examples of the loss of `logits`."""
        if self.task_type == "regression":
            return (logits.float() - (targets - self.shift) / self.scale).square().sum()
        if self.task_type == "multilabel":
            weights = torch.where(targets > 0, self.weights, 1.0)
            return (weights * compute_binary_loss(logits, targets, self.settings)).mean(dim=-1).sum()
        return (self.weights[targets] * compute_class_loss(logits, targets, self.settings)).sum()

    def to_target_units(self, logits: Tensor) -> Tensor:
        """Return `logits` with the standardisation of regression targets undone."""
        return logits.double() * self.scale + self.shift

    @torch.no_grad()
    def fold_scale_into(self, output_layer: nn.Linear) -> None:
        """Rescale `output_layer` in place from standardised units to the units of the targets."""
        output_layer.weight *= self.scale
        if output_layer.bias is not None:
            output_layer.bias.mul_(self.scale).add_(self.shift)
        self.shift = 0.0
        self.scale = 1.0

    @torch.no_grad()
    def unfold_scale_from(self, output_layer: nn.Linear) -> None:
        """Rescale a trained `output_layer` in place from the units of the targets to standardised units."""
        output_layer.weight /= self.scale
        if output_layer.bias is not None:
            output_layer.bias.sub_(self.shift).div_(self.scale)


def _compute_class_weights(
    class_weights: str | dict | None, labels: Sequence[str], targets: np.ndarray | None
) -> Sequence[float]:
    """Return the weight of each label's examples or, for multi-label `targets`, of its positive examples."""
    if not isinstance(class_weights, str):
        return [float((class_weights or {}).get(label, 1)) for label in labels]
    if targets is None:
        raise UserError("class_weights=balanced requires the training labels. Pass targets= to the module.")
    if targets.ndim == 1:
        return (len(targets) / len(labels) / np.bincount(targets, minlength=len(labels)).clip(1)).tolist()
    positive_counts = targets.sum(axis=0)
    return ((len(targets) - positive_counts).clip(1) / positive_counts.clip(1)).tolist()
