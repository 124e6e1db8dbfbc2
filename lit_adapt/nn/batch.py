"""Packed batches, which have no padding."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

IGNORE_INDEX = -100
"""A token target that adds nothing to the loss, as in transformers."""


class PackedBatch(NamedTuple):
    """Sequences concatenated into one dimension of tokens."""

    input_ids: Tensor  # (tokens,)
    token_type_ids: Tensor | None  # (tokens,)
    positions: Tensor  # (tokens,), from 0 in each sequence
    sequence_ids: Tensor  # (tokens,), the index of each token's sequence
    start_indices: Tensor  # (sequences,)
    cu_seqlens: Tensor  # (sequences + 1,), cumulative lengths in int32, as FlashAttention takes them
    lengths: list[int]  # on the host, so that reading them never synchronises with a GPU

    def pad(self, values: Tensor, padding_value: float = 0) -> Tensor:
        """Convert `values` from (tokens, ...) to (sequences, max_seqlen, ...)."""
        padded = values.new_full((len(self.lengths), max(self.lengths), *values.shape[1:]), padding_value)
        return padded.index_put((self.sequence_ids, self.positions), values)

    def unpad(self, padded: Tensor) -> Tensor:
        """Convert `padded` from (sequences, max_seqlen, ...) to (tokens, ...)."""
        return padded[self.sequence_ids, self.positions]

    def make_padding_mask(self) -> Tensor:
        """Return a (sequences, max_seqlen) mask that is false at padding."""
        return self.pad(torch.ones_like(self.input_ids, dtype=torch.bool))

    def average_tokens(self, values: Tensor) -> Tensor:
        """Return each sequence's mean of `values`, from (tokens, width) to (sequences, width)."""
        return self.pad(values).sum(dim=1) / self.make_padding_mask().sum(dim=1, keepdim=True)

    def split_sequences(self) -> list[np.ndarray]:
        """Return the token ids of each sequence."""
        return [token_ids.numpy() for token_ids in self.input_ids.cpu().split(self.lengths)]

    def find_last_tokens(self, pad_token_id: int | None) -> Tensor:
        """Return the index of each sequence's last token. Like transformers, skip trailing `pad_token_id`."""
        positions = self.positions
        if pad_token_id is not None:
            positions = positions * (self.input_ids != pad_token_id)
        return self.start_indices + self.pad(positions).amax(dim=1)

    def average_over_windows(self, forward: Callable[["PackedBatch"], Tensor], max_length: int) -> Tensor:
        """Return each sequence's mean output of `forward` over its windows of up to `max_length` tokens.

        `nn.encoding` describes the layout of the windows.
        """
        if max(self.lengths) <= max_length:
            return forward(self)
        window_counts = -(-np.array(self.lengths) // max_length)
        window_lengths = np.repeat(self.lengths // window_counts, window_counts)
        windows = _make_packed_batch(self.input_ids, self.token_type_ids, window_lengths)
        outputs = forward(windows.to(self.input_ids.device)).float()
        return torch.stack([rows.mean(dim=0) for rows in outputs.split(window_counts.tolist())])

    def to(self, device: torch.device) -> "PackedBatch":
        fields: list = [
            field.to(device, non_blocking=device.type == "cuda") if isinstance(field, Tensor) else field
            for field in self
        ]
        return PackedBatch(*fields)


class MicroBatch(NamedTuple):
    """The inputs and targets of one forward pass in training or validation."""

    tokens: PackedBatch
    targets: Tensor  # (targets, ...)
    target_indices: Tensor  # (targets,), indices into `tokens`
    is_dummy: bool = False
    """Whether it has no targets, and only keeps a rank without examples synchronised with the others."""
    auxiliary_targets: Tensor | None = None
    """The targets of a second loss, which is averaged separately."""
    auxiliary_indices: Tensor | None = None
    source: PackedBatch | None = None
    """The encoder's input in an encoder-decoder. `tokens` is then the decoder's input."""
    details: Any = None
    """Data specific to the module, such as the references to score generated text against."""

    def count_targets(self) -> tuple[int, int]:
        """Return the numbers of targets and of auxiliary targets."""
        return len(self.targets), 0 if self.auxiliary_targets is None else len(self.auxiliary_targets)

    def count_tokens(self) -> int:
        """Return the number of input tokens, or 0 for a dummy batch."""
        if self.is_dummy:
            return 0
        return len(self.tokens.input_ids) + (len(self.source.input_ids) if self.source else 0)

    def to_dummy_batch(self) -> "MicroBatch":
        """Return a copy with the same inputs and no targets."""
        fields: list = [field[:0] if isinstance(field, Tensor) else field for field in self]
        return MicroBatch(*fields)._replace(is_dummy=True)


def pack_sequences(sequences: Sequence, token_types: Sequence | None = None) -> PackedBatch:
    """Concatenate `sequences` of token ids, and their `token_types` if given."""

    def concatenate_ids(arrays: Sequence) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays, dtype=np.int64))

    lengths = np.array([len(sequence) for sequence in sequences])
    token_type_ids = None if token_types is None else concatenate_ids(token_types)
    return _make_packed_batch(concatenate_ids(sequences), token_type_ids, lengths)


