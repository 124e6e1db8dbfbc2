"""Times commands from start-up to export, through the CLI and the Python API, against plain scripts.

    python benchmarks/commands.py train SPLITS_DIRECTORY --rows 128
    python benchmarks/commands.py predict SPLITS_DIRECTORY --rows 512
    python benchmarks/commands.py tokenize CORPUS.txt.gz

`train` is an epoch of `tapt` and one of fine-tuning, with validation and scoring, from an empty cache.
The baselines are plain_pipeline.py and, for `tokenize`, `datasets.map`.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from timing import format_median_and_range, run_command

BASELINE_COMMAND = [sys.executable, str(Path(__file__).resolve().with_name("plain_pipeline.py"))]
CLI_COMMAND = [sys.executable, "-m", "lit_adapt"]
PYTHON_COMMAND = [sys.executable, "-c"]
TRAIN_SCRIPT = "import sys, lit_adapt; lit_adapt.train(None, sys.argv[1:])"
PREDICT_SCRIPT = """
import json, sys, lit_adapt
lit_adapt.load(sys.argv[1]).predict([json.loads(line)["text"] for line in open(sys.argv[2])])
"""
TOKENIZER_SCRIPT = (
    "import sys, transformers; tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])"
)
TOKENIZE_SCRIPT = """
import gzip, lit_adapt
lit_adapt.tokenize_corpus(map(str.strip, gzip.open(sys.argv[2], "rt")), tokenizer, "tokens", max_length=512)
"""
DATASETS_MAP_SCRIPT = """
import datasets
lines = datasets.Dataset.from_text(sys.argv[2], cache_dir="cache")
lines.map(lambda x: tokenizer(x["text"], return_attention_mask=False), batched=True, remove_columns="text")
"""


def build_commands(args: argparse.Namespace, input_directory: Path) -> dict[str, list[str]]:
    """Write the inputs for `args.operation` to `input_directory`, and return each variant's command."""
    if args.operation == "tokenize":
        arguments = [args.model, str(args.data.resolve())]
        return {
            "python": [*PYTHON_COMMAND, TOKENIZER_SCRIPT + TOKENIZE_SCRIPT, *arguments],
            "baseline": [*PYTHON_COMMAND, TOKENIZER_SCRIPT + DATASETS_MAP_SCRIPT, *arguments],
        }
    settings = [f"model={args.model}", "seeds=0", "run_dir=run"]
    labels = None
    for split, row_count in (("train", args.rows), ("dev", args.rows // 4), ("test", args.rows)):
        lines = (args.data / f"{split}.jsonl").read_text(encoding="utf-8").strip().split("\n")
        lines = [line for line in lines if labels is None or json.loads(line)["label"] in labels]
        lines = random.Random(0).sample(lines, min(row_count, len(lines)))
        labels = labels or {json.loads(line)["label"] for line in lines}
        (input_directory / f"{split}.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")
        settings.append(f"task.{split}={input_directory / split}.jsonl")
    if args.operation == "train":
        settings += ["arms=tapt", "steps.tapt.epochs=1", "steps.finetune.epochs=1"]
        baseline_command = [*BASELINE_COMMAND, "train", args.model, str(input_directory), "out"]
        local_commands = {
            "command": [*CLI_COMMAND, "train", *settings],
            "python": [*PYTHON_COMMAND, TRAIN_SCRIPT, *settings],
            "baseline": baseline_command,
        }
        submit_command = [*CLI_COMMAND, "submit", "--wait", *settings, f"site={args.site}"]
        return local_commands | (
            {"jobs": submit_command, "one job": [*submit_command, "slurm.one_job=true"]} if args.site else {}
        )
    short_training_overrides = [
        f"task.dev={input_directory}/dev.jsonl",
        "task.test=null",
        "arms=base",
        "steps.finetune.max_steps=1",
    ]
    run_command([*CLI_COMMAND, "train", *settings, *short_training_overrides], input_directory)
    arguments = [str(input_directory / "run/models/base"), str(input_directory / "test.jsonl")]
    return {
        "command": [*CLI_COMMAND, "predict", *arguments, "-o", "out.jsonl"],
        "python": [*PYTHON_COMMAND, PREDICT_SCRIPT, *arguments],
        "baseline": [*BASELINE_COMMAND, "predict", *arguments, "out.jsonl"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("operation", choices=["train", "predict", "tokenize"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="distilbert/distilroberta-base")
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--site", help="also submit `train` there; TMPDIR must be shared with its nodes")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as input_directory:
        commands = build_commands(args, Path(input_directory))
        results: dict[str, list] = {name: [] for name in commands}
        for _ in range(args.rounds):
            for name, command in commands.items():
                with tempfile.TemporaryDirectory() as working_directory:
                    results[name].append(run_command(command, Path(working_directory)))
    for name, rounds in results.items():
        seconds, peak_gigabytes = map(list, zip(*rounds, strict=True))
        ratios = [
            baseline_seconds / variant_seconds
            for (baseline_seconds, _), variant_seconds in zip(results["baseline"], seconds, strict=True)
        ]
        print(
            f"RESULT {name:8} {format_median_and_range(seconds, 1)} s   "
            f"{format_median_and_range(ratios, 2)}x the baseline   "
            f"{format_median_and_range(peak_gigabytes, 1)} GB"
        )


if __name__ == "__main__":
    main()
