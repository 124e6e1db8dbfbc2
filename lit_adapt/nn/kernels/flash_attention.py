"""Variable-length attention on a GPU, by the FlashAttention kernel in torch.

torch's public `varlen_attn` calls the same kernel, but has no dropout argument.
"""

import logging
from functools import cache
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_adapt.nn.batch import PackedBatch, pack_sequences

logger = logging.getLogger(__name__)


def run_flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_batch: PackedBatch,
    key_batch: PackedBatch,
    dropout: float,
    is_causal: bool,
    scale: float | None = None,
    window_size: int | None = None,
) -> Tensor:
    """Return the attention output for `q`, `k` and `v`. All four are (tokens, heads, head_size)."""
    layout = query_batch.cu_seqlens, key_batch.cu_seqlens, max(query_batch.lengths), max(key_batch.lengths)
    window_options = {}
    if window_size is not None:
        window_options = {
            "window_size_left": window_size,
            "window_size_right": 0 if is_causal else window_size,
        }
    return torch.ops.aten._flash_attention_forward(
        q.to(v.dtype), k.to(v.dtype), v, *layout, dropout, is_causal, False, scale=scale, **window_options
    )[0]


@cache
def supports_flash_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Return whether the kernel, a private operator, runs on `device` and matches ordinary attention."""
    if dtype not in (torch.bfloat16, torch.float16) or head_size % 8 or head_size > 128:
        return False
    # This runs once, so it is isolated from the caller's gradient mode, checkpointing and random state.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        try:
            is_correct = _matches_reference(device, dtype, head_size)
        except (RuntimeError, TypeError):  # for example on a GPU older than Ampere
            return False
    if not is_correct:
        logger.warning("torch's FlashAttention does not match ordinary attention, so attention is padded.")
    return is_correct


def _matches_reference(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    batch = pack_sequences([[0] * length for length in (37, 1, 10)]).to(device)
    # Strided, as the fused projection returns them.
    q, k, v = qkv = torch.randn(48, 3, 2, head_size, device=device).to(dtype).requires_grad_().unbind(1)

    def stack_with_gradients(output: Tensor) -> Tensor:
        return torch.stack([output, *torch.autograd.grad(output.square().sum(), qkv)]).float()

    distances = batch.positions[:, None] - batch.positions
    is_same_sequence = batch.sequence_ids[:, None] == batch.sequence_ids
    for window_size, is_causal in product((3, None), (False, True)):
        mask = is_same_sequence & (distances.abs() <= (window_size or len(distances)))
        if is_causal:
            mask &= distances >= 0
        reference_q, reference_k, reference_v = (heads.float().transpose(0, 1) for heads in qkv)
        reference = F.scaled_dot_product_attention(reference_q, reference_k, reference_v, mask)
        expected = stack_with_gradients(reference.transpose(0, 1))
        output = run_flash_attention(q, k, v, batch, batch, 0.0, is_causal, None, window_size)
        if not (stack_with_gradients(output) - expected).norm() < 0.05 * expected.norm():
            return False
    # The output is linear in `v`, so this identity holds only if both passes use the same dropout mask.
    output = run_flash_attention(q, k, v, batch, batch, 0.5, True).float()
    squared_norm = output.square().sum()
    (gradient,) = torch.autograd.grad(squared_norm / 2, v)
    is_consistent = ((gradient.float() * v).sum() - squared_norm).abs() < 0.05 * squared_norm
    return bool(is_consistent and (output - expected[0]).norm() > 0.2 * expected[0].norm())