def get_attention_mask(inputs: Mapping[str, Tensor]) -> Tensor:
    """Return the boolean `attention_mask` of a transformers batch, which is all true if it has none."""
    return inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()


def pack_padded_inputs(inputs: Mapping[str, Tensor]) -> PackedBatch:
    """Remove the padding from `inputs`, a batch as a transformers tokenizer or collator returns it."""
    mask = get_attention_mask(inputs)
    token_type_ids = inputs["token_type_ids"][mask] if "token_type_ids" in inputs else None
    lengths = mask.sum(dim=1).cpu().numpy()
    return _make_packed_batch(inputs["input_ids"][mask], token_type_ids, lengths).to(mask.device)


def _make_packed_batch(input_ids: Tensor, token_type_ids: Tensor | None, lengths: np.ndarray) -> PackedBatch:
    start_indices = np.cumsum(lengths) - lengths
    sequence_ids = np.repeat(np.arange(len(lengths)), lengths)
    return PackedBatch(
        input_ids=input_ids,
        token_type_ids=token_type_ids,
        positions=torch.from_numpy(np.arange(len(sequence_ids)) - start_indices[sequence_ids]),
        sequence_ids=torch.from_numpy(sequence_ids),
        start_indices=torch.from_numpy(start_indices),
        cu_seqlens=torch.from_numpy(np.append(start_indices, len(sequence_ids)).astype(np.int32)),
        lengths=lengths.tolist(),
    )


def get_next_token_targets(tokens: PackedBatch) -> tuple[Tensor, Tensor]:
    """Return the causal-LM targets of `tokens`, and the indices of the tokens that predict them."""
    indices = tokens.positions.nonzero()[:, 0] - 1
    return tokens.input_ids[indices + 1], indices


def make_seq2seq_batch(sources: list[np.ndarray], targets: list[np.ndarray]) -> MicroBatch:
    """Return the micro-batch in which an encoder-decoder reads `sources` and predicts all of `targets`."""
    tokens = pack_sequences(targets)
    target_indices = torch.arange(len(tokens.input_ids))
    return MicroBatch(tokens, tokens.input_ids, target_indices, source=pack_sequences(sources))


def group_by_tokens(lengths: np.ndarray, token_budget: int) -> list[np.ndarray]:
    """Return the indices of `lengths`, longest first, in groups of at most `token_budget` tokens.

    A longer sequence forms its own group. With padding, a group has at most twice `token_budget` tokens,
    which bounds the memory of the padded paths.
    """
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    split_indices = []
    token_count = sequence_count = max_seqlen = 0
    for index, length in enumerate(lengths[order].tolist()):
        is_full = token_count + length > token_budget or (sequence_count + 1) * max_seqlen > 2 * token_budget
        if sequence_count and is_full:
            split_indices.append(index)
            token_count = sequence_count = max_seqlen = 0
        token_count += length
        sequence_count += 1
        max_seqlen = max(max_seqlen, length)
    return np.split(order, split_indices) if len(order) else []
