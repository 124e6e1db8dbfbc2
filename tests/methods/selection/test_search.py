"""Exact search and rankings, compared with NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lit_adapt import TrainingError, UserError
from lit_adapt.methods.selection import search
from lit_adapt.methods.selection.ranking import Neighbors, Ranking
from lit_adapt.nn import neighbors
from lit_adapt.nn.batch import pack_sequences
from lit_adapt.nn.forward import compute_mean_states
from tests.support.factories import ENCODER_FAMILIES, make_config

CPU = torch.device("cpu")


@pytest.fixture(
    params=[
        "faiss-cpu",
        "torch-cpu",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("faiss-cuda", "torch-cuda")),
    ]
)
def device(request, monkeypatch):
    library, device_type = request.param.split("-")
    if library == "torch":
        monkeypatch.setattr(neighbors, "import_faiss", lambda: None)
    elif not pytest.importorskip("faiss").get_num_gpus() and device_type == "cuda":
        pytest.skip("needs faiss-gpu")
    return torch.device(device_type)


def make_vectors(vector_count, seed):
    """Return vectors of very different norms, which inner product and cosine would rank differently."""
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(vector_count, 12)) * rng.lognormal(size=(vector_count, 1))).astype(np.float32)


def split_into_shards(pool, shard_size, first_row=0):
    return [
        (first_row + np.arange(start, len(pool))[:shard_size], pool[start : start + shard_size])
        for start in range(0, len(pool), shard_size)
    ]


def compute_cosines(queries, pool):
    queries, pool = (
        array.astype(float) / np.linalg.norm(array, axis=1, keepdims=True) for array in (queries, pool)
    )
    return queries @ pool.T


@pytest.mark.parametrize(
    ("vector_count", "shard_size", "k"), [(300, 300, 7), (300, 41, 50), (300, 1, 3), (5000, 2600, 2100)]
)
def test_neighbors_equal_brute_force(device, monkeypatch, vector_count, shard_size, k):
    monkeypatch.setattr(search, "_RESULT_CHUNK_SIZE", 10 * k)
    queries = make_vectors(23, 0)
    pool = make_vectors(vector_count, 1)
    first_row = 2**24 + 1  # float32 would round such row indices
    nearest_neighbors = search.find_nearest_neighbors(
        queries, split_into_shards(pool, shard_size, first_row), k, device
    )
    expected_cosines = compute_cosines(queries, pool)
    expected_scores = -np.sort(-expected_cosines, axis=1)[:, :k]
    np.testing.assert_allclose(nearest_neighbors.scores, expected_scores, atol=1e-5)
    np.testing.assert_allclose(
        np.take_along_axis(expected_cosines, nearest_neighbors.rows - first_row, axis=1),
        expected_scores,
        atol=1e-6,
    )
    assert all(len(set(rows)) == k for rows in nearest_neighbors.rows.tolist())


def test_k_above_the_pool_size_selects_each_row_once_and_zero_vectors_match_nothing(device):
    queries = make_vectors(3, 0)
    pool = make_vectors(6, 1)
    queries[1] = pool[5] = 0  # the row that an id of -1 would select
    ranking = Ranking.from_neighbors(
        search.find_nearest_neighbors(queries, split_into_shards(pool, 4), 50, device)
    )
    assert sorted(ranking.rows) == [0, 1, 2, 3, 4]
    assert 1 not in ranking.queries


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
@pytest.mark.parametrize("array_index", [0, 1])
def test_non_finite_embeddings_raise(invalid_value, array_index):
    arrays = [make_vectors(3, 0), make_vectors(20, 1)]
    arrays[array_index][2, 4] = invalid_value
    with pytest.raises(TrainingError, match="not finite"):
        search.find_nearest_neighbors(arrays[0], split_into_shards(arrays[1], 2), 5, CPU)


def test_identical_embeddings_raise():
    with pytest.raises(TrainingError, match="same embedding"):
        search.find_nearest_neighbors(
            make_vectors(3, 0), split_into_shards(np.ones((50, 12), np.float32), 50), 5, CPU
        )


def test_faiss_gpu_is_used_only_up_to_its_neighbor_limit(monkeypatch):
    requested_k_values = []
    index = SimpleNamespace(add=len, search=lambda queries, k: requested_k_values.append(k))
    faiss = SimpleNamespace(get_num_gpus=lambda: 2, IndexFlatIP=int, index_cpu_to_all_gpus=lambda _: index)
    monkeypatch.setattr(neighbors, "import_faiss", lambda: faiss)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, _: tensor)
    neighbors.create_search_function(make_vectors(3000, 1), 2048, torch.device("cuda"))(make_vectors(2, 0))
    assert neighbors.create_search_function(make_vectors(3000, 1), 2049, torch.device("cuda"))(
        make_vectors(2, 0)
    )[1].shape == (2, 2049)
    assert requested_k_values == [2048]


def test_neighbor_count_above_the_limit_raises():
    with pytest.raises(UserError, match="method=auto"):
        Neighbors(10**6, 10**4)


@given(st.integers(0, 1000), st.integers(1, 12))
def test_ranking_prefix_at_k_is_the_union_of_each_querys_k_nearest(seed, k):
    queries = make_vectors(6, seed)
    pool = make_vectors(25, seed + 1)
    deep_ranking, shallow_ranking = (
        Ranking.from_neighbors(search.find_nearest_neighbors(queries, split_into_shards(pool, 9), depth, CPU))
        for depth in (20, k)
    )
    selected_rows = deep_ranking.rows[: deep_ranking.count_rows(k)].tolist()
    assert sorted(selected_rows) == np.unique(np.argsort(-compute_cosines(queries, pool))[:, :k]).tolist()
    assert selected_rows == shallow_ranking.rows.tolist()


@pytest.mark.parametrize("family", [*ENCODER_FAMILIES, "electra"])
def test_mean_pooling_equals_plain_transformers_without_padding(family):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(make_config(family)).eval()
    sequences = [np.arange(5, 5 + length) for length in (3, 17, 9)]
    expected = [model(torch.from_numpy(ids)[None]).last_hidden_state[0].mean(dim=0) for ids in sequences]
    torch.testing.assert_close(
        compute_mean_states(model, pack_sequences(sequences)), torch.stack(expected), atol=1e-5, rtol=1e-4
    )
