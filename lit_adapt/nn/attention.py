"""Attention over a `PackedBatch`, in which a token attends only to its own sequence."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_adapt.nn.batch import PackedBatch
from lit_adapt.nn.dropout import matmul_with_dropout
from lit_adapt.nn.kernels.flash_attention import run_flash_attention, supports_flash_attention
from lit_adapt.nn.kernels.sequence_groups import group_sequences


class AttentionInputs(NamedTuple):
    """One layer's inputs to attention. `query`, `key`, `value` and the output are (tokens, heads, size)."""

    query: Tensor
    key: Tensor
    value: Tensor
    dropout: float
    window_size: int | None = None
    """The maximum distance between a query and the keys that it attends to."""
    is_causal: bool = False
    scale: float | None = None
    """The factor of the attention scores. Default: 1 / sqrt(head_size)."""
    bias: Tensor | None = None
    """(heads, max_seqlen, max_seqlen), added to each sequence's scores."""


AttentionFunction = Callable[[AttentionInputs, PackedBatch, PackedBatch], Tensor]
"""Takes the inputs, the queries' batch and the keys' batch. The batches differ in cross-attention."""


def _make_position_mask(inputs: AttentionInputs, length: int) -> Tensor | None:
    """Return the (length, length) causal or sliding-window mask, or None if nothing is masked."""
    window_size = length if inputs.window_size is None else inputs.window_size
    if not inputs.is_causal and length <= window_size + 1:
        return None
    mask = torch.ones(length, length, dtype=torch.bool, device=inputs.query.device)
    return mask.triu(-window_size).tril(0 if inputs.is_causal else window_size)


def _make_mask(inputs: AttentionInputs, length: int, key_mask: Tensor | None) -> Tensor | None:
    """Return the mask for padded scores: boolean, or additive if `inputs` has a bias."""
    mask = _make_position_mask(inputs, length)
    if key_mask is not None:
        # Padding may attend to padding, because a fully masked row is NaN in some kernels.
        mask = key_mask if mask is None else mask & (key_mask | ~key_mask.mT)
    if inputs.bias is None:
        return mask
    bias = inputs.bias[None, :, :length, :length]
    return bias if mask is None else bias.masked_fill(~mask, -torch.inf)


def _attend_fused(
    inputs: AttentionInputs, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None
) -> Tensor:
    """Attend over `q`, `k` and `v` of shape (sequences, heads, length, head_size).

    `key_mask` is (sequences, 1, 1, length), and false at padding.
    """
    if inputs.is_causal and inputs.window_size is None and inputs.bias is None:
        # Padding comes last, so the causal mask already excludes it.
        return F.scaled_dot_product_attention(q, k, v, None, inputs.dropout, True, scale=inputs.scale)
    mask = _make_mask(inputs, q.shape[2], key_mask)
    return F.scaled_dot_product_attention(q, k, v, mask, inputs.dropout, scale=inputs.scale)


def _attend_unfused(
    inputs: AttentionInputs, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None
) -> Tensor:
    """Like `_attend_fused`, for a `q` that is already scaled. torch's fused CPU kernel has no dropout."""
    scores = q @ k.mT
    if (mask := _make_mask(inputs, q.shape[2], key_mask)) is not None:
        scores = scores.add_(mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf))
    return matmul_with_dropout(scores.softmax(dim=-1), v.contiguous(), inputs.dropout)


def attend_in_groups(inputs: AttentionInputs, query_batch: PackedBatch, key_batch: PackedBatch) -> Tensor:
    """Attend with one call per group of similar lengths, which minimises the arithmetic on a CPU."""
    # The fused kernel's backward pass is three times slower in bf16.
    is_unfused = inputs.dropout or (inputs.value.requires_grad and inputs.value.dtype == torch.bfloat16)
    query = inputs.query * (inputs.scale or inputs.query.shape[-1] ** -0.5) if is_unfused else inputs.query
    query_layout, key_layout = group_sequences(tuple(query_batch.lengths), tuple(key_batch.lengths))
    groups = (
        query_layout.split_heads(query),
        key_layout.split_heads(inputs.key),
        key_layout.split_heads(inputs.value),
    )
    attend = partial(_attend_unfused if is_unfused else _attend_fused, inputs)
    return query_layout.join_heads(list(map(attend, *groups, key_layout.masks)))


def attend_padded(inputs: AttentionInputs, query_batch: PackedBatch, key_batch: PackedBatch) -> Tensor:
    """Attend with one call on padded copies of `inputs`, which minimises the kernel launches on a GPU."""
    padded_qkv = query_batch.pad(inputs.query), key_batch.pad(inputs.key), key_batch.pad(inputs.value)
    q, k, v = (heads.transpose(1, 2) for heads in padded_qkv)
    has_padding = min(key_batch.lengths) < max(key_batch.lengths)
    key_mask = key_batch.make_padding_mask()[:, None, None, :] if has_padding else None
    return query_batch.unpad(_attend_fused(inputs, q, k, v, key_mask).transpose(1, 2))


def attend_packed(inputs: AttentionInputs, query_batch: PackedBatch, key_batch: PackedBatch) -> Tensor:
    """Attend with variable-length FlashAttention if it supports `inputs`, and else with `attend_padded`."""
    q, k, v, dropout, window_size, is_causal, scale, bias = inputs
    if bias is None and len(v) and supports_flash_attention(v.device, v.dtype, v.shape[-1]):
        return run_flash_attention(q, k, v, query_batch, key_batch, dropout, is_causal, scale, window_size)
    return attend_padded(inputs, query_batch, key_batch)


def select_attention(device: torch.device) -> AttentionFunction:
    """Return the fastest attention function for `device`."""
    return {"cpu": attend_in_groups, "cuda": attend_packed}.get(device.type, attend_padded)
