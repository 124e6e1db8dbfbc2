"""The base dataset and DataModule: the order of examples, and the division of an update.

Each item of a data loader is this rank's shard of one update, as a list of micro-batches that each fit a
token budget. An update is a pure function of the seed and its index, so resuming is a seek.
"""

import copy
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import lightning
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lit_adapt import interrupts
from lit_adapt.nn.batch import MicroBatch, group_by_tokens

BatchIndices = tuple[int, np.ndarray]
"""An epoch, and the store indices of the examples in one batch."""

_VALIDATION_BATCH_SIZE_PER_RANK = 256


class SequenceStore(Protocol):
    """A `TokenStore`, or an in-memory equivalent."""

    @property
    def lengths(self) -> np.ndarray: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> np.ndarray: ...
    def get_token_types(self, indices: np.ndarray) -> list[np.ndarray] | None: ...


class BatchDataset(Dataset, ABC):
    """The sequences of `store` at `indices`, or all of them. It is indexed by `BatchIndices`."""

    extra_token_ids: Sequence[int] = ()
    """Tokens that `collate` may put in a batch although they are not in `store`, such as the mask token."""

    def __init__(self, store: SequenceStore, indices: np.ndarray | None, micro_batch_tokens: int) -> None:
        self.store = store
        self.indices = np.arange(len(store)) if indices is None else indices
        self.micro_batch_tokens = micro_batch_tokens
        self.lengths = store.lengths
        """The number of tokens that each example adds to a batch."""

    @abstractmethod
    def collate(self, indices: np.ndarray, epoch: int) -> MicroBatch:
        """Return the inputs and targets of the examples at the store's `indices` in `epoch`."""

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, batch_indices: BatchIndices) -> list[MicroBatch]:
        epoch, indices = batch_indices
        if not len(indices):
            return [self.collate(self.indices[:1], epoch).to_dummy_batch()]
        groups = group_by_tokens(self.lengths[indices], self.micro_batch_tokens)
        return [self.collate(indices[group], epoch) for group in groups]


def iterate_shuffled_batches(
    indices: np.ndarray,
    batch_size: int,
    seed: int,
    updates: range,
    sample_epoch: Callable[[np.random.Generator], np.ndarray] | None = None,
) -> Iterator[BatchIndices]:
    """Yield the batch of each of `updates`. The last batch of an epoch may be smaller than `batch_size`.

    An epoch is a permutation of `indices`, or the equally long result of `sample_epoch`.
    """
    updates_per_epoch = math.ceil(len(indices) / batch_size)
    order = None
    for update in updates:
        epoch, batch_index = divmod(update, updates_per_epoch)
        if order is None or batch_index == 0:
            rng = np.random.default_rng([seed, epoch])
            order = sample_epoch(rng) if sample_epoch else rng.permutation(indices)
        yield epoch, order[batch_index * batch_size : (batch_index + 1) * batch_size]


def get_rank_shard(lengths: np.ndarray, rank: int, world_size: int) -> np.ndarray:
    """Return the indices of `lengths` for `rank`. Longest first, each goes to the rank with fewest tokens."""
    if world_size == 1:
        return np.arange(len(lengths))
    token_counts = np.zeros(world_size, np.int64)
    rank_assignments = np.empty(len(lengths), int)
    for index in np.argsort(-lengths, kind="stable"):
        rank_assignments[index] = token_counts.argmin()
        token_counts[rank_assignments[index]] += lengths[index]
    return np.flatnonzero(rank_assignments == rank)


class TokenBalancedSampler(DistributedSampler):
    """Yields one rank's shard of each batch. Lightning does not shard a `DistributedSampler` again."""

    def __init__(
        self,
        dataset: BatchDataset,
        iterate_batches: Callable[[], Iterable[BatchIndices]],
        batch_count: int,
        rank: int,
        world_size: int,
    ) -> None:
        super().__init__(dataset, world_size, rank)
        self.lengths = dataset.lengths
        self.iterate_batches = iterate_batches
        self.batch_count = batch_count

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[BatchIndices]:
        for epoch, indices in self.iterate_batches():
            yield epoch, indices[get_rank_shard(self.lengths[indices], self.rank, self.num_replicas)]


class BaseDataModule(lightning.LightningDataModule):
    """Loads `train` in shuffled updates of `batch_size` examples, and `validation` sorted by length."""

    updates: range | None = None
    """If set, the training loader yields these updates, across epochs. Otherwise it yields one epoch."""
    is_host_batch: Callable[[list[MicroBatch]], bool] | None = None
    """If set, it selects the training batches that the module moves to the device itself."""

    def __init__(
        self,
        train: BatchDataset,
        validation: BatchDataset | None,
        *,
        batch_size: int,
        seed: int,
        num_workers: int,
    ) -> None:
        super().__init__()
        if validation is None:
            validation = copy.copy(train)
            validation.indices = train.indices[:0]
        self.train = train
        self.validation = validation
        self.batch_size = batch_size
        self.seed = seed
        self.num_workers = num_workers

    def iterate_batch_indices(self, updates: range) -> Iterator[BatchIndices]:
        """Yield the training batch of each of `updates`, before it is sharded."""
        return iterate_shuffled_batches(self.train.indices, self.batch_size, self.seed, updates)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if self.is_host_batch and self.trainer and self.trainer.training and self.is_host_batch(batch):
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def train_dataloader(self) -> DataLoader:
        updates_per_epoch = math.ceil(len(self.train) / self.batch_size)

        def iterate_batches() -> Iterator[BatchIndices]:
            # Lightning calls `set_epoch` after workers have begun to load, so the epoch is read here.
            start = updates_per_epoch * (self.trainer.current_epoch if self.trainer else 0)
            return self.iterate_batch_indices(self.updates or range(start, start + updates_per_epoch))

        # Lightning counts the updates before a checkpoint as part of the loader's length.
        batch_count = self.updates.stop if self.updates else updates_per_epoch
        return self._make_loader(self.train, iterate_batches, batch_count)

    def val_dataloader(self) -> DataLoader:
        indices = self.validation.indices
        indices = indices[np.argsort(-self.validation.lengths[indices], kind="stable")]
        batch_size = _VALIDATION_BATCH_SIZE_PER_RANK * (self.trainer.world_size if self.trainer else 1)
        batches = [(0, indices[start : start + batch_size]) for start in range(0, len(indices), batch_size)]
        return self._make_loader(self.validation, batches.copy, len(batches))

    def _make_loader(
        self, dataset: BatchDataset, iterate_batches: Callable[[], Iterable[BatchIndices]], batch_count: int
    ) -> DataLoader:
        trainer = self.trainer
        rank, world_size = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        is_cuda = trainer is not None and trainer.strategy.root_device.type == "cuda"
        return DataLoader(
            dataset,
            sampler=TokenBalancedSampler(dataset, iterate_batches, batch_count, rank, world_size),
            batch_size=None,
            collate_fn=list,
            num_workers=self.num_workers,
            # With Python's default start method, each worker would import torch and the user's script again.
            multiprocessing_context="fork" if self.num_workers and sys.platform == "linux" else None,
            # Only `training.trainer.fit` sets `updates`, and it stops the workers itself after saving.
            worker_init_fn=interrupts.ignore_signals if self.updates else None,
            # Without a worker there is no pinning thread, and pinning is only one more copy.
            pin_memory=is_cuda and self.num_workers > 0,
        )
