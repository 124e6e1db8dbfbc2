"""Batched inference, with sequences grouped by length."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_adapt.nn.batch import PackedBatch, group_by_tokens, pack_sequences
from lit_adapt.nn.encoding import EncodedExamples
from lit_adapt.nn.forward import select_family
from lit_adapt.nn.hardware import Hardware
from lit_adapt.nn.linear import cast_frozen_projections
from lit_adapt.progress import create_progress_bar


def prepare_for_inference(model: Any, hardware: Hardware) -> Any:
    """Freeze `model` and move it to the device. In bf16 its projections are cast once, not at each pass."""
    model.requires_grad_(False)
    if hardware.precision == "bf16-mixed":
        select_family(model)  # its comparison needs the float32 weights
        cast_frozen_projections(model, torch.bfloat16)
    return model.to(hardware.device)


@torch.inference_mode()
def run_in_batches(
    forward: Callable[[np.ndarray], Tensor],
    lengths: np.ndarray,
    hardware: Hardware,
    description: str | None = None,
) -> Tensor:
    """Return one float32 row per sequence, in the order of `lengths` and on the CPU.

    `forward` is called with the indices of each batch of sequences of similar length. With a `description`,
    a progress bar is shown.
    """
    groups = group_by_tokens(lengths, hardware.micro_batch_tokens)
    outputs = []
    with (
        hardware.autocast(),
        create_progress_bar(description, len(lengths), "texts", delay=2) as progress_bar,
    ):
        for indices in groups:
            outputs.append(forward(indices))
            progress_bar.update(len(indices))
    return torch.cat(outputs).float().cpu()[np.concatenate(groups).argsort()]


def run_inference(
    forward: Callable[[PackedBatch], Tensor], encoded: EncodedExamples, hardware: Hardware
) -> Tensor:
    """Return the output of `forward` for each example in `encoded`, in float32 and on the CPU."""
    input_ids, token_type_ids, _ = encoded

    def run_batch(indices: np.ndarray) -> Tensor:
        token_types = token_type_ids and [token_type_ids[index] for index in indices]
        batch = pack_sequences([input_ids[index] for index in indices], token_types)
        return forward(batch.to(hardware.device))

    return run_in_batches(run_batch, np.array([len(token_ids) for token_ids in input_ids]), hardware)
