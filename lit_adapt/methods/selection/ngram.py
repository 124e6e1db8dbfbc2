"""Selection by cross-entropy difference (Moore and Lewis 2010) between n-gram models of task and pool.

A text's score is its loss under the pool's model minus its loss under the task's, in nats per word.
"""

import numpy as np

from lit_adapt.datasets.corpus import batch_by_characters
from lit_adapt.datasets.pool import Pool
from lit_adapt.errors import UserError
from lit_adapt.lexical.ngrams import NgramModel, build_repeated_word_vocabulary
from lit_adapt.methods.selection.ranking import Ranking
from lit_adapt.progress import create_progress_bar

_ORDER = 2
_SEED = 0
_MAX_TRAINING_CHARACTERS = 2**25  # for each model
_CHARACTER_CHUNK_SIZE = 2**21
# Added to a text's word count. Without it, a heading of one discriminative word would rank first.
_LENGTH_OFFSET = 10


def rank_by_cross_entropy(queries: list[str], pool: Pool, depth: int) -> Ranking:
    """Rank `depth` rows of `pool` per query by cross-entropy difference. `queries` train the task's model."""
    order = np.random.default_rng(_SEED).permutation(len(queries))
    task_texts = next(batch_by_characters((queries[index] for index in order), _MAX_TRAINING_CHARACTERS))
    if not (vocabulary := build_repeated_word_vocabulary(task_texts)):
        raise UserError("No word occurs twice in task.train. Add more texts, or use another method.")

    def fit_model(texts: list[str]) -> NgramModel:
        return NgramModel(list(vocabulary.encode(texts, keep_unknown=True)), len(vocabulary), _ORDER)

    task_model = fit_model(task_texts)

    def score_texts(texts: list[str], pool_model: NgramModel) -> np.ndarray:
        sequences = list(vocabulary.encode(texts, keep_unknown=True))
        differences = pool_model.compute_losses(sequences) - task_model.compute_losses(sequences)
        return differences / (np.array([len(sequence) for sequence in sequences]) + _LENGTH_OFFSET)

    # Two pool samples of `task_bytes` each. A model has a lower loss on its training texts, so
    # `first_sample` is scored by a model of `second_sample`.
    shuffled_rows = pool.sample_rows(len(pool), _SEED)
    task_bytes = sum(len(text.encode()) for text in task_texts)
    sample_size = int(pool.get_byte_sizes(shuffled_rows).cumsum().searchsorted(task_bytes)) + 1
    sample_size = min(sample_size, (len(pool) + 1) // 2)
    first_sample = list(pool.read_texts(shuffled_rows[:sample_size]))
    second_sample = list(pool.read_texts(shuffled_rows[-sample_size:]))
    pool_model = fit_model(first_sample)
    score_chunks = []
    with create_progress_bar("search", len(pool), "texts", delay=2) as progress_bar:
        for chunk in batch_by_characters(pool.read_texts(pool.rows), _CHARACTER_CHUNK_SIZE):
            score_chunks.append(score_texts(chunk, pool_model))
            progress_bar.update(len(chunk))
    scores = np.concatenate(score_chunks)
    first_indices = pool.rows.searchsorted(shuffled_rows[:sample_size])
    scores[first_indices] = score_texts(first_sample, fit_model(second_sample))
    top_indices = np.argsort(-scores, kind="stable")[: depth * len(queries)]
    top_scores = scores[top_indices].astype(np.float32)
    return Ranking.from_sorted_rows(pool.rows[top_indices], top_scores, len(queries))
