"""Selection precision: how many texts from a task's own source each method retrieves from a mixed pool.

    pip install '.[benchmarks]'
    python benchmarks/selection.py DATA --methods auto data-selection bm25s

DATA holds tasks/ and domains/. No test split is read. Each method runs in a new process with no cache.
"""

import argparse
import html
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from selection_peers import PEERS, read_text_column
from timing import format_median_and_range

from lit_adapt.datasets.corpus import read_texts

QUERY_COUNT = 500
RELEVANT_TEXT_COUNT = 2000
DISTRACTOR_COUNT = 4000
TEXTS_PER_DOMAIN = 40_000
SELECTED_PER_RELEVANT_TEXT = 2.25  # so the maximum precision is 44%
# The lines of each corpus that share no source with a task.
DOMAINS = {"biomed": slice(89_705), "cs": slice(None), "news": slice(7_919, None), "reviews": slice(51_785)}
TASKS = {
    "rct": ("biomed", "unlabelled.txt"),
    "chemprot": ("biomed", "dev.jsonl"),
    "ag_news": ("news", "train.jsonl"),
    "acl_arc": ("cs", "train.jsonl"),
}


def read_distinct_texts(path):
    # ChemProt's entity markers would identify its sentences, and duplicate each of them.
    return list(
        dict.fromkeys(re.sub(r"<< | >>|\[\[ | \]\]", "", text) for text in read_texts(path, ["text"]))
    )


def build_queries_and_pool(data_directory, task, form, seed, shrink_factor):
    """Return the queries, and the pool as a dictionary from each text to its kind."""
    rng = random.Random(seed)
    task_domain, source = TASKS[task]
    task_texts = read_distinct_texts(data_directory / "tasks" / task / "train.jsonl")
    queries = rng.sample(task_texts, min(QUERY_COUNT, len(task_texts)))
    source_texts = sorted(set(read_distinct_texts(data_directory / "tasks" / task / source)) - set(queries))
    pool = [
        (text, "hidden")
        for text in rng.sample(source_texts, min(RELEVANT_TEXT_COUNT, len(source_texts)) // shrink_factor)
    ]
    for name, lines in DOMAINS.items():
        texts = list(read_texts(data_directory / "domains" / f"{name}.txt.gz", ()))[lines]
        pool += [
            (text, "in_domain" if name == task_domain else "out_of_domain")
            for text in rng.sample(texts, TEXTS_PER_DOMAIN // shrink_factor)
        ]
    rng.shuffle(pool)
    if form == "bare":
        queries = list(map(strip_formatting, queries))
        pool = [(strip_formatting(text), kind) for text, kind in pool]
    if form == "decoys":
        queries = list(map(add_markup, queries))
        for index in rng.sample(
            [index for index, (_, kind) in enumerate(pool) if kind == "out_of_domain"],
            DISTRACTOR_COUNT // shrink_factor,
        ):
            pool[index] = (add_markup(pool[index][0]), "out_of_domain")
    return queries, dict(pool)


def strip_formatting(text):
    """Return only the words of `text`, in lower case."""
    return " ".join(re.findall(r"[^\W\d_]+", re.sub(r"<[^<>]*>|\bquot;", " ", html.unescape(text)).lower()))


def add_markup(text):
    return f"<p>&quot;{re.sub(r'([,.()])', ' | ', text).upper()}&quot;<br /></p>"


def run_selector(method, directory, selected_count):
    """Return the `selected_count` texts that `method` selects in `directory`, and the elapsed seconds."""
    shutil.rmtree(directory / "cache", ignore_errors=True)
    if method in PEERS:
        command = [
            Path(__file__).with_name("selection_peers.py").resolve(),
            method,
            directory,
            str(selected_count),
        ]
    else:
        command = ["-m", "lit_adapt", "select", "task.train=task.jsonl", "domain.files=pool.jsonl"]
        command += [f"method={method}", f"budget={selected_count}", "out=selected.jsonl", "cache_dir=cache"]
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, *command], cwd=directory, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return read_text_column(directory / "selected.jsonl"), time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--methods", nargs="+", default=["auto", "data-selection", "bm25s"])
    parser.add_argument("--form", default="original", choices=["original", "bare", "decoys"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--shrink", type=int, default=1, help="divides the pool, for slow methods")
    args = parser.parse_args()
    for task in args.tasks:
        queries, pool = build_queries_and_pool(args.data, task, args.form, args.seed, args.shrink)
        selected_count = round(SELECTED_PER_RELEVANT_TEXT * sum(kind == "hidden" for kind in pool.values()))
        seconds = {method: [] for method in args.methods}
        kinds = {}
        with tempfile.TemporaryDirectory() as work_directory:
            for name, texts in (("task", queries), ("pool", pool)):
                Path(work_directory, f"{name}.jsonl").write_text(
                    "".join(json.dumps({"text": text}) + "\n" for text in texts)
                )
            for method in args.methods * args.rounds:
                selected_texts, elapsed_seconds = run_selector(method, Path(work_directory), selected_count)
                kinds[method] = [pool[text] for text in selected_texts]
                seconds[method].append(elapsed_seconds)
        for method, durations in seconds.items():
            selected_kinds = kinds[method]
            print(
                f"{task:9} {method:15} {len(selected_kinds)} texts, "
                f"{selected_kinds.count('hidden') / len(selected_kinds):5.1%} hidden, "
                f"{1 - selected_kinds.count('out_of_domain') / len(selected_kinds):4.0%} in domain, "
                f"{format_median_and_range(durations, 1)} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
