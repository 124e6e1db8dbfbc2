"""TF-IDF features of word and character n-grams, and the predictor of the `tfidf` learner."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.formats.files import read_versioned_json, write_json
from lit_adapt.methods.linear.model import LinearPredictor
from lit_adapt.predictors.base import Example
from lit_adapt.predictors.layout import PredictorMetadata

# Character n-grams cover languages written without spaces, and unseen inflections of a word.
_ANALYZER_OPTIONS = (
    {"analyzer": "word", "ngram_range": (1, 2), "token_pattern": r"\w+|[^\w\s]"},
    {"analyzer": "char_wb", "ngram_range": (1, 4)},
)
_MAX_FEATURES = 200_000
_FORMAT = 1
_TERMS_FILE = "tfidf.json"
_IDF_FILE = "idf.npy"


class TfidfFeatures:
    """The concatenated features of each analyzer on each of `column_count` text columns."""

    def __init__(self, column_count: int) -> None:
        self.vectorizers = [
            (
                column,
                TfidfVectorizer(sublinear_tf=True, max_features=_MAX_FEATURES, dtype=np.float32, **options),
            )
            for column in range(column_count)
            for options in _ANALYZER_OPTIONS
        ]

    def transform(self, examples: Sequence[Example], *, fit: bool = False) -> sparse.csr_matrix:
        """Return the features of `examples`. With `fit`, first learn the terms and their IDF from them."""
        blocks = []
        for column, vectorizer in self.vectorizers:
            texts = [example[column] for example in examples]
            blocks.append(vectorizer.fit_transform(texts) if fit else vectorizer.transform(texts))
        return sparse.hstack(blocks, format="csr")

    def save(self, model_directory: Path) -> None:
        """Write the terms and their IDF to `model_directory`."""
        terms = [vectorizer.get_feature_names_out().tolist() for _, vectorizer in self.vectorizers]
        idf = np.concatenate([vectorizer.idf_ for _, vectorizer in self.vectorizers])
        write_json(model_directory / _TERMS_FILE, {"format": _FORMAT, "terms": terms})
        np.save(model_directory / _IDF_FILE, idf)

    @classmethod
    def load(cls, model_directory: Path, column_count: int) -> Self:
        """Return the features that `save` wrote to `model_directory`, for `column_count` text columns."""
        features = cls(column_count)
        idf = np.load(model_directory / _IDF_FILE, allow_pickle=False)
        term_lists = read_versioned_json(model_directory / _TERMS_FILE, _FORMAT)["terms"]
        offset = 0
        for (_, vectorizer), terms in zip(features.vectorizers, term_lists, strict=True):
            vectorizer.set_params(vocabulary=terms)
            vectorizer.idf_ = idf[offset : offset + len(terms)]
            offset += len(terms)
        return features


class TfidfPredictor(LinearPredictor):
    """A linear model on `TfidfFeatures`."""

    def __init__(self, model_directory: Path, metadata: PredictorMetadata, trainer: TrainerConfig) -> None:
        features = TfidfFeatures.load(model_directory, len(metadata["text"]))
        super().__init__(model_directory, metadata, features.transform)
