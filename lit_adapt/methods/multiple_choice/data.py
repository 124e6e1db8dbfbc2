"""Tokenized questions and their batches. All options of a question are in one micro-batch, on one rank."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lit_adapt.data.base import BatchDataset
from lit_adapt.data.token_store import TokenStore, TokenWriter
from lit_adapt.datasets.choices import count_options
from lit_adapt.methods.multiple_choice.model import encode_questions, make_option_indices
from lit_adapt.nn.batch import MicroBatch, pack_sequences

_QUESTION_CHUNK_SIZE = 256


class QuestionStore:
    """A `SequenceStore` of questions. Each has `option_counts` consecutive sequences of `sequences`."""

    def __init__(self, sequences: TokenStore, option_counts: np.ndarray) -> None:
        self.sequences = sequences
        self.option_counts = option_counts
        self._start_indices = np.cumsum(option_counts) - option_counts
        self.lengths = np.add.reduceat(sequences.lengths, self._start_indices)

    def __len__(self) -> int:
        return len(self.option_counts)

    def __getitem__(self, index: int) -> np.ndarray:
        return np.concatenate(
            [self.sequences[sequence_index] for sequence_index in self.get_sequence_indices([index])]
        )

    def get_sequence_indices(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the indices in `sequences` of all options of the questions at `indices`."""
        return np.concatenate(
            [self._start_indices[index] + np.arange(self.option_counts[index]) for index in indices]
        )

    def get_token_types(self, indices: np.ndarray) -> list[np.ndarray] | None:
        """Return the token type ids of each option of the questions at `indices`, if there are any."""
        return self.sequences.get_token_types(self.get_sequence_indices(indices))


def tokenize_questions(
    rows: Sequence[Sequence[str]], tokenizer: Any, directory: Path, max_length: int, position_limit: int
) -> tuple[QuestionStore, int]:
    """Write `rows` to `directory` as `encode_questions` does. Return their store and truncation count."""
    truncated_count = 0
    with TokenWriter(directory, len(tokenizer)) as writer:
        for chunk in batched(rows, _QUESTION_CHUNK_SIZE):
            encoded = encode_questions(tokenizer, chunk, max_length, position_limit)
            writer.write(encoded.input_ids, encoded.token_type_ids)
            truncated_count += encoded.num_truncated
    return QuestionStore(TokenStore(directory), np.array(list(map(count_options, rows)))), truncated_count


class ChoiceDataset(BatchDataset):
    """The questions of `store`, with `targets`: option indices, or (questions, options) soft labels."""

    store: QuestionStore

    def __init__(self, store: QuestionStore, targets: np.ndarray, micro_batch_tokens: int) -> None:
        super().__init__(store, None, micro_batch_tokens)
        self.targets = targets.astype(np.int64 if targets.ndim == 1 else np.float32)
        self._width = int(store.option_counts.max()) if targets.ndim == 1 else targets.shape[1]

    def collate(self, indices: np.ndarray, epoch: int) -> MicroBatch:
        sequences = [self.store.sequences[index] for index in self.store.get_sequence_indices(indices)]
        batch = pack_sequences(sequences, self.store.get_token_types(indices))
        option_indices = make_option_indices(self.store.option_counts[indices], self._width)
        targets = torch.from_numpy(self.targets[indices])
        return MicroBatch(batch, targets, batch.start_indices[option_indices[:, 0]], details=option_indices)
