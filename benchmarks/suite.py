"""Every speed benchmark beside its baseline, in sequence, on a CPU or a GPU.

    python benchmarks/suite.py DATA [--large] [--only sentences predict] [--list]

DATA holds the public data sets, in `tasks`, `domains`, `ner`, `qa` and `seq2seq`.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

DISTILROBERTA = "--model distilbert/distilroberta-base"
MODERNBERT = "--model answerdotai/ModernBERT-base"
CHEMPROT = "tasks/chemprot/train.jsonl"
REVIEWS = "tasks/sentiment/train.jsonl"

# Each command, and its additional arguments for a small input and for a large input.
BENCHMARKS = {
    "sentences": (f"training.py sentences {CHEMPROT}", "--updates 2", "--updates 100"),
    "blocks": ("training.py blocks domains/biomed.txt.gz", "--batch-size 4 --updates 2", "--updates 30"),
    "finetune": (f"training.py finetune {CHEMPROT}", "--updates 2", "--updates 100"),
    "minilm": (
        f"training.py finetune {CHEMPROT} --model sentence-transformers/all-MiniLM-L6-v2 --batch-size 32",
        "--updates 3",
        "--updates 100",
    ),
    "parallel": ("parallel_stages.py tasks/chemprot", "", "--rows 4000"),
    "modernbert": (
        f"training.py sentences tasks/acl_arc/train.jsonl {MODERNBERT}",
        "--batch-size 8 --updates 2",
        "--updates 100",
    ),
    "korean": (
        "training.py sentences tasks/nsmc_ko/train.jsonl --model FacebookAI/xlm-roberta-base",
        "--batch-size 8 --updates 2",
        "--updates 100",
    ),
    "reviews": (
        f"training.py finetune {REVIEWS} {DISTILROBERTA}",
        "--batch-size 4 --updates 2",
        "--updates 100",
    ),
    "pairs": (
        f"training.py finetune tasks/rte/train.jsonl --text premise hypothesis {DISTILROBERTA}",
        "--batch-size 8 --updates 2",
        "--updates 100",
    ),
    "race": (
        "recipes.py race tasks/rct/unlabelled.txt tasks/rct/dev.jsonl",
        "--batch-size 16 --updates 20",
        "--updates 200",
    ),
    "objectives": (
        f"paths.py {CHEMPROT} seq2seq/scitldr/train.jsonl {REVIEWS}",
        "--updates 2",
        "--updates 30",
    ),
    "tagging": (
        f"spans.py tagging ner/crossner_science/train.txt {DISTILROBERTA}",
        "--updates 2",
        "--updates 10",
    ),
    "qa": (f"spans.py qa qa/squad/train.json {DISTILROBERTA} --batch-size 8", "--updates 2", "--updates 50"),
    "pet": ("few_shot_speed.py tasks/ag_news/train.jsonl", "", ""),
    "selection": ("selection.py .", "", ""),
    "vampire": (
        "selection_parts.py vampire domains/biomed.txt.gz domains/cs.txt.gz domains/news.txt.gz",
        "",
        "",
    ),
    "search": ("selection_parts.py search", "", ""),
    "tokenize": ("commands.py tokenize", "domains/general.txt.gz", "domains/biomed.txt.gz"),
    "train": ("commands.py train tasks/chemprot", "--rows 128", "--rows 4000"),
    "predict": (
        "commands.py predict tasks/chemprot --model FacebookAI/roberta-base",
        "--rows 256",
        "--rows 3000",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--large", action="store_true", help="sizes for a GPU, or for hours on a CPU")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--list", action="store_true", help="print the commands and run nothing")
    args = parser.parse_args()
    failed_names = []
    for name in args.only:
        command, *size_arguments = BENCHMARKS[name]
        script, *arguments = shlex.split(f"{command} {size_arguments[args.large]}")
        print(f"\n== {name}: {script} {' '.join(arguments)}", flush=True)
        full_command = [sys.executable, Path(__file__).resolve().with_name(script), *arguments]
        if not args.list and subprocess.run(full_command, cwd=args.data).returncode:
            failed_names.append(name)
    sys.exit(f"Failed: {', '.join(failed_names)}" if failed_names else 0)


if __name__ == "__main__":
    main()
