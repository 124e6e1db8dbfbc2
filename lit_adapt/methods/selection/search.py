"""Exact nearest-neighbor search by cosine similarity, one shard of the pool at a time."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from lit_adapt.datasets.pool import Pool
from lit_adapt.errors import TrainingError
from lit_adapt.methods.selection.ranking import Neighbors, Ranking
from lit_adapt.nn.neighbors import create_search_function
from lit_adapt.progress import create_progress_bar

MAX_SHARD_ELEMENTS = 2**26
_RESULT_CHUNK_SIZE = 2**22

EmbeddingFunction = Callable[[Iterable[str]], Iterator[np.ndarray]]
"""Maps texts to chunks of (texts, dimension) vectors. A text that it cannot embed gets a zero vector."""


def rank_by_cosine(
    embed_texts: EmbeddingFunction, queries: list[str], pool: Pool, depth: int, device: torch.device
) -> Ranking:
    """Rank the `depth` rows of `pool` nearest to each of `queries` under `embed_texts`, on `device`."""
    query_vectors = np.concatenate(list(embed_texts(queries)))
    shard_size = max(1, MAX_SHARD_ELEMENTS // query_vectors.shape[1])

    def embed_shards() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        with create_progress_bar("search", len(pool), "texts", delay=2) as progress_bar:
            for start in range(0, len(pool), shard_size):
                rows = pool.rows[start : start + shard_size]
                chunks = []
                for chunk in embed_texts(pool.read_texts(rows)):
                    chunks.append(chunk)
                    progress_bar.update(len(chunk))
                yield rows, np.concatenate(chunks)

    neighbors = find_nearest_neighbors(query_vectors, embed_shards(), min(depth, len(pool)), device)
    return Ranking.from_neighbors(neighbors)


def find_nearest_neighbors(
    queries: np.ndarray, shards: Iterable[tuple[np.ndarray, np.ndarray]], k: int, device: torch.device
) -> Neighbors:
    """Return the `k` nearest rows to each of `queries` over `shards`, which are pairs of rows and vectors.

    A zero vector matches nothing. Raises TrainingError if the vectors are not finite or are all equal.
    """
    neighbors = Neighbors(len(queries), k)
    queries, is_nonzero_query = _normalize_vectors(queries)
    query_chunk_size = max(1, _RESULT_CHUNK_SIZE // k)
    for rows, shard in shards:
        vectors, is_nonzero = _normalize_vectors(shard)
        if not is_nonzero.all():
            rows, vectors = rows[is_nonzero], vectors[is_nonzero]
        if not len(rows):
            continue
        sample = vectors[:: max(1, len(rows) // 1000)]
        if len(sample) > 10 and np.ptp(sample, axis=0).max() < 1e-5:
            raise TrainingError(
                "Every text has the same embedding, so there are no nearest neighbors. Use another method."
            )
        search_shard = create_search_function(vectors, min(k, len(rows)), device)
        for start in range(0, len(queries), query_chunk_size):
            scores, indices = search_shard(queries[start : start + query_chunk_size])
            neighbors.add_candidates(start, scores, rows[indices])
    neighbors.rows[~is_nonzero_query] = -1
    return neighbors


def _normalize_vectors(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `vectors` scaled to unit norm, and a mask of the non-zero ones."""
    tensor = torch.from_numpy(vectors).float()
    norms = torch.linalg.vector_norm(tensor, dim=1, keepdim=True)
    if not norms.isfinite().all():
        raise TrainingError("Some embeddings are not finite, so nothing is selected. The model has diverged.")
    return (tensor / norms.clamp(min=1e-30)).numpy(), norms.numpy()[:, 0] > 0
