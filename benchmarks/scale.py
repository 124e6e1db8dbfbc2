"""Time and peak memory of complete commands at the usual size, at ten times that, and past each limit.

    python benchmarks/scale.py CORPUS.txt.gz SCRATCH_DIRECTORY [--only corpus rows predict document limits]

The corpus's lines are numbered and repeated to make the inputs. The model has one layer of width 32.
"""

import argparse
import csv
import gzip
import json
import os
import resource
import shutil
import subprocess
import sys
import time
import zipfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from lit_adapt.formats import limits

TINY_MODEL_SCRIPT = """
import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilroberta-base")
sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
config = transformers.RobertaConfig(vocab_size=len(tokenizer), max_position_embeddings=514, **sizes)
transformers.RobertaForMaskedLM(config).save_pretrained("tiny")
tokenizer.save_pretrained("tiny")
"""
SHORT_RUN_OVERRIDES = ["model=tiny", "seeds=0", "steps.dapt.max_steps=5", "steps.finetune.max_steps=5"]
TASK_OVERRIDES = ["task.train=small.csv", "task.test=test.csv"]
MAX_MEMORY_BYTES = 2 * 2**30
MAX_CPU_SECONDS = 30


def measure_command(title: str, *arguments: str, limit_resources: bool = False) -> None:
    """Run lit-adapt with `arguments` and no cache, and print `title`, its time and peak memory."""

    def set_limits() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))

    shutil.rmtree("runs", ignore_errors=True)
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "lit_adapt", *arguments]
    with open("log", "w") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, preexec_fn=set_limits if limit_resources else None
        )
        _, status, usage = os.wait4(process.pid, 0)
    failure = f", status {os.waitstatus_to_exitcode(status)}: {Path('log').read_text()[-150:].strip()}"
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(
        f"{title}: {time.perf_counter() - start_time:.1f} s ({cpu_seconds:.1f} s of CPU), "
        f"{usage.ru_maxrss / 1024:,.0f} MB{failure if status else ''}",
        flush=True,
    )


def write_table(name: str, texts: Iterator[str], row_count: int) -> None:
    """Write `row_count` of `texts`, with arbitrary labels, to the CSV file `name`."""
    with open(name, "w", newline="", encoding="utf-8") as file:
        rows = ((text[:120], len(text) % 5) for text in islice(texts, row_count))
        csv.writer(file).writerow(["text", "label"])
        csv.writer(file).writerows(rows)


def benchmark_corpus(texts: Iterator[str]) -> None:
    for megabytes in (100, 1000):
        with open("corpus.txt", "w", encoding="utf-8") as file:
            character_count = 0
            while character_count < megabytes * 1e6:
                character_count += file.write(next(texts) + "\n")
        measure_command(
            f"dapt, {megabytes} MB",
            "train",
            *SHORT_RUN_OVERRIDES,
            *TASK_OVERRIDES,
            "arms=dapt",
            "domain.files=corpus.txt",
        )
    os.remove("corpus.txt")


def benchmark_rows(texts: Iterator[str]) -> None:
    for row_count in (100_000, 1_000_000):
        write_table("rows.csv", texts, row_count)
        measure_command(
            f"base, {row_count:,} rows",
            "train",
            *SHORT_RUN_OVERRIDES,
            "arms=base",
            "task.train=rows.csv",
            "task.dev=test.csv",
        )


def benchmark_predict(texts: Iterator[str]) -> None:
    measure_command(
        "base, 200 rows", "train", *SHORT_RUN_OVERRIDES, *TASK_OVERRIDES, "arms=base", "run_dir=trained"
    )
    for row_count in (100_000, 1_000_000):
        write_table("rows.csv", texts, row_count)
        measure_command(
            f"predict, {row_count:,} rows", "predict", "trained/models/base", "rows.csv", "-o", "out.csv"
        )


def benchmark_document(texts: Iterator[str]) -> None:
    text = " ".join(islice(texts, 100_000))[:5_000_000]
    Path("document.txt").write_text(text, encoding="utf-8")
    Path("long.csv").write_text(Path("small.csv").read_text() + '"' + text.replace('"', "")[::-1] + '",1\n')
    overrides = ["task.train=long.csv", "task.dev=test.csv", "domain.files=document.txt", "arms=dapt"]
    measure_command("dapt and base, each with a 5 MB line", "train", *SHORT_RUN_OVERRIDES, *overrides)


def benchmark_limits(_: Iterator[str]) -> None:
    for name, prefix in (("line.csv.gz", 'text,label\n"'), ("line.json.gz", '[{"text": "')):
        Path(name).write_bytes(gzip.compress(prefix.encode()) + gzip.compress(b"a" * 10**7) * 400)
    Path("quote.csv.gz").write_bytes(
        gzip.compress(b'text,label\n"') + gzip.compress((b"a" * 99 + b"\n") * 10**5) * 400
    )
    Path("deep.jsonl").write_text('{"text": ' + "[" * 10**7)
    with open("labels.jsonl", "w") as file:
        file.writelines(
            json.dumps({"text": "a", "label": index}) + "\n" for index in range(10 * limits.MAX_LABELS)
        )
    with (
        zipfile.ZipFile("bomb.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/sharedStrings.xml", "w", force_zip64=True) as member,
    ):
        member.writelines(bytes(10**7) for _ in range(limits.MAX_WORKBOOK_BYTES // 10**7 + 1))
    for name in ("line.csv.gz", "line.json.gz", "quote.csv.gz", "deep.jsonl", "labels.jsonl", "bomb.xlsx"):
        measure_command(name, "inspect", f"task.train={name}", limit_resources=True)
    Path("aliases.yaml").write_text(
        "a0: &a0 [x]\n"
        + "".join(f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(90))
    )
    Path("deep.yaml").write_text("[" * 10**6)
    Path("large.yaml").write_text("- a\n" * limits.MAX_YAML_BYTES)
    for name in ("aliases.yaml", "deep.yaml", "large.yaml"):
        measure_command(name, "plan", name, limit_resources=True)


def main() -> None:
    benchmarks = {
        "corpus": benchmark_corpus,
        "rows": benchmark_rows,
        "predict": benchmark_predict,
        "document": benchmark_document,
        "limits": benchmark_limits,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    args = parser.parse_args()
    with gzip.open(args.corpus, "rt", encoding="utf-8") as file:
        texts = (f"{index} {line.strip()}" for index, line in enumerate(cycle(list(file))))
    args.scratch.mkdir(parents=True, exist_ok=True)
    os.chdir(args.scratch)
    if not Path("tiny").exists():
        # In a subprocess, because child processes inherit the peak memory of this one.
        subprocess.run([sys.executable, "-c", TINY_MODEL_SCRIPT], check=True)
    write_table("small.csv", texts, 200)
    write_table("test.csv", texts, 200)
    for name in args.only:
        benchmarks[name](texts)


if __name__ == "__main__":
    main()
