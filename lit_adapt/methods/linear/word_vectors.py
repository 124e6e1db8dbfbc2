"""Static word vectors, stored as JSON and arrays because gensim's own files are pickles."""

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Self

import numpy as np
from scipy import sparse

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.errors import UserError
from lit_adapt.formats.files import read_versioned_json, write_json
from lit_adapt.lexical.words import tokenize_words
from lit_adapt.methods.linear.config import GENSIM_INSTALL_HINT
from lit_adapt.methods.linear.model import LinearPredictor
from lit_adapt.predictors.layout import PredictorMetadata

SUBWORD_LENGTH_RANGE = (3, 6)
_FORMAT = 1
_WORDS_FILE = "words.json"
_VECTORS_FILE = "vectors.npz"


def import_gensim_models() -> ModuleType:
    """Return `gensim.models`. Raises UserError if gensim is not installed."""
    try:
        from gensim import models
    except ImportError as error:
        raise UserError(f"Word vectors need gensim. {GENSIM_INSTALL_HINT}") from error
    return models


class WordVectors:
    """One row of `vectors` for each of `words`.

    fastText also has `subwords`: vectors of hashed character n-grams, for out-of-vocabulary words.
    """

    def __init__(self, words: list[str], vectors: np.ndarray, subwords: np.ndarray | None = None) -> None:
        self.words = words
        self.vectors = vectors
        self.subwords = vectors[:0] if subwords is None else subwords
        self._word_ids = {word: word_id for word_id, word in enumerate(words)}

    def save(self, directory: Path) -> None:
        """Write the words and vectors to `directory`."""
        write_json(directory / _WORDS_FILE, {"format": _FORMAT, "words": self.words})
        np.savez(directory / _VECTORS_FILE, vectors=self.vectors, subwords=self.subwords)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Return the vectors that `save` wrote to `directory`."""
        with np.load(directory / _VECTORS_FILE, allow_pickle=False) as arrays:
            return cls(read_versioned_json(directory / _WORDS_FILE, _FORMAT)["words"], **arrays)

    def embed_examples(self, examples: Sequence[Sequence[str]]) -> np.ndarray:
        """Return the mean word vector of each text column of `examples`, concatenated.

        A text without any word that has a vector gets zeros.
        """
        return np.hstack([self._compute_mean_vectors(column) for column in zip(*examples, strict=True)])

    def _compute_mean_vectors(self, texts: Sequence[str]) -> np.ndarray:
        local_ids: dict[str, int] = {}
        sequences = [
            [local_ids.setdefault(word, len(local_ids)) for word in words if self._has_vector(word)]
            for words in tokenize_words(texts)
        ]
        lengths = np.array([len(sequence) for sequence in sequences])
        weights = np.repeat(1 / lengths.clip(min=1), lengths)
        columns = [local_id for sequence in sequences for local_id in sequence]
        pooling_matrix = sparse.csr_array(
            (weights, columns, np.r_[0, lengths.cumsum()]), shape=(len(texts), len(local_ids))
        )
        local_vectors = np.array([self._get_vector(word) for word in local_ids])
        return pooling_matrix @ local_vectors.reshape(len(local_ids), self.vectors.shape[1])

    def _has_vector(self, word: str) -> bool:
        return len(self.subwords) > 0 or word in self._word_ids

    def _get_vector(self, word: str) -> np.ndarray:
        if word in self._word_ids:
            return self.vectors[self._word_ids[word]]
        fasttext = import_gensim_models().fasttext
        buckets = fasttext.ft_ngram_hashes(word, *SUBWORD_LENGTH_RANGE, len(self.subwords))
        return self.subwords[buckets].mean(axis=0)


class Word2VecPredictor(LinearPredictor):
    """A linear model on the mean of a text's word vectors."""

    def __init__(self, model_directory: Path, metadata: PredictorMetadata, trainer: TrainerConfig) -> None:
        super().__init__(model_directory, metadata, WordVectors.load(model_directory).embed_examples)
