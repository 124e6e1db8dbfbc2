"""Selection by a domain classifier: logistic regression on hashed TF-IDF of word unigrams and bigrams.

The features exclude case, punctuation and markup, so formatting cannot separate task texts from pool texts.
A text's score is the log-odds that it comes from the task.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from lit_adapt.datasets.corpus import batch_by_characters
from lit_adapt.datasets.pool import Pool
from lit_adapt.errors import UserError
from lit_adapt.lexical.words import CHARACTER_CHUNK_SIZE, find_words, hash_bigrams
from lit_adapt.methods.selection.ranking import Ranking
from lit_adapt.progress import create_progress_bar

_HASH_BITS = 20
_BUCKET_COUNT = 2**_HASH_BITS
_MIN_NEGATIVES = 20_000
_MAX_TRAINING_CHARACTERS = 2**25  # for each of the two classes
_SEED = 0
# About the squared norm of four words. Without it, a heading of one discriminative word would rank first.
_SQUARED_NORM_OFFSET = 200.0


def rank_by_classifier(queries: list[str], pool: Pool, depth: int) -> Ranking:
    """Rank `depth` rows of `pool` per query by the log-odds of a classifier of `queries` against `pool`."""
    order = np.random.default_rng(_SEED).permutation(len(queries))
    positives = next(batch_by_characters((queries[index] for index in order), _MAX_TRAINING_CHARACTERS))
    negative_rows = pool.sample_rows(max(_MIN_NEGATIVES, 2 * len(positives)), _SEED)
    negatives = next(batch_by_characters(pool.read_texts(negative_rows), _MAX_TRAINING_CHARACTERS))
    term_counts = sparse.vstack(list(_count_terms([*positives, *negatives])), format="csr")
    idf = _compute_idf(term_counts, len(positives))
    terms = np.flatnonzero(idf)
    features = _apply_tfidf(term_counts, idf)

    # A model underestimates the pool texts that it trained on, so each fold is scored by the other's model.
    folds = np.array_split(np.arange(len(negatives)), min(2, len(negatives)))
    weights = np.zeros((len(folds), _BUCKET_COUNT), np.float32)
    biases = np.zeros(len(folds), np.float32)
    for fold_index, fold in enumerate(folds):
        indices = np.r_[: len(positives), len(positives) + fold]
        model = LogisticRegression(alpha=0.1, class_weight="balanced", solver="newton-cg")
        model.fit(features[indices][:, terms], indices < len(positives))
        weights[fold_index, terms] = model.coef_[0]
        biases[fold_index] = model.intercept_[0]

    score_chunks = []
    mean_weights = weights.mean(axis=0)
    with create_progress_bar("search", len(pool), "texts", delay=2) as progress_bar:
        for chunk_counts in _count_terms(pool.read_texts(pool.rows)):
            score_chunks.append(_apply_tfidf(chunk_counts, idf) @ mean_weights + biases.mean())
            progress_bar.update(chunk_counts.shape[0])
    scores = np.concatenate(score_chunks)
    for fold, other_weights, other_bias in zip(folds, weights[::-1], biases[::-1], strict=True):
        out_of_fold_scores = features[len(positives) + fold] @ other_weights + other_bias
        scores[pool.rows.searchsorted(negative_rows[fold])] = out_of_fold_scores
    top_indices = np.argsort(-scores, kind="stable")[: depth * len(queries)]
    return Ranking.from_sorted_rows(pool.rows[top_indices], scores[top_indices], len(queries))


def _count_terms(texts: Iterable[str]) -> Iterator[sparse.csr_array]:
    """Yield (texts, buckets) counts of hashed unigrams and bigrams, for consecutive chunks of `texts`."""
    for chunk in batch_by_characters(texts, CHARACTER_CHUNK_SIZE):
        words = find_words(chunk)
        text_indices = words.text_indices
        is_within_text = text_indices[1:] == text_indices[:-1]
        buckets = np.r_[words.hashes, hash_bigrams(words.hashes)[is_within_text]] >> (64 - _HASH_BITS)
        row_indices = np.r_[text_indices, text_indices[1:][is_within_text]]
        flat_indices, counts = np.unique(
            row_indices << _HASH_BITS | buckets.view(np.int64), return_counts=True
        )
        row_offsets = flat_indices.searchsorted(np.arange(len(chunk) + 1) << _HASH_BITS).astype(np.int32)
        columns = (flat_indices & (_BUCKET_COUNT - 1)).astype(np.int32)
        yield sparse.csr_array(
            (counts.astype(np.float32), columns, row_offsets), shape=(len(chunk), _BUCKET_COUNT)
        )


def _compute_idf(counts: sparse.csr_array, positive_count: int) -> np.ndarray:
    """Return each bucket's smoothed IDF, or 0 if it occurs in fewer than two rows of `counts`.

    The first `positive_count` rows are task texts. Raises UserError if they share no term with the others.
    """
    frequencies = np.bincount(counts.indices, minlength=_BUCKET_COUNT)
    task_frequencies = np.bincount(counts[:positive_count].indices, minlength=_BUCKET_COUNT)
    if not ((task_frequencies > 0) & (task_frequencies < frequencies)).any():
        raise UserError("task.train and domain.files have no words in common. Check both settings.")
    terms = np.flatnonzero(frequencies >= 2)
    idf = np.zeros(_BUCKET_COUNT, np.float32)
    idf[terms] = 1 + np.log((1 + counts.shape[0]) / (1 + frequencies[terms]))
    return idf


def _apply_tfidf(counts: sparse.csr_array, idf: np.ndarray) -> sparse.csr_array:
    """Convert `counts` in place to sublinear TF-IDF, with rows of about unit norm, and return it."""
    counts.data = (1 + np.log(counts.data)) * idf[counts.indices]
    norms = np.sqrt(counts.power(2).sum(axis=1) + _SQUARED_NORM_OFFSET)
    counts.data /= np.repeat(norms, np.diff(counts.indptr))
    return counts
