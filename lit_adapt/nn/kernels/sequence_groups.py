"""Groups of neighboring sequences of similar length, which attention on a CPU handles in one call each.

One call per sequence spends its time in the dispatcher, and in bf16 in generating a oneDNN kernel for each
length. One call for the batch spends it on padding.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_MAX_PADDING_SCORE_COUNT = 2048
"""The maximum padding scores per head and group. Computing them costs about one group's dispatch time."""
_MAX_SCORE_COUNT = 2**15  # per head and group, so that a group's scores stay in the processor's cache


class GroupedLayout(NamedTuple):
    """The sequences of a batch, each padded to the longest of its group."""

    shapes: list[tuple[int, int]]
    """Each group's sequence count and padded length."""
    masks: list[Tensor | None]
    """Each group's (sequences, 1, 1, length), true at real tokens. None if it has no padding."""
    source_indices: Tensor | None
    """The token to copy to each padded position. None if no group has padding."""
    real_indices: Tensor | None
    """Each token's padded position."""

    def split_heads(self, heads: Tensor) -> list[Tensor]:
        """Split `heads` (tokens, heads, head_size) into (sequences, heads, length, head_size) groups."""
        padded = heads if self.source_indices is None else heads.index_select(0, self.source_indices)
        groups = padded.split([sequence_count * length for sequence_count, length in self.shapes])
        return [
            group.unflatten(0, shape).transpose(1, 2)
            for group, shape in zip(groups, self.shapes, strict=True)
        ]

    def join_heads(self, groups: list[Tensor]) -> Tensor:
        """Concatenate `groups` into (tokens, heads, head_size), inverting `split_heads`."""
        padded = torch.cat([group.transpose(1, 2).flatten(0, 1) for group in groups])
        return padded if self.real_indices is None else padded.index_select(0, self.real_indices)


@lru_cache(maxsize=4)  # for the layers of one forward pass, and an encoder-decoder's three attention types
@torch.inference_mode(False)  # otherwise a cached tensor could not be used in training
def group_sequences(
    query_lengths: tuple[int, ...], key_lengths: tuple[int, ...]
) -> tuple[GroupedLayout, GroupedLayout]:
    """Return the layouts of the queries and of the keys, which have the same groups."""
    group_starts = [0]
    max_query_length = max_key_length = real_score_count = 0
    for index, (query_length, key_length) in enumerate(zip(query_lengths, key_lengths, strict=True)):
        max_query_length = max(max_query_length, query_length)
        max_key_length = max(max_key_length, key_length)
        real_score_count += query_length * key_length
        score_count = (index + 1 - group_starts[-1]) * max_query_length * max_key_length
        if index and (
            score_count > _MAX_SCORE_COUNT or score_count - real_score_count > _MAX_PADDING_SCORE_COUNT
        ):
            group_starts.append(index)
            max_query_length, max_key_length = query_length, key_length
            real_score_count = query_length * key_length
    return _make_layout(query_lengths, group_starts), _make_layout(key_lengths, group_starts)


def _make_layout(lengths: tuple[int, ...], group_starts: list[int]) -> GroupedLayout:
    is_real = [
        np.arange(group.max()) < group[:, None] for group in np.split(np.array(lengths), group_starts[1:])
    ]
    shapes = [mask.shape for mask in is_real]
    masks = [None if mask.all() else torch.from_numpy(mask)[:, None, None, :] for mask in is_real]
    is_real_flat = torch.from_numpy(np.concatenate([mask.ravel() for mask in is_real]))
    if is_real_flat.all():
        return GroupedLayout(shapes, masks, None, None)
    # Padding repeats its sequence's last token, so that it is finite.
    return GroupedLayout(shapes, masks, is_real_flat.cumsum(0) - 1, is_real_flat.nonzero()[:, 0])
