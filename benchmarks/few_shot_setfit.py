"""Train SetFit, with its defaults, on the few-shot samples of lit-adapt's seeds.

    python benchmarks/few_shot_setfit.py draw RUN_DIR/config.yaml draws.json
    OTHER/bin/python benchmarks/few_shot_setfit.py train draws.json sentence-transformers/all-MiniLM-L6-v2

The second command requires only `setfit`, which may need a separate environment. Training is timed.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path


def write_samples(args):
    """Write each seed's sample and the scored split of the recipe `args.source` to `args.target`."""
    from lit_adapt.config.loader import load_config
    from lit_adapt.pipeline.graph import make_plan

    plan = make_plan(load_config(args.source), download=False)

    def to_columns(split):
        return {
            "text": [" ".join(row) for row in split.texts],
            "label": split.get_label_ids(plan.task.labels),
        }

    samples = {seed: to_columns(plan.task.sample_few_shot(seed)) for seed in plan.config.seeds}
    Path(args.target).write_text(json.dumps({"draws": samples, "test": to_columns(plan.task.scored_split)}))


def train_setfit(args):
    """Train the model `args.target` on each sample in `args.source`, and print its accuracy."""
    import datasets
    import setfit
    import torch

    content = json.loads(Path(args.source).read_text())
    scores = []
    for seed, rows in content["draws"].items():
        start_time = time.perf_counter()
        model = setfit.SetFitModel.from_pretrained(args.target)
        # On a CPU, SetFit's `use_amp` does not apply.
        model.model_body.forward = torch.autocast("cpu", enabled=args.bf16)(model.model_body.forward)
        with tempfile.TemporaryDirectory() as output_directory:
            settings = setfit.TrainingArguments(
                output_directory, seed=int(seed), report_to="none", save_strategy="no"
            )
            setfit.Trainer(model, settings, train_dataset=datasets.Dataset.from_dict(rows)).train()
        seconds = time.perf_counter() - start_time
        predicted = model.predict(content["test"]["text"], as_numpy=True)
        scores.append(float((predicted == content["test"]["label"]).mean()))
        print(f"seed {seed}: accuracy {scores[-1]:.4f} after {seconds:.0f} s", flush=True)
    print(f"mean accuracy {statistics.mean(scores):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["draw", "train"])
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument("--bf16", action="store_true", help="mixed precision on a CPU")
    args = parser.parse_args()
    {"draw": write_samples, "train": train_setfit}[args.command](args)
