"""Exact inner-product search, with FAISS where it supports the request and with torch otherwise."""

from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch

_SCORE_CHUNK_SIZE = 2**26
_FAISS_GPU_MAX_NEIGHBORS = 2048  # some builds abort the process on a larger k

SearchFunction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps (queries, dimension) vectors to (queries, k) scores and row indices, in descending order of score."""


def import_faiss() -> ModuleType | None:
    """Return the `faiss` module, or None if it is not installed."""
    try:
        import faiss
    except ModuleNotFoundError:
        return None
    return faiss


def create_search_function(vectors: np.ndarray, k: int, device: torch.device) -> SearchFunction:
    """Return a function that finds the `k` rows of `vectors` with the largest inner product.

    It runs on `device`, except that faiss-gpu uses all visible GPUs.
    """
    faiss = import_faiss()
    if faiss and device.type == "cpu":
        return lambda queries: faiss.knn(queries, vectors, k, faiss.METRIC_INNER_PRODUCT)
    if faiss and device.type == "cuda" and faiss.get_num_gpus() and k <= _FAISS_GPU_MAX_NEIGHBORS:
        index = faiss.index_cpu_to_all_gpus(faiss.IndexFlatIP(vectors.shape[1]))
        index.add(vectors)
        return lambda queries: index.search(queries, k)
    device_vectors = torch.from_numpy(vectors).to(device)

    def search_with_torch(queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chunks = torch.from_numpy(queries).to(device).split(max(1, _SCORE_CHUNK_SIZE // len(vectors)))
        scores, indices = zip(*((chunk @ device_vectors.T).topk(k) for chunk in chunks), strict=True)
        return torch.cat(scores).cpu().numpy(), torch.cat(indices).cpu().numpy()

    return search_with_torch
