"""Calibration and ONNX export on a real task: accuracy, agreement and speed.

    python benchmarks/deployment.py train TASK_DIRECTORY WORK_DIRECTORY  # calibration error before and after
    python benchmarks/deployment.py compare WORK_DIRECTORY               # ONNX against the original
    python benchmarks/deployment.py speed WORK_DIRECTORY                 # compared with transformers.pipeline

TASK_DIRECTORY has train.jsonl, dev.jsonl and test.jsonl. Speeds are CPU time on one thread, in float32 unless
quantized, with the models loaded and tokenization included. The variants alternate within each round.
"""

import argparse
import json
import random
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from timing import format_median_and_range

import lit_adapt

PIPELINE_BATCH_SIZE = 32


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(map(json.loads, file))


def run_training(args):
    """Fine-tune on seeded samples of the task's splits, and print the calibration error on its test rows."""
    args.work_directory.mkdir(parents=True, exist_ok=True)
    overrides = {
        "model": args.model,
        "arms": ["base", "tfidf"],
        "seeds": [0],
        "task.metric": "accuracy",
        "steps.finetune": {"lr": 1e-4, "max_steps": args.updates, "validate_every": args.updates},
        "trainer": {"accelerator": "cpu", "precision": "32", "parallel_stages": 1},
        "run_dir": args.work_directory / "run",
        "cache_dir": args.work_directory / "cache",
    }
    for name, row_count in (("train", args.train_rows), ("dev", args.dev_rows), ("test", args.test_rows)):
        rows = read_rows(args.task_directory / f"{name}.jsonl")
        sample = random.Random(0).sample(rows, min(row_count, len(rows)))
        overrides[f"task.{name}"] = args.work_directory / f"{name}.jsonl"
        overrides[f"task.{name}"].write_text("".join(json.dumps(row) + "\n" for row in sample))
    results = lit_adapt.train(None, overrides)
    for stage in results["stages"]:
        if calibration := stage.get("calibration"):
            print(
                f"{stage['name']}: accuracy {calibration['accuracy'][-1]:.1%} "
                f"({calibration['accuracy'][4]:.1%} at 50% coverage), "
                f"temperature {calibration['temperature']:.2f}, "
                f"calibration error {calibration['error_before']:.1%} -> {calibration['error']:.1%}"
            )


def load_predictors(work_directory):
    """Return the fine-tuned model and its two ONNX exports by name, exporting them if necessary."""
    model_directory = work_directory / "run" / "models" / "base"
    predictors = {"lit-adapt": lit_adapt.load(model_directory, accelerator="cpu", precision="32")}
    for name, quantize in (("onnx-float32", False), ("onnx-int8", True)):
        if not (work_directory / name).exists():
            start_time = time.process_time()
            sample = read_rows(work_directory / "dev.jsonl")[:32]
            results = lit_adapt.export(model_directory, work_directory / name, quantize=quantize, data=sample)
            sizes = f"{results['original']['megabytes']:.1f} -> {results['onnx']['megabytes']:.1f} MB"
            print(f"{name}: {sizes}, exported in {time.process_time() - start_time:.0f} s")
        predictors[name] = lit_adapt.load(work_directory / name)
    return predictors


def run_comparison(args):
    """Print each export's accuracy on the test rows, and its agreement with the run's stored predictions."""
    rows = read_rows(args.work_directory / "run" / "predictions" / "base" / "seed-0.jsonl")
    gold = [row["label"] for row in rows]
    expected = [row["prediction"] for row in rows]
    print(f"original: accuracy {np.equal(expected, gold).mean():.2%} on {len(rows):,} rows")
    _, *exports = load_predictors(args.work_directory).items()
    for name, predictor in exports:
        actual = predictor.predict(rows)
        agreement = np.equal(actual, expected).mean()
        print(f"{name}: accuracy {np.equal(actual, gold).mean():.2%}, agreement {agreement:.2%}")


def run_speed(args):
    """Print each variant's milliseconds per text, for one text per call and for all texts in one call."""
    texts = [row["text"] for row in read_rows(args.work_directory / "test.jsonl")[: args.rows]]
    model_directory = str(args.work_directory / "run" / "models" / "base")
    pipeline = transformers.pipeline(
        "text-classification", model_directory, batch_size=PIPELINE_BATCH_SIZE, truncation=True, device="cpu"
    )
    variants = {
        "pipeline": lambda batch: pipeline(batch[0], batch_size=1) if len(batch) == 1 else pipeline(batch)
    }
    variants |= {name: model.predict for name, model in load_predictors(args.work_directory).items()}
    workloads = {"one text": [[text] for text in texts[: len(texts) // 2]], "file": [texts]}
    for predict in variants.values():
        predict(texts[:4])
    for workload, batches in workloads.items():
        milliseconds = {name: [] for name in variants}
        for _ in range(args.rounds):
            for name, predict in variants.items():
                start_time = time.process_time()
                for batch in batches:
                    predict(batch)
                milliseconds[name].append(1000 * (time.process_time() - start_time) / sum(map(len, batches)))
        for name, round_milliseconds in milliseconds.items():
            speedups = np.divide(milliseconds["pipeline"], round_milliseconds).tolist()
            print(
                f"{workload:9} {name:13} {format_median_and_range(round_milliseconds, 1)} ms per text, "
                f"{format_median_and_range(speedups, 2)}x the pipeline"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    subparsers = parser.add_subparsers(required=True)
    train, compare, speed = map(subparsers.add_parser, ("train", "compare", "speed"))
    train.add_argument("task_directory", type=Path)
    for command, run in ((train, run_training), (compare, run_comparison), (speed, run_speed)):
        command.add_argument("work_directory", type=Path)
        command.set_defaults(run=run)
    train.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    train.add_argument("--updates", type=int, default=100)
    train.add_argument("--train-rows", type=int, default=300)
    train.add_argument("--dev-rows", type=int, default=200)
    train.add_argument("--test-rows", type=int, default=1500)
    speed.add_argument("--rows", type=int, default=96)
    speed.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.run(args)


if __name__ == "__main__":
    main()
