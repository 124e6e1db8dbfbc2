"""CUDA graphs over micro-batches that are padded to static shapes.

On a small batch a GPU finishes each kernel sooner than Python can launch the next, and a graph replaces all
those launches by one. A graph has static shapes, so token and target counts are rounded up to buckets.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lit_adapt.nn.batch import IGNORE_INDEX, MicroBatch, PackedBatch

MAX_PADDED_TOKENS = 16_384
"""The maximum tokens per update. Above it, kernel execution time exceeds launch time."""
_MIN_BUCKET_STEP = 128
_BUCKETS_PER_DOUBLING = 32
_MAX_SEQLEN_STEP = MAX_PADDED_TOKENS // _BUCKETS_PER_DOUBLING  # so that it also bounds the dummy sequence
_MAX_GRAPH_COUNT = 128


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def _get_bucket_size(length: int) -> int:
    """Return the smallest bucket size that is greater than `length`."""
    bucket_step = max(_MIN_BUCKET_STEP, 2 ** length.bit_length() // (2 * _BUCKETS_PER_DOUBLING))
    return _round_up(length + 1, bucket_step)


def _append_padding(values: Tensor, padded_length: int, padding_value: int) -> Tensor:
    padded = np.full(padded_length, padding_value, values.numpy().dtype)
    padded[: len(values)] = values.numpy()
    return torch.from_numpy(padded)


def _pad_tokens(tokens: PackedBatch) -> PackedBatch:
    """Append a dummy sequence that brings `tokens` to a bucket size. `lengths` then only has upper bounds."""
    token_count = len(tokens.input_ids)
    sequence_count = len(tokens.lengths)
    bucket_size = _get_bucket_size(token_count)
    token_type_ids = tokens.token_type_ids
    return PackedBatch(
        # A token of the batch, because an `EmbeddingSubset` may lack the padding token.
        input_ids=_append_padding(tokens.input_ids, bucket_size, int(tokens.input_ids[0])),
        token_type_ids=None if token_type_ids is None else _append_padding(token_type_ids, bucket_size, 0),
        positions=_append_padding(tokens.positions, bucket_size, 0),
        sequence_ids=_append_padding(tokens.sequence_ids, bucket_size, sequence_count),
        start_indices=_append_padding(tokens.start_indices, sequence_count + 1, token_count),
        cu_seqlens=_append_padding(tokens.cu_seqlens, sequence_count + 2, bucket_size),
        lengths=[_round_up(max(tokens.lengths), _MAX_SEQLEN_STEP)] + [1] * sequence_count,
    )


def _pad_targets(targets: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    bucket_size = _get_bucket_size(len(targets))
    return _append_padding(targets, bucket_size, IGNORE_INDEX), _append_padding(indices, bucket_size, 0)


def pad_to_buckets(micro_batch: MicroBatch, *, has_token_targets: bool) -> MicroBatch:
    """Return `micro_batch`, which is on the host, padded to bucket sizes.

    The tokens get one more sequence, which no target refers to. The auxiliary targets, and with
    `has_token_targets` the main targets, are padded with `IGNORE_INDEX`.
    """
    padded = micro_batch._replace(tokens=_pad_tokens(micro_batch.tokens))
    if has_token_targets:
        targets, indices = _pad_targets(padded.targets, padded.target_indices)
        padded = padded._replace(targets=targets, target_indices=indices)
    if padded.auxiliary_targets is not None and padded.auxiliary_indices is not None:
        targets, indices = _pad_targets(padded.auxiliary_targets, padded.auxiliary_indices)
        padded = padded._replace(auxiliary_targets=targets, auxiliary_indices=indices)
    return padded


@dataclass
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    input_buffers: list[Tensor]
    output: Tensor


class CudaGraphRunner:
    """Runs `function` on `device`, as one CUDA graph per combination of input shapes.

    The first call with given shapes runs eagerly, so that lazy initialisation, which cannot be captured, has
    happened by the second call, which captures. Eager calls and replays compute the same values, random ones
    included, so results do not depend on which graphs exist.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self.function = function
        self.device = device
        self.graphs: dict[Hashable, _CapturedGraph] = {}
        self._seen_signatures: set[Hashable] = set()
        self._memory_pool: Any = None

    def run(self, *inputs: Any, can_capture: bool = True) -> Tensor:
        """Return `function(*inputs)`, after moving the host tensors nested in `inputs` to the device."""
        leaves, structure = pytree.tree_flatten(inputs)
        signature = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if (captured := self.graphs.get(signature)) is None:
            leaves = [
                leaf.to(self.device, non_blocking=True) if isinstance(leaf, Tensor) else leaf
                for leaf in leaves
            ]
            device_inputs = pytree.tree_unflatten(leaves, structure)
            is_repeated = signature in self._seen_signatures
            self._seen_signatures.add(signature)
            if not (can_capture and is_repeated and len(self.graphs) < _MAX_GRAPH_COUNT):
                return self.function(*device_inputs)
            captured = self.graphs[signature] = self._capture_graph(device_inputs)
        else:
            for buffer, tensor in zip(captured.input_buffers, _select_tensors(leaves), strict=True):
                buffer.copy_(tensor, non_blocking=True)
        captured.graph.replay()
        # The graphs share one memory pool, so the next replay of any graph may overwrite this output.
        return captured.output.clone()

    def _capture_graph(self, inputs: tuple) -> _CapturedGraph:
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which synchronises and empties the allocator's cache for each capture.
        # The default error mode would forbid a data loader's thread to pin memory meanwhile.
        graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
        try:
            output = self.function(*inputs)
        finally:
            graph.capture_end()
        self._memory_pool = graph.pool()
        return _CapturedGraph(graph, _select_tensors(pytree.tree_leaves(inputs)), output)


def _select_tensors(leaves: list) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


@cache  # cuBLAS allocates a workspace per stream and never frees it
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


@contextmanager
def use_capture_stream() -> Iterator[None]:
    """Run all CUDA work on a non-default stream, which capturing needs.

    Eager passes use it too, because autograd binds each gradient accumulator to the stream that created it.
    """
    stream = _get_capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()
