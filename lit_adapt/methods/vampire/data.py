"""Bag-of-words token stores and the DataModule for VAMPIRE."""

from collections.abc import Iterable
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from scipy import sparse

from lit_adapt.data.base import BaseDataModule, BatchDataset
from lit_adapt.data.token_store import TokenStore, TokenWriter
from lit_adapt.errors import UserError
from lit_adapt.lexical.vocabulary import Vocabulary
from lit_adapt.nn.batch import MicroBatch, pack_sequences

_MIN_WORDS = 4
_HELD_OUT_FRACTION = 0.05
_MAX_HELD_OUT_TEXTS = 2048
_TEXT_CHUNK_SIZE = 4096
_UNLIMITED_TOKENS = 2**62  # batch norm needs a rank's whole shard in one micro-batch


def store_words(
    texts: Iterable[str], vocabulary: Vocabulary, directory: Path | str, *, max_length: int | None = None
) -> tuple[TokenStore, int]:
    """Write the word ids of `texts` to a token store, one possibly empty sequence per text.

    Args:
        texts: The texts to encode.
        vocabulary: The words to keep. Other words are dropped.
        directory: Where the store is written.
        max_length: The maximum number of word ids per text.

    Returns:
        The store, and the number of texts that were truncated to `max_length`.
    """
    truncated_count = 0
    with TokenWriter(directory, len(vocabulary)) as writer:
        for chunk in batched(vocabulary.encode(texts), _TEXT_CHUNK_SIZE):
            writer.write([word_ids[:max_length] for word_ids in chunk])
            truncated_count += sum(len(word_ids) > max_length for word_ids in chunk) if max_length else 0
    return TokenStore(directory), truncated_count


class BagOfWordsDataset(BatchDataset):
    """Batches in which each text counts as one target."""

    def collate(self, indices: np.ndarray, epoch: int) -> MicroBatch:
        tokens = pack_sequences([self.store[index] for index in indices])
        return MicroBatch(tokens, torch.from_numpy(indices), tokens.start_indices)


class VampireDataModule(BaseDataModule):
    """Training and validation batches for `VampireModule`. 5% of the texts, at most 2,048, are held out.

    Texts of fewer than four in-vocabulary words are skipped, unless most texts are that short.

    Args:
        bags: A store written by `store_words`.
        vocabulary_size: The length of the vocabulary that encoded `bags`.
        batch_size: Texts per update.
        seed: The seed of the shuffling.
        num_workers: DataLoader worker processes.

    Raises:
        UserError: If fewer than three texts have an in-vocabulary word.
    """

    def __init__(
        self,
        bags: TokenStore,
        vocabulary_size: int,
        *,
        batch_size: int = 512,
        seed: int = 0,
        num_workers: int = 0,
    ) -> None:
        lengths = bags.lengths
        if np.count_nonzero(lengths) < 3 or vocabulary_size < 2:
            raise UserError(
                "VAMPIRE needs at least 3 texts with in-vocabulary words and 2 distinct words, but got "
                f"{np.count_nonzero(lengths)} and {vocabulary_size}. Add more text."
            )
        indices = np.flatnonzero(lengths >= min(_MIN_WORDS, np.median(lengths[lengths > 0])))
        indices = indices[np.argsort(bags.checksums[indices], kind="stable")]
        held_out_count = int(np.clip(_HELD_OUT_FRACTION * len(indices), 1, _MAX_HELD_OUT_TEXTS))
        super().__init__(
            BagOfWordsDataset(bags, indices[held_out_count:], _UNLIMITED_TOKENS),
            BagOfWordsDataset(bags, indices[:held_out_count], _UNLIMITED_TOKENS),
            batch_size=batch_size,
            seed=seed,
            num_workers=num_workers,
        )
        csr_arrays = (np.ones(len(bags.tokens), np.float32), bags.tokens, np.r_[0, lengths.cumsum()])
        counts = sparse.csr_array(csr_arrays, shape=(len(bags), vocabulary_size)).tocsc()
        counts.sum_duplicates()
        self.word_counts = torch.from_numpy(counts.sum(axis=0))
        """(vocabulary,), each word's frequency."""
        self.occurrence_matrix = counts.sign()
        """(texts, vocabulary), 1 where a text contains a word."""
