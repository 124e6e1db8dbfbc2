"""The DataModule of source texts and their target texts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_adapt.data.base import BaseDataModule, BatchDataset
from lit_adapt.data.token_store import TokenStore
from lit_adapt.nn.batch import MicroBatch, make_seq2seq_batch
from lit_adapt.nn.hardware import CPU_MICRO_BATCH_TOKENS
from lit_adapt.nn.pretrained import silence_transformers

Targets = Sequence[str | Sequence[str]]
"""For each example a text, or several references of which the first is the training target."""


class Seq2SeqDataset(BatchDataset):
    """The source token ids in `store` with their `targets`, which are truncated to `max_length` tokens."""

    def __init__(
        self, store: TokenStore, targets: Targets, tokenizer: Any, max_length: int, micro_batch_tokens: int
    ) -> None:
        if len(store) != len(targets):
            raise ValueError(f"store has {len(store)} examples, but targets has {len(targets)}")
        super().__init__(store, None, micro_batch_tokens)
        self.references = [[target] if isinstance(target, str) else target for target in targets]
        with silence_transformers():
            rows = tokenizer(text_target=[references[0] for references in self.references])["input_ids"]
        # A target that is truncated loses its end token too, or the model would learn to stop mid-sentence.
        self.targets = [np.array(row[:max_length], np.int32) for row in rows]
        self.num_truncated = sum(len(row) > max_length for row in rows)
        self.lengths = store.lengths + np.array([len(row) for row in self.targets], np.int32)

    def collate(self, indices: np.ndarray, epoch: int) -> MicroBatch:
        micro_batch = make_seq2seq_batch(
            [self.store[index] for index in indices], [self.targets[index] for index in indices]
        )
        return micro_batch._replace(details=tuple(self.references[index] for index in indices))


class Seq2SeqDataModule(BaseDataModule):
    """Source and target texts, for a `Seq2SeqModule`.

    Args:
        tokenizer: The model's tokenizer, which encodes the targets.
        train: The sources from `tokenize_examples`, and each one's target or list of references.
        dev: The same for validation.
        max_target_length: The maximum tokens per target.
        batch_size: Examples per update, across all devices.
        seed: The seed of the shuffling.
        micro_batch_tokens: The maximum source and target tokens per forward pass.
        num_workers: DataLoader worker processes.

    Raises:
        ValueError: If the numbers of sources and targets differ.
    """

    train: Seq2SeqDataset

    def __init__(
        self,
        tokenizer: Any,
        train: tuple[TokenStore, Targets],
        dev: tuple[TokenStore, Targets] | None = None,
        *,
        max_target_length: int = 128,
        batch_size: int = 16,
        seed: int = 0,
        micro_batch_tokens: int = CPU_MICRO_BATCH_TOKENS,
        num_workers: int = 0,
    ) -> None:
        options = tokenizer, max_target_length, micro_batch_tokens
        super().__init__(
            Seq2SeqDataset(*train, *options),
            Seq2SeqDataset(*dev, *options) if dev else None,
            batch_size=batch_size,
            seed=seed,
            num_workers=num_workers,
        )
