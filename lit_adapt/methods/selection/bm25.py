"""Selection by BM25, with each task text as a query, as in TLM (Yao et al. 2022) but with all its words."""

import math

import bm25s
import numpy as np

from lit_adapt.datasets.pool import Pool
from lit_adapt.lexical.vocabulary import Vocabulary, count_words
from lit_adapt.methods.selection.ranking import Neighbors, Ranking
from lit_adapt.progress import create_progress_bar

SHARD_BYTES = 2**26


def rank_by_bm25(queries: list[str], pool: Pool, depth: int) -> Ranking:
    """Rank the `depth` rows of `pool` with the highest BM25 score for each of `queries`."""
    vocabulary = Vocabulary(sorted(count_words(queries).keys() - {*bm25s.stopwords.STOPWORDS_EN}))
    encoded_queries = list(vocabulary.encode(queries))
    depth = min(depth, len(pool))
    neighbors = Neighbors(len(queries), depth)
    # bm25s indexes in memory. Shards are interleaved, so that they have the same word statistics.
    shard_count = min(len(pool), math.ceil(pool.get_byte_sizes(pool.rows).sum() / SHARD_BYTES))
    with create_progress_bar("search", shard_count * len(queries), "queries", delay=2) as progress_bar:
        for shard_index in range(shard_count):
            rows = pool.rows[shard_index::shard_count]
            bm25_index = _build_index(pool, rows, vocabulary)
            for query_index, word_ids in enumerate(encoded_queries):
                scores = bm25_index.get_scores_from_ids(word_ids)
                matches = np.flatnonzero(scores)
                # All ties for the last rank are retained, so that the result does not depend on `depth`.
                if len(matches) > depth:
                    matches = matches[scores[matches] >= np.partition(scores[matches], -depth)[-depth]]
                neighbors.add_candidates(query_index, scores[None, matches], rows[None, matches])
                progress_bar.update()
    return Ranking.from_neighbors(neighbors)


def _build_index(pool: Pool, rows: np.ndarray, vocabulary: Vocabulary) -> bm25s.BM25:
    """Index `rows` of `pool`. Words outside `vocabulary` only add to a text's length, so they share an id."""
    texts = [word_ids.tolist() for word_ids in vocabulary.encode(pool.read_texts(rows), keep_unknown=True)]
    word_to_id = {word: word_id for word_id, word in enumerate([*vocabulary.words, ""])}
    index = bm25s.BM25(k1=1.2, b=0.75)
    index.index(bm25s.tokenization.Tokenized(texts, word_to_id), show_progress=False)
    return index
