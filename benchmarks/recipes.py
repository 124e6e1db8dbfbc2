"""Compare recipes by their held-out masked-LM loss and their training time.

    python benchmarks/recipes.py screen CORPUS.txt DEV.jsonl
    python benchmarks/recipes.py race CORPUS.txt DEV.jsonl

`screen` trains each candidate on the same texts. `race` trains the paper's recipe in the transformers
Trainer, and then lit-adapt's `dapt` defaults for increasing numbers of updates, until they reach the lower of
the Trainer's two losses.
Every loss is on the same 15% masks of the dev texts. The first update counts as an average one.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
import transformers
from timing import format_median_and_range
from training import InOrderTrainer, UpdateTimer, make_training_arguments

from lit_adapt import DomainDataModule, MLMAdaptModule, MLMStep, tokenize_corpus
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.data.base import iterate_shuffled_batches
from lit_adapt.datasets.corpus import read_texts
from lit_adapt.nn.families import get_family
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.pretrained import load_masked_lm, load_tokenizer
from lit_adapt.registry import get_steps
from lit_adapt.training.trainer import fit, validate

PAPER_SETTINGS = {"mask_rate": 0.15, "dropout": None, "lr": 1e-4}
CANDIDATES: dict[str, dict[str, Any]] = {
    "paper": {},
    "no dropout": {"dropout": 0.0},
    "30% masks": {"mask_rate": 0.3},
    "30% masks, no dropout": {"mask_rate": 0.3, "dropout": 0.0},
    "the same, 40% masks": {"mask_rate": 0.4, "dropout": 0.0},
    "the same, masks from 40% to 15%": {"mask_rate": 0.4, "dropout": 0.0, "experiment": "decay"},
    "the same, lr 2e-4": {"mask_rate": 0.3, "dropout": 0.0, "lr": 2e-4},
    "the same, half the batch": {"mask_rate": 0.3, "dropout": 0.0, "batch_scale": 0.5},
    "the same, lower half frozen": {"mask_rate": 0.3, "dropout": 0.0, "freeze": 0.5},
    "the same, 4 x the batch": {"mask_rate": 0.3, "dropout": 0.0, "lr": 2e-4, "batch_scale": 4},
    "the same, 4 x the batch, Muon": {
        "mask_rate": 0.3,
        "dropout": 0.0,
        "lr": 5e-4,
        "batch_scale": 4,
        "experiment": "muon",
    },
}


class ExperimentalCallback(lightning.Callback):
    """Implements the candidates that no setting selects."""

    def __init__(self, name: str | None) -> None:
        self.name = name
        self.muon = None

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self.name == "decay":
            trainer.datamodule.train.masker.rate = 0.4 - 0.25 * trainer.global_step / trainer.max_steps

    def on_train_start(self, trainer: Any, module: Any) -> None:
        tokens = trainer.datamodule.train.collate(np.arange(1), 0).tokens
        layers = get_family(module.model)(module.model, tokens).get_layers()
        if self.name == "muon":
            matrices = [weight for weight in layers.parameters() if weight.ndim == 2]
            self.muon = torch.optim.Muon(matrices, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if self.muon:
            self.muon.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"]
            self.muon.step()
            self.muon.zero_grad()  # so that AdamW skips them


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, directory: Path) -> None:
        self.model = arguments.model
        self.directory = directory
        self.tokenizer = load_tokenizer(arguments.model)
        self.hardware = choose_hardware(TrainerConfig(precision=arguments.precision, num_workers=0))
        self.corpus, self.dev = (
            tokenize_corpus(read_texts(path, ["text"]), self.tokenizer, directory / name, max_length=512)
            for name, path in (("corpus", arguments.corpus), ("dev", arguments.dev))
        )

    def make_data_module(self, settings: MLMStep, seed: int = 0) -> DomainDataModule:
        token_budget = self.hardware.micro_batch_tokens
        return DomainDataModule(
            self.corpus,
            self.tokenizer,
            settings,
            held_out=self.dev,
            seed=seed,
            micro_batch_tokens=token_budget,
        )

    def measure_time_and_loss(self, model: Any, timer: UpdateTimer) -> tuple[float, float]:
        """Return the seconds of training that `timer` recorded, and the held-out loss of `model`."""
        loss = validate(MLMAdaptModule(model), self.make_data_module(MLMStep()), self.hardware)["val_loss"]
        return np.diff(timer.end_times).mean() * len(timer.end_times), loss

    def train_lit_adapt(
        self, settings: MLMStep, seed: int, experiment: str | None = None
    ) -> tuple[float, float]:
        module = MLMAdaptModule(load_masked_lm(self.model), settings)
        timer = UpdateTimer()
        fit(
            module,
            self.make_data_module(settings, seed),
            self.hardware,
            callbacks=[timer, ExperimentalCallback(experiment)],
        )
        return self.measure_time_and_loss(module.model, timer)

    def train_transformers(self, settings: MLMStep, seed: int, *, is_grouped: bool) -> tuple[float, float]:
        updates = iterate_shuffled_batches(
            np.arange(len(self.corpus)), settings.batch_size, seed, range(settings.max_steps)
        )
        order = np.concatenate([indices for _, indices in updates if len(indices) == settings.batch_size])
        if is_grouped:  # sorted into batches, which then come in random order
            batches = order[np.argsort(self.corpus.lengths[order])].reshape(-1, settings.batch_size)
            order = np.random.default_rng(seed).permutation(batches).ravel()
        options = make_training_arguments(
            self.directory,
            settings,
            self.hardware,
            warmup_steps=settings.warmup,
            adam_beta2=0.98,
            adam_epsilon=1e-6,
        )
        model = load_masked_lm(self.model)
        timer = UpdateTimer()
        rows = [{"input_ids": self.corpus[index].tolist()} for index in order]
        collator = transformers.DataCollatorForLanguageModeling(self.tokenizer)
        InOrderTrainer(model, options, collator, rows, callbacks=[timer]).train()
        return self.measure_time_and_loss(model, timer)


def compare_candidates(benchmark: Benchmark, base_settings: MLMStep) -> None:
    for name, overrides in CANDIDATES.items():
        overrides = PAPER_SETTINGS | overrides
        batch_scale = overrides.pop("batch_scale", 1)
        experiment = overrides.pop("experiment", None)
        scaled_settings = {
            "batch_size": int(base_settings.batch_size * batch_scale),
            "max_steps": int(base_settings.max_steps / batch_scale),
        }
        seconds, loss = benchmark.train_lit_adapt(
            replace(base_settings, **overrides, **scaled_settings), 0, experiment
        )
        print(f"RESULT {name:34} {seconds:.0f} s, loss {loss:.3f}", flush=True)


def compare_time_to_loss(benchmark: Benchmark, base_settings: MLMStep, rounds: int) -> None:
    ratios: dict[str, list[float]] = {"stock": [], "grouped": []}
    for seed in range(rounds):
        baselines = {
            name: benchmark.train_transformers(
                replace(base_settings, **PAPER_SETTINGS), seed, is_grouped=name == "grouped"
            )
            for name in ratios
        }
        target_loss = min(loss for _, loss in baselines.values())
        for fraction in (0.5, 0.75, 1, 1.25, 1.5, 2):
            seconds, loss = benchmark.train_lit_adapt(
                replace(base_settings, max_steps=round(fraction * base_settings.max_steps)), seed
            )
            if loss <= target_loss:
                break
        print(
            f"RESULT {baselines}; lit-adapt: {fraction} of the updates, {seconds:.1f} s, loss {loss:.3f}",
            flush=True,
        )
        for name, (baseline_seconds, _) in baselines.items():
            ratios[name].append(baseline_seconds / seconds if loss <= target_loss else np.nan)
    print(
        "RESULT",
        ", ".join(f"{format_median_and_range(speedups, 2)}x {name}" for name, speedups in ratios.items()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["screen", "race"])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("dev", type=Path)
    parser.add_argument("--model", default="distilbert/distilroberta-base")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--updates", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    base_settings = replace(
        get_steps()["dapt"].defaults, batch_size=arguments.batch_size, max_steps=arguments.updates
    )
    with tempfile.TemporaryDirectory() as directory:
        benchmark = Benchmark(arguments, Path(directory))
        if arguments.command == "screen":
            compare_candidates(benchmark, base_settings)
        else:
            compare_time_to_loss(benchmark, base_settings, arguments.rounds)


if __name__ == "__main__":
    main()
