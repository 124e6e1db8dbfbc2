"""The result of every selector: an ordering of pool rows, of which each `k` or `budget` takes a prefix."""

from typing import NamedTuple, Self

import numpy as np

from lit_adapt.datasets.pool import Pool
from lit_adapt.methods.selection.config import check_neighbor_count


class Neighbors:
    """The `depth` best pool rows found so far for each query, best first. Row -1 is an empty slot."""

    def __init__(self, query_count: int, depth: int) -> None:
        check_neighbor_count(query_count, depth)
        self.scores = np.full((query_count, depth), -np.inf, np.float32)
        self.rows = np.full((query_count, depth), -1, np.int64)

    def add_candidates(self, first_query_index: int, scores: np.ndarray, rows: np.ndarray) -> None:
        """Merge (queries, candidates) `scores` and `rows` into the queries from `first_query_index` on."""
        query_slice = slice(first_query_index, first_query_index + len(scores))
        scores = np.hstack([self.scores[query_slice], scores])
        rows = np.hstack([self.rows[query_slice], rows])
        top_indices = np.argsort(-scores, axis=1, kind="stable")[:, : self.rows.shape[1]]
        self.scores[query_slice] = np.take_along_axis(scores, top_indices, axis=1)
        self.rows[query_slice] = np.take_along_axis(rows, top_indices, axis=1)


class Ranking(NamedTuple):
    """Distinct pool rows in selection order. Each field is (rows,), and is stored under its name."""

    rows: np.ndarray
    scores: np.ndarray
    levels: np.ndarray
    """The smallest `k` that selects the row. Non-decreasing."""
    queries: np.ndarray
    """The index of the query that retrieved the row, or -1 if it was scored against the whole task."""

    @classmethod
    def from_neighbors(cls, neighbors: Neighbors) -> Self:
        """Return every query's nearest row, then every query's second nearest, and so on, deduplicated."""
        is_selected = np.zeros(neighbors.rows.max(initial=0) + 2, bool)
        is_selected[-1] = True  # empty slots
        level_results = []
        for level, (scores, rows) in enumerate(zip(neighbors.scores.T, neighbors.rows.T, strict=True), 1):
            queries = np.flatnonzero(~is_selected[rows])
            queries = queries[np.argsort(-scores[queries], kind="stable")]
            queries = queries[np.sort(np.unique(rows[queries], return_index=True)[1])]
            is_selected[rows[queries]] = True
            level_results.append((rows[queries], scores[queries], np.full(len(queries), level), queries))
        return cls(*map(np.concatenate, zip(*level_results, strict=True)))

    @classmethod
    def from_sorted_rows(cls, rows: np.ndarray, scores: np.ndarray, query_count: int) -> Self:
        """Return one ordering of `rows` for the whole task, of which `k` takes `k * query_count` rows."""
        return cls(rows, scores, np.arange(len(rows)) // query_count + 1, np.full(len(rows), -1))

    def count_rows(self, k: int) -> int:
        """Return the length of the prefix that `k` selects."""
        return int(np.searchsorted(self.levels, k, side="right"))


def rank_randomly(queries: list[str], pool: Pool, depth: int, *, seed: int) -> Ranking:
    """Return `depth` rows of `pool` per query, sampled uniformly with `seed`. This is the control."""
    rows = pool.sample_rows(depth * len(queries), seed)
    return Ranking.from_sorted_rows(rows, np.zeros(len(rows), np.float32), len(queries))
