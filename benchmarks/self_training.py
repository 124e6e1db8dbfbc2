"""The recipe `best` on four public classification tasks with few labels.

    python benchmarks/self_training.py DATA_DIRECTORY OUTPUT_DIRECTORY [key=value ...] [--tasks ...]

DATA_DIRECTORY has one directory per task, with train.jsonl, dev.jsonl, test.jsonl and optionally
unlabelled.txt. Training rows beyond the label budget become unlabelled text. Finished stages are cached in
OUTPUT_DIRECTORY, so the command can be interrupted and repeated.
"""

import argparse
import random
from pathlib import Path

import lit_adapt
from lit_adapt.formats.files import write_text

LABEL_BUDGETS = {"ag_news": 100, "rct": 500, "sentiment": 200, "chemprot": 500}
DEV_ROW_COUNT = 500
TEST_ROW_COUNT = 2000
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def read_shuffled_lines(path: Path) -> list[str]:
    """Return the lines of `path`, with their line breaks, in a fixed random order."""
    with path.open(encoding="utf-8") as file:
        lines = list(file)
    random.Random(0).shuffle(lines)
    return lines


def write_task_sample(task_directory: Path, output_directory: Path, label_budget: int) -> list[str]:
    """Write random samples of the splits in `task_directory`, and return the settings that name them."""
    train_lines = read_shuffled_lines(task_directory / "train.jsonl")
    samples = {
        "train": train_lines[:label_budget],
        "dev": read_shuffled_lines(task_directory / "dev.jsonl")[:DEV_ROW_COUNT],
        "test": read_shuffled_lines(task_directory / "test.jsonl")[:TEST_ROW_COUNT],
        "remainder": train_lines[label_budget:],  # only its text column is read
    }
    for name, lines in samples.items():
        write_text(output_directory / f"{name}.jsonl", "".join(lines))
    unlabelled_paths = list(task_directory.glob("unlabelled.txt"))
    if samples["remainder"]:
        unlabelled_paths.append(output_directory / "remainder.jsonl")
    return [
        *(f"task.{split}={output_directory / split}.jsonl" for split in ("train", "dev", "test")),
        f"task.unlabelled=[{','.join(map(str, unlabelled_paths))}]",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=LABEL_BUDGETS, default=list(LABEL_BUDGETS))
    parser.add_argument("--recipe", default="best")
    arguments, overrides = parser.parse_known_args()
    for task in arguments.tasks:
        directory = arguments.output_directory / task
        settings = [
            *write_task_sample(arguments.data_directory / task, directory / "data", LABEL_BUDGETS[task]),
            f"model={MODEL}",
            "task.metric=accuracy",
            f"run_dir={directory / 'run'}",
            f"cache_dir={arguments.output_directory / 'cache'}",
        ]
        lit_adapt.train(arguments.recipe, settings + overrides)
        print((directory / "run" / "report.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
