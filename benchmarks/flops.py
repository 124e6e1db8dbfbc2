"""The floating-point operations that training requires, and this machine's peak rate for them."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lit_adapt.nn.hardware import Hardware
from lit_adapt.nn.kernels.onednn import matmul


def count_required_flops(model: Any, lengths: np.ndarray, output_count: float, has_lm_head: bool) -> float:
    """Count the forward and backward FLOPs of encoder `model` on sequences of `lengths`.

    Only `output_count` tokens of the last layer are used.
    """
    hidden_size = model.config.hidden_size
    layer_count = model.config.num_hidden_layers
    parameters = model.base_model.named_parameters()
    weight_count = sum(weight.numel() for name, weight in parameters if weight.ndim == 2 and "layer" in name)
    skipped_count = (weight_count / layer_count - 3 * hidden_size**2) * (lengths.sum() - output_count)
    attention_multiply_adds = 2 * layer_count * hidden_size * np.square(lengths.astype(float)).sum()
    head_multiply_adds = output_count * hidden_size * (hidden_size + has_lm_head * model.config.vocab_size)
    return 6 * (
        weight_count * float(lengths.sum()) - skipped_count + attention_multiply_adds + head_multiply_adds
    )


def measure_flops_per_second(hardware: Hardware) -> float:
    """Return the rate of one large matrix product on `hardware`, by the faster of two kernels."""
    matrix_size = 8192 if hardware.device.type == "cuda" else 2048
    dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(hardware.precision, torch.float32)
    left, right = torch.randn(2, matrix_size, matrix_size, device=hardware.device).to(dtype)

    def measure_rate(multiply: Callable) -> float:
        start_time = time.perf_counter()
        multiply(left, right.T)[0, 0].item()
        return 2 * matrix_size**3 / (time.perf_counter() - start_time)

    return max(measure_rate(multiply) for multiply in (torch.mm, matmul) for _ in range(5))
