"""Labelled examples for classification and regression, with input noise and auxiliary LM targets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lit_adapt.data.base import BaseDataModule, BatchDataset, BatchIndices, SequenceStore
from lit_adapt.data.masking import MaskedLMDataset, make_example_rng, make_non_special_mask
from lit_adapt.nn.batch import MicroBatch, get_next_token_targets, pack_sequences
from lit_adapt.nn.hardware import CPU_MICRO_BATCH_TOKENS

Labels = Sequence[float] | np.ndarray
"""Label ids, (examples, labels) indicators or probabilities, or regression targets."""

# Separate random streams from the masked-LM corruption, which uses 1.
_SAMPLING_STREAM = 2
_INPUT_NOISE_STREAM = 3


class InputNoise:
    """Deletes non-special tokens with probability `drop_rate`, and masks the rest with `mask_rate`.

    If `tokenizer` has no mask token, a masked token is replaced by a random token of the same sequence.
    """

    def __init__(
        self, tokenizer: Any, *, mask_rate: float = 0.0, drop_rate: float = 0.0, seed: int = 0
    ) -> None:
        self.mask_rate = mask_rate
        self.drop_rate = drop_rate
        self.seed = seed
        self.mask_id: int | None = tokenizer.mask_token_id
        self._is_non_special = make_non_special_mask(tokenizer)

    def __call__(self, token_ids: np.ndarray, epoch: int, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a masked copy of `token_ids`, and a boolean mask of the tokens that are not deleted.

        Both are determined by the seed, `epoch` and the example's `index`. A text is never deleted entirely.
        """
        rng = make_example_rng(epoch, index, self.seed, _INPUT_NOISE_STREAM)
        positions = np.flatnonzero(self._is_non_special[token_ids])
        masked_positions = positions[rng.random(len(positions)) < self.mask_rate]
        masked_ids = token_ids.astype(np.int64)
        if self.mask_id is None:
            masked_ids[masked_positions] = rng.choice(token_ids[positions], len(masked_positions))
        else:
            masked_ids[masked_positions] = self.mask_id
        deleted_positions = positions[rng.random(len(positions)) < self.drop_rate]
        is_retained = np.ones(len(token_ids), bool)
        is_retained[deleted_positions] = len(deleted_positions) == len(positions)
        return masked_ids, is_retained


class MaskedLMSampler:
    """Samples on average `ratio` examples of `dataset` per labelled example, for an auxiliary loss."""

    def __init__(self, dataset: MaskedLMDataset, ratio: float) -> None:
        self.dataset = dataset
        self.ratio = ratio

    def sample_micro_batches(self, batch_indices: BatchIndices, micro_batch_tokens: int) -> list[MicroBatch]:
        """Return the micro-batches, with auxiliary targets only, for the labelled `batch_indices`."""
        epoch, labelled_indices = batch_indices
        sampled_indices: list[int] = []
        # One generator per labelled example makes an update independent of how ranks shard it.
        for index in labelled_indices:
            rng = make_example_rng(epoch, index, self.dataset.seed, _SAMPLING_STREAM)
            sampled_indices.extend(rng.integers(len(self.dataset), size=int(self.ratio + rng.random())))
        if not sampled_indices:
            return []
        self.dataset.micro_batch_tokens = micro_batch_tokens
        return [
            MicroBatch(
                micro_batch.tokens,
                micro_batch.targets[:0],
                micro_batch.target_indices[:0],
                auxiliary_targets=micro_batch.targets,
                auxiliary_indices=micro_batch.target_indices,
            )
            for micro_batch in self.dataset[epoch, np.array(sampled_indices)]
        ]


class LabelledDataset(BatchDataset):
    """The sequences of `store` with their `labels`. `TaskDataModule` describes the options."""

    def __init__(
        self,
        store: SequenceStore,
        labels: Labels,
        micro_batch_tokens: int,
        *,
        with_next_tokens: bool = False,
        input_noise: InputNoise | None = None,
        masked_lm_sampler: MaskedLMSampler | None = None,
    ) -> None:
        if len(store) != len(labels):
            raise ValueError(f"The store has {len(store)} examples, but there are {len(labels)} labels.")
        super().__init__(store, None, micro_batch_tokens)
        self.with_next_tokens = with_next_tokens
        self.input_noise = input_noise
        self.masked_lm_sampler = masked_lm_sampler
        if input_noise and input_noise.mask_id is not None:
            self.extra_token_ids = [input_noise.mask_id]
        labels = np.asarray(labels)
        if labels.ndim == 1 and labels.dtype.kind != "f":
            self.labels: np.ndarray = labels.astype(np.int64)
        else:
            self.labels = labels.astype(np.float32).reshape(len(labels), -1)

    def collate(self, indices: np.ndarray, epoch: int) -> MicroBatch:
        sequences = [self.store[index] for index in indices]
        token_types = self.store.get_token_types(indices)
        inputs = list(sequences)
        if self.input_noise:
            for row_index, index in enumerate(indices):
                masked_ids, is_retained = self.input_noise(sequences[row_index], epoch, index)
                inputs[row_index] = masked_ids[is_retained]
                sequences[row_index] = sequences[row_index][is_retained]
                if token_types:
                    token_types[row_index] = token_types[row_index][is_retained]
        batch = pack_sequences(inputs, token_types)
        micro_batch = MicroBatch(batch, torch.from_numpy(self.labels[indices]), batch.start_indices)
        if not self.with_next_tokens:
            return micro_batch
        next_ids, next_indices = get_next_token_targets(pack_sequences(sequences))
        return micro_batch._replace(auxiliary_targets=next_ids, auxiliary_indices=next_indices)

    def __getitem__(self, batch_indices: BatchIndices) -> list[MicroBatch]:
        micro_batches = super().__getitem__(batch_indices)
        if self.masked_lm_sampler is None:
            return micro_batches
        # Labelled micro-batches go last: DDP synchronises in the last pass, which must use the label head.
        return (
            self.masked_lm_sampler.sample_micro_batches(batch_indices, self.micro_batch_tokens)
            + micro_batches
        )


class TaskDataModule(BaseDataModule):
    """Training and validation examples for a `ClsFinetuneModule`.

    Args:
        train: A token store and its labels.
        dev: The validation examples in the same form. They get no noise.
        with_next_tokens: Add the next-token targets that a decoder's `lm_weight` requires.
        input_noise: Masks and deletes training tokens, as `mask_rate` and `drop_rate` do.
        masked_lm_sampler: Adds the masked-LM examples that an encoder's `lm_weight` requires.
        batch_size: The number of labelled examples per update, across all devices.
        seed: Determines the order of examples.
        micro_batch_tokens: The maximum number of tokens in one forward pass.
        num_workers: The number of DataLoader worker processes.
    """

    def __init__(
        self,
        train: tuple[SequenceStore, Labels],
        dev: tuple[SequenceStore, Labels] | None = None,
        *,
        with_next_tokens: bool = False,
        input_noise: InputNoise | None = None,
        masked_lm_sampler: MaskedLMSampler | None = None,
        batch_size: int = 16,
        seed: int = 0,
        micro_batch_tokens: int = CPU_MICRO_BATCH_TOKENS,
        num_workers: int = 0,
    ) -> None:
        train_dataset = LabelledDataset(
            *train,
            micro_batch_tokens,
            with_next_tokens=with_next_tokens,
            input_noise=input_noise,
            masked_lm_sampler=masked_lm_sampler,
        )
        super().__init__(
            train_dataset,
            LabelledDataset(*dev, micro_batch_tokens) if dev else None,
            batch_size=batch_size,
            seed=seed,
            num_workers=num_workers,
        )
