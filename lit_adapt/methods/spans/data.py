"""DataModules of span records: those of one task, or a mixture of several sources."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from lit_adapt.data.base import BaseDataModule, BatchDataset, BatchIndices, iterate_shuffled_batches
from lit_adapt.formats.spans.records import SpanRecord
from lit_adapt.methods.spans.segmentation import Segmentation, learn_segmentation
from lit_adapt.methods.spans.tagging import encode_gold_tags
from lit_adapt.methods.spans.windows import WindowBatch, Windows
from lit_adapt.nn.batch import MicroBatch
from lit_adapt.nn.hardware import CPU_MICRO_BATCH_TOKENS

_QUERY_DROPOUT_RATE = 0.2
"""The fraction of training windows that get a random subset of their queries."""


class TaggingDataset(BatchDataset):
    """`windows` with each word's index in `tags` as its target."""

    store: Windows

    def __init__(self, windows: Windows, tags: Sequence[str], micro_batch_tokens: int) -> None:
        super().__init__(windows, None, micro_batch_tokens)
        tag_ids = {tag: tag_id for tag_id, tag in enumerate(tags)}
        self.targets = [encode_gold_tags(window, tag_ids) for window in windows.items]

    def collate(self, indices: np.ndarray, epoch: int) -> MicroBatch:
        tokens, batch = self.store.make_batch(indices)
        targets = torch.from_numpy(np.concatenate([self.targets[index] for index in indices]))
        return MicroBatch(tokens, targets, batch.slots.positions.nonzero()[:, 0], details=batch)


class TaggingDataModule(BaseDataModule):
    """Records of the kind `tags`, for a `TaggingModule`.

    Args:
        tokenizer: The model's fast tokenizer.
        tags: The model's BIO tags, in the order of its logits.
        train: The training records.
        dev: The validation records.
        segmentation: Where texts are split before tokenization. By default it is learnt from the spans.
        max_length: The maximum tokens per window.
        batch_size: Windows per update, across all devices.
        seed: The seed of the shuffling.
        micro_batch_tokens: The maximum tokens per forward pass.
        num_workers: DataLoader worker processes.
    """

    train: TaggingDataset

    def __init__(
        self,
        tokenizer: Any,
        tags: Sequence[str],
        train: Sequence[SpanRecord],
        dev: Sequence[SpanRecord] = (),
        *,
        segmentation: Segmentation | Literal["learn"] | None = "learn",
        max_length: int = 512,
        batch_size: int = 16,
        seed: int = 0,
        micro_batch_tokens: int = CPU_MICRO_BATCH_TOKENS,
        num_workers: int = 0,
    ) -> None:
        self.segmentation = learn_segmentation(train) if segmentation == "learn" else segmentation

        def make_dataset(records: Sequence[SpanRecord]) -> TaggingDataset:
            windows = Windows(tokenizer, records, max_length, self.segmentation)
            return TaggingDataset(windows, tags, micro_batch_tokens)

        super().__init__(
            make_dataset(train),
            make_dataset(dev) if dev else None,
            batch_size=batch_size,
            seed=seed,
            num_workers=num_workers,
        )


class ReaderDetails(NamedTuple):
    """The `details` of a reader's micro-batch."""

    batch: WindowBatch
    gold: torch.Tensor
    """As `compute_answer_loss` or `compute_mention_loss` takes it."""
    is_question: bool


class ReaderDataset(BatchDataset):
    """`windows` with their gold spans. A micro-batch's `targets` are the `weights` of its windows.

    With a `shuffle_seed`, each prompt's queries are shuffled and sometimes subsampled. Otherwise the reader
    would identify a type by its position in the prompt, and could not be asked for other types.
    """

    store: Windows

    def __init__(
        self,
        windows: Windows,
        micro_batch_tokens: int,
        weights: np.ndarray | None = None,
        shuffle_seed: int | None = None,
    ) -> None:
        super().__init__(windows, None, micro_batch_tokens)
        self.weights = np.ones(len(windows), np.float32) if weights is None else weights.astype(np.float32)
        self.gold_ranges = [window.get_gold_ranges() for window in windows.items]
        self.shuffle_seed = shuffle_seed

    def collate(self, indices: np.ndarray, epoch: int) -> MicroBatch:
        tokens, batch = self.store.make_batch(
            indices, [self._order_queries(index, epoch) for index in indices]
        )
        gold_ranges = [self.gold_ranges[index] for index in indices]
        if is_question := self.store.get_record(indices[0]).kind == "answer":
            # A word's slot is its index plus one, and slot 0 means "no answer".
            gold = torch.tensor([ranges[0][1:] if ranges else (-1, -1) for ranges in gold_ranges]) + 1
        else:
            mentions = [
                (position, *mention) for position, ranges in enumerate(gold_ranges) for mention in ranges
            ]
            gold = torch.tensor(mentions, dtype=torch.long).reshape(-1, 4)
        weights = torch.from_numpy(self.weights[indices])
        return MicroBatch(
            tokens, weights, tokens.start_indices, details=ReaderDetails(batch, gold, is_question)
        )

    def _order_queries(self, index: int, epoch: int) -> Sequence[int]:
        query_count = len(self.store.items[index].record_indices)
        if self.shuffle_seed is None or query_count == 1:
            return range(query_count)
        rng = np.random.default_rng([self.shuffle_seed, epoch, index])
        order = rng.permutation(query_count).tolist()
        return order[: rng.integers(1, query_count)] if rng.random() < _QUERY_DROPOUT_RATE else order

    def compute_positive_rate(self, max_words: int) -> float:
        """Return the smoothed fraction of gold mentions among the spans of up to `max_words` words."""
        positive_count = 1
        candidate_count = 2
        for index in self.indices.tolist():
            if self.store.get_record(int(index)).kind == "mentions":
                window = self.store.items[index]
                span_lengths = range(min(max_words, len(window.words)))
                span_count = sum(len(window.words) - extent for extent in span_lengths)
                candidate_count += span_count * len(window.record_indices)
                positive_count += len(self.gold_ranges[index])
        return min(0.5, positive_count / candidate_count)


