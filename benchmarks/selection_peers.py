"""Other libraries' selection methods: `python selection_peers.py NAME DIRECTORY COUNT`.

Each reads DIRECTORY's task.jsonl and pool.jsonl, and writes COUNT of the pool's texts to selected.jsonl.
"""

import json
import sys
from pathlib import Path

import numpy as np

DEPTH = 30


def read_text_column(path):
    with path.open(encoding="utf-8") as file:
        return [json.loads(line)["text"] for line in file]


def interleave_neighbors(neighbors, pool, count):
    """Return `count` distinct texts of `pool`: every query's first neighbor, then the second, and so on."""
    return [pool[row] for row in list(dict.fromkeys(neighbors.T.ravel().tolist()))[:count]]


def select_with_dsir(directory, count):
    from data_selection import HashedNgramDSIR

    # DSIR drops texts of under 100 words by default. Top-k selection has higher precision than sampling.
    selector = HashedNgramDSIR(
        [str(directory / "pool.jsonl")],
        [str(directory / "task.jsonl")],
        str(directory / "cache"),
        min_example_length=0,
    )
    selector.fit_importance_estimator(num_tokens_to_fit="auto")
    selector.compute_importance_weights()
    selector.resample(str(directory / "cache" / "out"), count, str(directory / "cache" / "work"), top_k=True)
    return [text for path in (directory / "cache" / "out").glob("*.jsonl") for text in read_text_column(path)]


def select_with_bm25s(directory, count):
    import bm25s

    pool = read_text_column(directory / "pool.jsonl")
    index = bm25s.BM25()
    index.index(bm25s.tokenize(pool, show_progress=False), show_progress=False)
    queries = bm25s.tokenize(read_text_column(directory / "task.jsonl"), show_progress=False)
    return interleave_neighbors(index.retrieve(queries, k=DEPTH, show_progress=False).documents, pool, count)


def select_with_paper_vampire(directory, count):
    """Train for one epoch, then search by the script's h1 - 20 h2 + theta."""
    import torch
    from dense_vampire import DenseVampire, build_count_matrix, train_dense

    queries = read_text_column(directory / "task.jsonl")
    pool = read_text_column(directory / "pool.jsonl")
    counts = build_count_matrix(queries + pool)
    torch.manual_seed(0)
    model = DenseVampire(counts)
    train_dense(model, counts[np.random.default_rng(0).permutation(np.flatnonzero(counts.sum(axis=1) > 3))])
    with torch.no_grad():
        chunks = (
            torch.from_numpy(counts[start : start + 256].toarray())
            for start in range(0, counts.shape[0], 256)
        )
        vectors = torch.nn.functional.normalize(torch.cat([model.embed_texts(chunk) for chunk in chunks]))
    return interleave_neighbors(
        (vectors[: len(queries)] @ vectors[len(queries) :].T).topk(DEPTH).indices.numpy(), pool, count
    )


PEERS = {
    "data-selection": select_with_dsir,
    "bm25s": select_with_bm25s,
    "paper-vampire": select_with_paper_vampire,
}

if __name__ == "__main__":
    method = sys.argv[1]
    directory = Path(sys.argv[2])
    count = int(sys.argv[3])
    selected_texts = PEERS[method](directory, count)
    (directory / "selected.jsonl").write_text(
        "".join(json.dumps({"text": text}) + "\n" for text in selected_texts)
    )
