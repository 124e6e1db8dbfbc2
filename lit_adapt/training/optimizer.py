"""The optimizer and the learning-rate schedule."""

import math
from collections.abc import Callable

import torch
from torch import nn

from lit_adapt.config.steps import TrainingStep


def make_optimizer(
    model: nn.Module,
    settings: TrainingStep,
    *,
    fused: bool,
    get_lr_scale: Callable[[str], float] = lambda _: 1.0,
) -> torch.optim.AdamW:
    """Return AdamW for the trainable parameters of `model`, with weight decay on matrices only.

    `get_lr_scale` maps a parameter's name to its factor of `settings.lr`. The first two parameter groups
    always have the factor 1.
    """
    parameters_by_scale: dict[float, list[nn.Parameter]] = {1.0: []}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameters_by_scale.setdefault(get_lr_scale(name), []).append(parameter)
    groups = []
    for scale, parameters in parameters_by_scale.items():
        # Biases and normalisation weights are identified by shape, since families name them differently.
        matrices = [parameter for parameter in parameters if parameter.ndim > 1]
        vectors = [parameter for parameter in parameters if parameter.ndim <= 1]
        groups.append({"params": matrices, "lr": settings.lr * scale, "weight_decay": settings.weight_decay})
        groups.append({"params": vectors, "lr": settings.lr * scale, "weight_decay": 0.0})
    return torch.optim.AdamW(groups, lr=settings.lr, betas=(0.9, 0.98), eps=1e-6, fused=fused)


def compute_lr_factor(
    update: int,
    total_updates: float,
    warmup: float,
    elapsed_time_fraction: float = 0.0,
    *,
    decays: bool = True,
) -> float:
    """Return the fraction of the peak learning rate at `update`: a linear warmup, then a linear decay.

    It is constant if `total_updates` is infinite, and after the warmup without `decays`. The schedule follows
    `elapsed_time_fraction` if that is ahead of the updates, so that training which a time limit ends early
    still warms up and ends at a low rate.
    """
    if not 0 < total_updates < math.inf:
        return 1.0
    # The midpoint of the update, so that neither the first nor the last has a rate of zero.
    progress = max((update + 0.5) / total_updates, elapsed_time_fraction)
    if progress < warmup:
        return progress / warmup
    return max(0.0, (1 - progress) / (1 - warmup)) if decays else 1.0