class _SourceSampler(NamedTuple):
    """The window indices of one source."""

    positive_indices: np.ndarray
    empty_indices: np.ndarray
    epoch_size: int

    def sample_epoch(self, rng: np.random.Generator) -> np.ndarray:
        empty_count = self.epoch_size - len(self.positive_indices)
        empty_indices = rng.choice(self.empty_indices, empty_count, replace=False)
        return rng.permutation(np.r_[self.positive_indices, empty_indices])


class ReaderDataModule(BaseDataModule):
    """Records of the kinds `answer` and `mentions`, for a `ReaderModule`. Each update is from one source.

    An epoch of a source has all its windows that contain a span, and a new sample of the empty ones.

    Args:
        tokenizer: The model's fast tokenizer.
        sources: The training records of each source. Those of one source have one kind.
        dev: The validation records.
        source_weights: Each source's relative number of updates. Default: its epoch size.
        record_weights: For each source, the loss weight of each record.
        empty_ratio: The maximum number of empty windows per window with a span, in an epoch.
        segmentation: Where texts are split before tokenization. By default it is learnt from the spans.
        max_length: The maximum tokens per window.
        batch_size: Windows per update, across all devices.
        seed: The seed of the shuffling and sampling.
        micro_batch_tokens: The maximum tokens per forward pass.
        num_workers: DataLoader worker processes.
    """

    train: ReaderDataset

    def __init__(
        self,
        tokenizer: Any,
        sources: Sequence[Sequence[SpanRecord]],
        dev: Sequence[SpanRecord] = (),
        *,
        source_weights: Sequence[float] | None = None,
        record_weights: Sequence[np.ndarray] | None = None,
        empty_ratio: float = 2.0,
        segmentation: Segmentation | Literal["learn"] | None = "learn",
        max_length: int = 512,
        batch_size: int = 16,
        seed: int = 0,
        micro_batch_tokens: int = CPU_MICRO_BATCH_TOKENS,
        num_workers: int = 0,
    ) -> None:
        # With row indices that differ between sources, so that no window has records of two.
        records = [
            record._replace(row_index=record.row_index * len(sources) + source_index)
            for source_index, source in enumerate(sources)
            for record in source
        ]
        self.segmentation = learn_segmentation(records) if segmentation == "learn" else segmentation
        windows = Windows(tokenizer, records, max_length, self.segmentation)
        weights = None
        if record_weights:
            flat_weights = np.concatenate(record_weights)
            weights = np.array([flat_weights[window.record_indices].mean() for window in windows.items])
        train = ReaderDataset(windows, micro_batch_tokens, weights, shuffle_seed=seed)
        row_indices = np.array([windows.get_record(index).row_index for index in range(len(windows))])
        has_spans = np.array([bool(ranges) for ranges in train.gold_ranges])
        self.samplers = []
        for source_index in range(len(sources)):
            is_in_source = row_indices % len(sources) == source_index
            positive_indices = np.flatnonzero(is_in_source & has_spans)
            empty_indices = np.flatnonzero(is_in_source & ~has_spans)
            empty_count = min(len(empty_indices), int(empty_ratio * len(positive_indices)))
            epoch_size = max(1, len(positive_indices) + empty_count)
            self.samplers.append(_SourceSampler(positive_indices, empty_indices, epoch_size))
        self.source_weights = np.array(
            source_weights or [sampler.epoch_size for sampler in self.samplers], float
        )
        train.indices = np.concatenate(
            [sampler.sample_epoch(np.random.default_rng(0)) for sampler in self.samplers]
        )
        validation = None
        if dev:
            validation = ReaderDataset(
                Windows(tokenizer, dev, max_length, self.segmentation), micro_batch_tokens
            )
        super().__init__(train, validation, batch_size=batch_size, seed=seed, num_workers=num_workers)

    def iterate_batch_indices(self, updates: range) -> Iterator[BatchIndices]:
        schedule = schedule_sources(self.source_weights, updates.stop)
        streams = [
            iterate_shuffled_batches(
                np.arange(sampler.epoch_size),
                self.batch_size,
                self.seed + 2**32 * source_index,
                range((schedule[: updates.start] == source_index).sum(), updates.stop),
                sampler.sample_epoch,
            )
            for source_index, sampler in enumerate(self.samplers)
        ]
        return (next(streams[source_index]) for source_index in schedule[updates.start :])


def schedule_sources(weights: np.ndarray, update_count: int) -> np.ndarray:
    """Return the source index of each of `update_count` updates, interleaved evenly by their `weights`."""
    virtual_times = [
        (np.arange(math.ceil(update_count * weight / weights.sum()) + 1) + 0.5) / weight for weight in weights
    ]
    source_indices = np.repeat(np.arange(len(weights)), list(map(len, virtual_times)))
    return source_indices[np.argsort(np.concatenate(virtual_times), kind="stable")][:update_count]
