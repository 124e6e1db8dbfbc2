"""An n-gram language model of words, with interpolated Kneser-Ney smoothing (Chen and Goodman 1999)."""

from collections.abc import Iterable, Sequence

import numpy as np

from lit_adapt.lexical.vocabulary import Vocabulary, count_words

_DISCOUNT = 0.75
_MAX_VOCABULARY_SIZE = 2**20 - 4  # so that three word ids fit in one int64
_HELD_OUT_FRACTION = 0.1


def build_repeated_word_vocabulary(texts: Iterable[str]) -> Vocabulary:
    """Return the vocabulary of words that occur more than once in `texts`.

    Singletons map to the unknown word, from which a model estimates the out-of-vocabulary rate.
    """
    word_frequencies = count_words(texts).most_common(_MAX_VOCABULARY_SIZE)
    return Vocabulary(sorted(word for word, frequency in word_frequencies if frequency > 1))


class _SumTable:
    """The sum of `values` for each of `keys`, or the key's count without `values`. Other keys map to 0."""

    def __init__(self, keys: np.ndarray, values: np.ndarray | None = None) -> None:
        self.keys, key_indices = np.unique(keys, return_inverse=True)
        self.values = np.bincount(key_indices, values)

    def __getitem__(self, keys: np.ndarray) -> np.ndarray:
        indices = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[indices] == keys, self.values[indices], 0)


class NgramModel:
    """A model of `order` estimated from `texts`: word ids of a `Vocabulary`, encoded with `keep_unknown`."""

    def __init__(self, texts: Sequence[np.ndarray], vocabulary_size: int, order: int = 3) -> None:
        self.order = order
        self.end_id = vocabulary_size + 1
        self.radix = vocabulary_size + 3  # including the unknown, end-of-text and start-of-text ids
        self.tables: list[tuple[_SumTable, _SumTable, _SumTable]] = []
        """From unigrams upward: each n-gram's count, and each context's total and distinct continuations."""
        ngrams = self._encode_ngrams(texts)
        for length in range(order, 0, -1):
            counts = _SumTable(ngrams)
            contexts = counts.keys // self.radix
            self.tables.insert(0, (counts, _SumTable(contexts, counts.values), _SumTable(contexts)))
            # Lower orders use continuation counts: the number of distinct words that precede an n-gram.
            ngrams = counts.keys % self.radix ** (length - 1)

    def _encode_ngrams(self, texts: Sequence[np.ndarray]) -> np.ndarray:
        """Return the n-gram that ends at each word and each end of `texts`, as digits in base `radix`."""
        lengths = _count_targets(texts)
        word_ids = np.insert(np.concatenate(texts).astype(np.int64), np.cumsum(lengths - 1), self.end_id)
        positions = np.arange(len(word_ids)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        ngrams = word_ids
        for distance in range(1, self.order):
            previous_ids = np.where(positions < distance, self.radix - 1, np.roll(word_ids, distance))
            ngrams = ngrams + previous_ids * self.radix**distance
        return ngrams

    def compute_losses(self, texts: Sequence[np.ndarray]) -> np.ndarray:
        """Return the negative log-probability in nats of each of `texts`, including its end-of-text id."""
        # Table lookups are faster with sorted keys.
        unique_ngrams, ngram_indices = np.unique(self._encode_ngrams(texts), return_inverse=True)
        probabilities = np.full(len(unique_ngrams), 1 / (self.radix - 1))
        for length, (counts, context_totals, continuation_counts) in enumerate(self.tables, start=1):
            ngrams = unique_ngrams % self.radix**length
            contexts = ngrams // self.radix
            totals = context_totals[contexts]
            backoff_mass = _DISCOUNT * continuation_counts[contexts]
            discounted_counts = (counts[ngrams] - _DISCOUNT).clip(min=0)
            interpolated = (discounted_counts + backoff_mass * probabilities) / totals.clip(min=1)
            probabilities = np.where(totals > 0, interpolated, probabilities)
        lengths = _count_targets(texts)
        return np.add.reduceat(-np.log(probabilities)[ngram_indices], np.cumsum(lengths) - lengths)


def compute_cross_entropies(samples: Sequence[Sequence[str]]) -> list[list[float | None]]:
    """Return nats per word of a trigram model of each of `samples` (row) on each one's last tenth (column).

    All models share one vocabulary, and train on as many words as the smallest sample has.
    """
    vocabulary = build_repeated_word_vocabulary(text for sample in samples for text in sample)
    train_splits = []
    held_out_splits = []
    for sample in samples:
        texts = list(vocabulary.encode(sample, keep_unknown=True))
        train_count = len(texts) - max(1, int(_HELD_OUT_FRACTION * len(texts)))
        train_splits.append(texts[:train_count])
        held_out_splits.append(texts[train_count:])
    word_budget = min((_count_targets(texts).sum() for texts in train_splits if texts), default=0)
    matrix: list[list[float | None]] = []
    for texts in train_splits:
        text_count = _count_targets(texts).cumsum().searchsorted(word_budget) + 1
        model = NgramModel(texts[:text_count], len(vocabulary)) if texts else None
        matrix.append(
            [
                model.compute_losses(held_out).sum() / _count_targets(held_out).sum() if model else None
                for held_out in held_out_splits
            ]
        )
    return matrix


def _count_targets(texts: Sequence[np.ndarray]) -> np.ndarray:
    """Return the number of predicted ids in each of `texts`: its words and the end-of-text id."""
    return np.array([len(text) + 1 for text in texts])
