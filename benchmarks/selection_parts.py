"""The speed of selection's components.

python benchmarks/selection_parts.py vampire FILE...   # training, against the dense reference
python benchmarks/selection_parts.py search            # exact neighbors, against faiss's flat index
python benchmarks/selection_parts.py scale TASK FILE...  # method=auto on 1 to 10 million lines
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from dense_vampire import VOCABULARY_SIZE, DenseVampire, build_count_matrix, train_dense
from timing import format_median_and_range

from lit_adapt import VampireDataModule, VampireModule, VampireStep, Vocabulary, store_words
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.corpus import read_texts
from lit_adapt.methods.selection.search import MAX_SHARD_ELEMENTS, find_nearest_neighbors
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.training.trainer import fit

ROUNDS = 3


def read_corpora(paths):
    return [text for path in paths for text in read_texts(path, ["text"])]


def measure_seconds(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def print_rates(title, unit, rates, reference_rates):
    ratios = [rate / reference_rate for rate, reference_rate in zip(rates, reference_rates, strict=True)]
    print(
        f"{title}: {format_median_and_range(rates, 0)} against "
        f"{format_median_and_range(reference_rates, 0)} {unit}/s, "
        f"{format_median_and_range(ratios, 2)}x"
    )


def benchmark_vampire(files):
    texts = random.Random(0).sample(read_corpora(files), 200_000)
    counts = build_count_matrix(texts)
    vocabulary = Vocabulary.of(texts, VOCABULARY_SIZE)
    rates = []
    reference_rates = []
    settings = VampireStep(max_steps=100)
    dense_text_count = 16_384
    with tempfile.TemporaryDirectory() as work_directory:
        bags, _ = store_words(texts, vocabulary, work_directory)
        for _ in range(ROUNDS):
            data_module = VampireDataModule(bags, len(vocabulary), batch_size=settings.batch_size)
            summary = fit(
                VampireModule(data_module.word_counts, settings),
                data_module,
                choose_hardware(TrainerConfig(accelerator="cpu")),
            )
            rates.append(settings.max_steps * settings.batch_size / summary["train_seconds"])
            reference_rates.append(
                dense_text_count
                / measure_seconds(train_dense, DenseVampire(counts), counts[:dense_text_count])
            )
    print_rates(f"{len(vocabulary):,} words", "texts", rates, reference_rates)


def benchmark_search(_):
    import faiss

    def search_flat_index(queries, vectors, k):
        queries, vectors = queries.copy(), vectors.copy()
        faiss.normalize_L2(queries)
        faiss.normalize_L2(vectors)
        index = faiss.IndexFlatIP(vectors.shape[1])
        index.add(vectors)
        index.search(queries, k)

    def search_shards(queries, vectors, k):
        shard_size = MAX_SHARD_ELEMENTS // vectors.shape[1]
        rows = np.arange(len(vectors))
        shards = (
            (rows[start : start + shard_size], vectors[start : start + shard_size])
            for start in range(0, len(rows), shard_size)
        )
        find_nearest_neighbors(queries, shards, k, choose_hardware(TrainerConfig()).device)

    rng = np.random.default_rng(0)
    for query_count, vector_count, dimension, k in (
        (500, 3_000_000, 81, 512),
        (4000, 735_000, 81, 512),
        (500, 1_000_000, 384, 50),
    ):
        queries, vectors = (
            rng.standard_normal((length, dimension), np.float32) for length in (query_count, vector_count)
        )
        rates = [
            [
                vector_count / measure_seconds(function, queries, vectors, k)
                for function in (search_shards, search_flat_index)
            ]
            for _ in range(ROUNDS)
        ]
        print_rates(
            f"{query_count:,} queries, {vector_count:,} x {dimension}, k = {k}",
            "vectors",
            *zip(*rates, strict=True),
        )


def benchmark_scale(files):
    """Time `select` on pools whose lines join the halves of two real lines, so that nearly all differ."""
    texts = read_corpora(files[1:])
    rng = random.Random(0)
    for millions in (1, 3, 10):
        with tempfile.TemporaryDirectory() as work_directory:
            with Path(work_directory, "pool.txt").open("w", encoding="utf-8") as file:
                for _ in range(millions * 10**6):
                    first_text, second_text = rng.choices(texts, k=2)
                    prefix = first_text[: len(first_text) // 2]
                    suffix = second_text[len(second_text) // 2 :]
                    print(prefix.rpartition(" ")[0], suffix.partition(" ")[2], file=file)
            # GNU time, since a direct child would inherit this process's peak memory.
            command = [
                "/usr/bin/time",
                "-f",
                "%e s, %M KB peak RSS",
                sys.executable,
                "-m",
                "lit_adapt",
                "select",
            ]
            command += [f"task.train={files[0].resolve()}", "domain.files=pool.txt", "method=auto"]
            process = subprocess.run(command, cwd=work_directory, capture_output=True, text=True, check=True)
        print(f"{millions} million lines: {process.stderr.splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    benchmarks = {"vampire": benchmark_vampire, "search": benchmark_search, "scale": benchmark_scale}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("files", nargs="*", type=Path)
    args = parser.parse_args()
    benchmarks[args.benchmark](args.files)
