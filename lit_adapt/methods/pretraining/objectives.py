"""Datasets for next-sentence prediction, causal LM and span corruption. Masked LM is in `data.masking`."""

from typing import Any

import numpy as np
import torch

from lit_adapt.data.base import BatchDataset, SequenceStore
from lit_adapt.data.masking import MaskedLMDataset, make_example_rng, make_non_special_mask, sample_spans
from lit_adapt.errors import UserError
from lit_adapt.nn.batch import MicroBatch, get_next_token_targets, make_seq2seq_batch, pack_sequences

_MAX_SENTINEL_COUNT = 100
_NEGATIVE_RANK_RADIUS = 32
"""The maximum difference in length rank between an example and a candidate for its negative segment."""


class NextSentenceDataset(MaskedLMDataset):
    """Half of the pairs retain their second segment (target 0), and half get one from another document.

    That segment has about the same length, or the lengths would reveal the target.
    """

    def __init__(self, store: Any, *args: Any) -> None:
        super().__init__(store, *args)
        if len(store.pairs) != len(store):
            raise UserError("next_sentence needs pairs. Make the token store with tokenize_documents.")
        self.document_ids, self.second_lengths = store.pairs.T
        pair_indices = self.indices[self.second_lengths[self.indices] > 0]
        shuffled_indices = np.random.default_rng(0).permutation(pair_indices)
        self.indices_by_length = shuffled_indices[
            np.argsort(self.second_lengths[shuffled_indices], kind="stable")
        ]
        self.length_ranks = np.zeros(len(store), int)
        self.length_ranks[self.indices_by_length] = np.arange(len(pair_indices))
        self.max_seqlen = int(self.lengths.max())

    def collate(self, indices: np.ndarray, epoch: int) -> MicroBatch:
        sequences = []
        token_types = []
        labels = []
        for index in indices:
            first_segment, second_segment = self._split_segments(index)
            if len(second_segment):
                negative_index = self._sample_negative(index, make_example_rng(epoch, index, self.seed, 2))
                labels.append(int(negative_index is not None))
                if negative_index is not None:
                    second_segment = self._split_segments(negative_index)[1][
                        len(first_segment) - self.max_seqlen :
                    ]
            sequences.append(np.r_[first_segment, second_segment])
            token_types.append(np.repeat([0, 1], [len(first_segment), len(second_segment)]))
        micro_batch = self.mask_sequences(sequences, token_types, indices, epoch)
        is_pair = torch.from_numpy(self.second_lengths[indices] > 0)
        return micro_batch._replace(
            auxiliary_targets=torch.tensor(labels, dtype=torch.long),
            auxiliary_indices=micro_batch.tokens.start_indices[is_pair],
        )

    def _split_segments(self, index: int) -> list[np.ndarray]:
        return np.split(self.store[index], [self.lengths[index] - self.second_lengths[index]])

    def _sample_negative(self, index: int, rng: np.random.Generator) -> int | None:
        """With probability 0.5, return the index of a pair from another document than that of `index`."""
        rank = self.length_ranks[index]
        nearest_indices = self.indices_by_length[
            max(0, rank - _NEGATIVE_RANK_RADIUS) : rank + _NEGATIVE_RANK_RADIUS
        ]
        candidates = nearest_indices[self.document_ids[nearest_indices] != self.document_ids[index]]
        return rng.choice(candidates) if len(candidates) and rng.random() < 0.5 else None


class CausalLMDataset(BatchDataset):
    """Each text of a block is a separate sequence, with its own attention and positions."""

    def __init__(
        self,
        store: SequenceStore,
        indices: np.ndarray | None,
        micro_batch_tokens: int,
        eos_token_id: int | None,
    ) -> None:
        super().__init__(store, indices, micro_batch_tokens)
        self.eos_token_id = eos_token_id

    def collate(self, indices: np.ndarray, epoch: int) -> MicroBatch:
        tokens = pack_sequences([text for index in indices for text in self._split_block(self.store[index])])
        return MicroBatch(tokens, *get_next_token_targets(tokens))

    def _split_block(self, block: np.ndarray) -> list[np.ndarray]:
        is_eos = block == self.eos_token_id
        # Some models also begin a text with their EOS token.
        return np.split(block, np.flatnonzero(is_eos[1:-1] & ~is_eos[:-2]) + 2)


def get_sentinel_ids(tokenizer: Any) -> np.ndarray:
    """Return the ids of T5's `<extra_id_N>` tokens in `tokenizer`, if it has any."""
    sentinels = [f"<extra_id_{index}>" for index in range(_MAX_SENTINEL_COUNT)]
    token_ids = tokenizer.convert_tokens_to_ids(sentinels)
    return np.array(
        [token_id for token_id in token_ids if token_id not in (None, tokenizer.unk_token_id)], int
    )


class SpanCorrupter:
    """T5's objective (Raffel et al. 2020): a sentinel replaces each span, and the target lists the spans.

    BART has no sentinels. As in its pretraining, the mask token replaces a span and the target is the text.
    """

    def __init__(self, tokenizer: Any, rate: float = 0.15) -> None:
        self.rate = rate
        self.mask_token_id = tokenizer.mask_token_id
        self.eos_token_id = tokenizer.eos_token_id
        self.sentinel_ids = get_sentinel_ids(tokenizer)
        self.is_non_special = make_non_special_mask(tokenizer)
        if not len(self.sentinel_ids) and self.mask_token_id is None:
            raise UserError(
                f"{tokenizer.name_or_path} has no sentinel or mask token, so it cannot be adapted."
            )

    def __call__(self, token_ids: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the source and the target sequence for `token_ids`."""
        indices = np.flatnonzero(self.is_non_special[token_ids])
        masked_count = min(max(round(self.rate * len(indices)), 1), len(indices))
        span_ids = np.full(len(token_ids), -1)
        span_ids[indices] = sample_spans(len(indices), masked_count, rng, len(self.sentinel_ids))
        is_masked = span_ids >= 0
        is_span_start = np.diff(np.maximum.accumulate(span_ids), prepend=-1) > 0
        has_sentinels = len(self.sentinel_ids) > 0
        placeholders = self.sentinel_ids[span_ids[is_span_start]] if has_sentinels else self.mask_token_id
        source = token_ids.astype(np.int64)
        source[is_span_start] = placeholders
        source = source[is_span_start | ~is_masked]
        if not has_sentinels:
            return source, token_ids
        masked_ids = token_ids[is_masked].astype(np.int64)
        target = np.insert(masked_ids, np.flatnonzero(is_span_start[is_masked]), placeholders)
        return source, np.r_[target, self.eos_token_id]


class SpanCorruptionDataset(BatchDataset):
    """Sources and targets from `corrupter`, which depend on `seed`, the epoch and the example."""

    def __init__(
        self,
        store: SequenceStore,
        indices: np.ndarray | None,
        micro_batch_tokens: int,
        corrupter: SpanCorrupter,
        seed: int,
    ) -> None:
        super().__init__(store, indices, micro_batch_tokens)
        self.corrupter = corrupter
        self.seed = seed

    def collate(self, indices: np.ndarray, epoch: int) -> MicroBatch:
        pairs = [
            self.corrupter(self.store[index], make_example_rng(epoch, index, self.seed)) for index in indices
        ]
        return make_seq2seq_batch([source for source, _ in pairs], [target for _, target in pairs])
