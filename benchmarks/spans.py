"""Training speed for tagging and question answering, against the transformers Trainer.

    python benchmarks/spans.py tagging NER_TRAIN.txt
    python benchmarks/spans.py qa SQUAD_TRAIN.json

The method is that of training.py, in one process. The Trainer gets lit-adapt's windows, already tokenized.
"""

import argparse
import random
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from paths import collate_rows
from timing import format_median_and_range
from torch import Tensor
from training import InOrderTrainer, UpdateTimer, choose_shared_hardware, make_training_arguments

import lit_adapt
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.formats.spans.files import read_span_rows
from lit_adapt.formats.spans.records import build_records
from lit_adapt.methods.spans.config import QAStep, TaggingStep
from lit_adapt.methods.spans.reader import find_answer_positions
from lit_adapt.methods.spans.tagging import make_tag_names
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.heads import load_for_answers, load_for_tags
from lit_adapt.nn.pretrained import load_tokenizer
from lit_adapt.training.trainer import fit

BASELINES = ("stock", "grouped")


def make_trainer_row(workload: str, data: Any, index: int) -> dict[str, Tensor]:
    """Return training window `index` of `data` as the inputs of a transformers model."""
    micro_batch = data.train.collate(np.array([index]), 0)
    input_ids = micro_batch.tokens.input_ids
    if workload == "tagging":
        token_indices = micro_batch.details.slots.input_ids[micro_batch.target_indices]
        labels = torch.full_like(input_ids, -100).index_put((token_indices,), micro_batch.targets)
        return {"input_ids": input_ids, "labels": labels}
    start, end = find_answer_positions(micro_batch.details.batch, micro_batch.details.gold)[0]
    return {"input_ids": input_ids, "start_positions": start, "end_positions": end}


def measure_seconds(
    implementation: str, args: argparse.Namespace, data: Any, tags: list[str], pad_id: int
) -> float:
    """Return the time that `implementation` takes for `args.updates` updates, after a warm-up update."""
    timer = UpdateTimer()
    hardware = choose_shared_hardware()
    is_tagging = args.workload == "tagging"
    settings = (TaggingStep if is_tagging else QAStep)(batch_size=args.batch_size, max_steps=args.updates + 1)
    model = load_for_tags(args.model, tags) if is_tagging else load_for_answers(args.model)
    if implementation == "lit-adapt":
        module_class = lit_adapt.TaggingModule if is_tagging else lit_adapt.ReaderModule
        fit(module_class(model, settings), data, hardware, callbacks=[timer])
        return timer.end_times[-1] - timer.end_times[0]
    order = [index for _, indices in data.iterate_batch_indices(range(args.updates + 1)) for index in indices]
    if implementation == "grouped":
        order[args.batch_size :] = sorted(
            order[args.batch_size :], key=lambda index: -data.train.lengths[index]
        )
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = make_training_arguments(
            Path(output_directory), settings, hardware, remove_unused_columns=False
        )
        rows = [[make_trainer_row(args.workload, data, index)] for index in order]
        trainer = InOrderTrainer(model, arguments, partial(collate_rows, pad_id), rows, callbacks=[timer])
        trainer.compute_loss = lambda model, inputs, **_: model(
            **{name: value for name, value in inputs.items() if name != "window_counts"}
        )["loss"]
        trainer.train()
    return timer.end_times[-1] - timer.end_times[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=["tagging", "qa"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", type=Path, default="FacebookAI/roberta-base")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--updates", type=int, default=3, help="timed updates per implementation and round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()

    rows = read_span_rows(args.file)
    tokenizer = load_tokenizer(args.model)
    is_tagging = args.workload == "tagging"
    tags = make_tag_names(sorted({span.label for row in rows for span in row.spans}) if is_tagging else [])
    options = {
        "batch_size": args.batch_size,
        "micro_batch_tokens": choose_hardware(TrainerConfig()).micro_batch_tokens,
    }
    seconds: dict[str, list[float]] = {implementation: [] for implementation in ("lit-adapt", *BASELINES)}
    for seed in range(args.rounds):
        sample = random.Random(seed).sample(rows, (args.updates + 1) * args.batch_size)
        records = build_records([row.texts for row in sample], [row.spans for row in sample], None)
        if is_tagging:
            data_module = lit_adapt.TaggingDataModule(tokenizer, tags, records, **options)
        else:
            data_module = lit_adapt.ReaderDataModule(tokenizer, [records], **options)
        for implementation, durations in seconds.items():
            durations.append(measure_seconds(implementation, args, data_module, tags, tokenizer.pad_token_id))
    ratios = {name: np.divide(seconds[name], seconds["lit-adapt"]).tolist() for name in BASELINES}
    speedups = ", ".join(
        f"{format_median_and_range(round_ratios, 2)}x {name}" for name, round_ratios in ratios.items()
    )
    milliseconds = 1000 * np.median(seconds["lit-adapt"]) / args.updates
    print(f"RESULT {args.workload:8} {milliseconds:.0f} ms an update: {speedups}")


if __name__ == "__main__":
    main()
