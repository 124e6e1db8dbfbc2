"""Dropout that is fast on a CPU, where `F.dropout` spends most of its time generating random numbers."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_UINT16_RANGE = 2**16


def sample_dropout_mask(values: Tensor, rate: float) -> tuple[Tensor, float] | None:
    """Return a mask of the `values` to retain and their scale, or None if `F.dropout` should be used.

    `rate` is rounded to a multiple of 1/65,536.
    """
    threshold = round(rate * _UINT16_RANGE)
    if values.device.type != "cpu" or not 0 < threshold < _UINT16_RANGE:
        return None
    # Seeded from torch's generator, so that seeding or restoring torch's also determines these masks.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    samples = generator.random_raw(values.numel() // 4 + 1).view(np.uint16)[: values.numel()]
    # torch multiplies by uint8 faster than by bool.
    mask = torch.from_numpy((samples >= threshold).view(np.uint8)).view(values.shape)
    return mask, _UINT16_RANGE / (_UINT16_RANGE - threshold)


def apply_dropout(values: Tensor, rate: float) -> Tensor:
    """Return the equivalent of `F.dropout(values, rate)` in training mode."""
    if (mask_and_scale := sample_dropout_mask(values, rate)) is None:
        return F.dropout(values, rate)
    mask, scale = mask_and_scale
    return (values * mask).mul_(scale)


class _MaskedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, mask: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, mask, right)
        return (left * mask) @ right

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        left, mask, right = ctx.saved_tensors
        return (gradient @ right.mT).mul_(mask), None, (left * mask).mT @ gradient


def matmul_with_dropout(left: Tensor, right: Tensor, rate: float) -> Tensor:
    """Return `apply_dropout(left, rate) @ right` without saving a copy of `left`.

    In attention, `left` holds the probabilities, which are the largest activation.
    """
    if (mask_and_scale := sample_dropout_mask(left, rate)) is None:
        return F.dropout(left, rate) @ right
    mask, scale = mask_and_scale
    return _MaskedMatmul.apply(left.to(right.dtype), mask, right) * scale


class Dropout(nn.Dropout):
    """`nn.Dropout` that calls `apply_dropout`."""

    def forward(self, values: Tensor) -> Tensor:
        return apply_dropout(values, self.p) if self.training else values


def prepare_dropout(model: nn.Module, rate: float | None = None) -> None:
    """Replace the dropout layers of `model` by `Dropout`, at `rate` if given. Its config is unchanged."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Dropout):
                setattr(module, name, Dropout(child.p if rate is None else rate).train(child.training))
        for name, attribute in vars(module).items():
            # Some attention layers store the rate as a float instead of a module.
            if rate is not None and "dropout" in name and isinstance(attribute, float):
                setattr(module, name, rate)
