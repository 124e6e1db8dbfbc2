"""Times `train` with two arms and three seeds from an empty cache, with parallel and sequential stages.

    python benchmarks/parallel_stages.py SPLITS_DIRECTORY [key=value ...]

The order of the two alternates between rounds. The defaults take about five minutes on two cores.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from timing import format_median_and_range, run_command

VARIANTS = {"sequential": "trainer.parallel_stages=1", "default": "trainer.parallel_stages=auto"}


def write_splits(source_directory: Path, output_directory: Path, row_count: int) -> list[str]:
    """Write a sample of each split, with only the labels sampled for training, and return their settings."""
    settings = []
    labels = None
    for split, sample_size in (("train", row_count), ("dev", row_count // 4), ("test", row_count // 4)):
        with (source_directory / f"{split}.jsonl").open(encoding="utf-8") as file:
            rows = [row for row in map(json.loads, file) if labels is None or row["label"] in labels]
        rows = random.Random(0).sample(rows, min(sample_size, len(rows)))
        labels = labels or {row["label"] for row in rows}
        path = output_directory / f"{split}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        settings.append(f"task.{split}={path}")
    return settings


def time_comparison(settings: list[str]) -> tuple[float, list[float]]:
    """Return the command's seconds, and the score of each arm and seed."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "lit_adapt", "train", *settings, "run_dir=run"]
        seconds, _ = run_command(command, Path(directory))
        arms = json.loads(Path(directory, "run", "results.json").read_text(encoding="utf-8"))["arms"]
    return seconds, [score for arm in arms.values() for score in arm["scores"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", help="more settings, such as trainer.devices=4")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int, default=160, help="training rows, which each stage sees once")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_intermixed_args()

    seconds = {name: [] for name in VARIANTS}
    scores = {}
    with tempfile.TemporaryDirectory() as directory:
        settings = write_splits(args.data, Path(directory), args.rows)
        settings += [f"model={args.model}", "arms=[base,tapt]", "seeds=[0,1,2]"]
        # The default model was published without its language-model head.
        settings += ["steps.tapt.max_steps=4", "steps.tapt.new_head=true", "steps.finetune.epochs=1"]
        for round_index in range(args.rounds):
            for name in sorted(VARIANTS, reverse=round_index % 2 == 0):
                elapsed_seconds, scores[name] = time_comparison([*settings, *args.overrides, VARIANTS[name]])
                seconds[name].append(elapsed_seconds)
                print(f"round {round_index + 1}, {name}: {elapsed_seconds:.1f} s", file=sys.stderr)
    for name, durations in seconds.items():
        print(f"{name}: {format_median_and_range(durations, 1)} s")
    speedups = [sequential / parallel for sequential, parallel in zip(*seconds.values(), strict=True)]
    print(f"speed-up: {format_median_and_range(speedups, 2)}")
    differences = [abs(sequential - parallel) for sequential, parallel in zip(*scores.values(), strict=True)]
    print(f"largest score difference: {max(differences):.4f}")


if __name__ == "__main__":
    main()
