"""Training speed, compared with the transformers Trainer.

    python benchmarks/training.py sentences TRAIN.jsonl
    python benchmarks/training.py blocks CORPUS.txt.gz --batch-size 4 --updates 2
    python benchmarks/training.py finetune TRAIN.jsonl

Each round draws a new random sample, except that the baselines on sorted batches get batches from the full
sorted file, which have almost no padding. The implementations alternate on it, with the same model, threads,
optimiser and clipping, each in a separate process, and ratios are taken within a round. They have the same
precision too, except that stock stays in float32 on a CPU, as the example scripts do.
Timing runs from the end of the untimed updates to the end of the last, so it covers data loading.
"""

import argparse
import gc
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
import traceback
from collections.abc import Container
from concurrent.futures import Future, ProcessPoolExecutor, wait
from itertools import islice
from pathlib import Path

import lightning
import numpy as np
import torch
import transformers
from flops import count_required_flops, measure_flops_per_second
from timing import format_median_and_range

from lit_adapt.config.steps import TrainingStep
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.data.base import iterate_shuffled_batches
from lit_adapt.data.token_store import TokenStore, TokenWriter
from lit_adapt.data.tokenizing import tokenize_corpus, tokenize_examples
from lit_adapt.datasets.corpus import read_texts
from lit_adapt.datasets.split_files import read_split
from lit_adapt.methods.classification.config import FinetuneStep
from lit_adapt.methods.classification.data import TaskDataModule
from lit_adapt.methods.classification.module import ClsFinetuneModule
from lit_adapt.methods.pretraining.config import MLMStep
from lit_adapt.methods.pretraining.data import DomainDataModule
from lit_adapt.methods.pretraining.module import MLMAdaptModule
from lit_adapt.nn.hardware import Hardware, choose_hardware
from lit_adapt.nn.heads import load_for_labels
from lit_adapt.nn.kernels import onednn
from lit_adapt.nn.pretrained import load_masked_lm, load_tokenizer
from lit_adapt.training.trainer import fit

LIT_ADAPT_VARIANTS = {
    "lit-adapt": {"cuda_graphs": True},
    "lit-adapt-mkl": {},  # with the baselines' kernel, which shows the gain from skipping work alone
    "lit-adapt-compiled": {"compile": True, "cuda_graphs": True},
    "lit-adapt-eager": {"cuda_graphs": False},
}
# Each baseline's TrainingArguments and `pad_to_multiple_of`. Every baseline but stock gets sorted batches.
BASELINES = {
    "stock": ({}, None),
    "grouped": ({}, None),
    "compiled": ({"torch_compile": True, "logging_nan_inf_filter": False}, 8),
    "graphed": ({"torch_compile_mode": "reduce-overhead", "logging_nan_inf_filter": False}, 32),
}


class UpdateTimer(lightning.Callback, transformers.TrainerCallback):
    """Records when each update ends, in either framework. A GPU is synchronised at `synchronized_updates`."""

    def __init__(self, synchronized_updates: Container[int] = range(2**31)) -> None:
        self.end_times: list[float] = []
        self.synchronized_updates = synchronized_updates

    def record_time(self, *args: object, **kwargs: object) -> None:
        if torch.cuda.is_available() and len(self.end_times) + 1 in self.synchronized_updates:
            torch.cuda.synchronize()
        self.end_times.append(time.perf_counter())

    on_train_batch_end = on_step_end = record_time

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        """Both base classes have this hook, with different arguments."""


class UpdateProfiler(lightning.Callback):
    """Prints the operators that take the most time in the updates after the first `untimed_count`."""

    def __init__(self, untimed_count: int) -> None:
        self.untimed_count = untimed_count
        self.profiler = torch.profiler.profile()

    def on_train_batch_start(self, trainer: lightning.Trainer, *_: object) -> None:
        if trainer.global_step == self.untimed_count:
            self.profiler.start()

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: object) -> None:
        if trainer.global_step == trainer.max_steps:
            self.profiler.stop()

    def on_train_end(self, trainer: lightning.Trainer, module: lightning.LightningModule) -> None:
        update_count = trainer.global_step - self.untimed_count
        device_type = getattr(torch.autograd.DeviceType, module.device.type.upper())
        attribute = "self_cpu_time_total" if module.device.type == "cpu" else "self_device_time_total"
        events = [
            event
            for event in self.profiler.key_averages()
            if event.device_type == device_type and not event.is_user_annotation
        ]
        rows = sorted((getattr(event, attribute) / 1e3, event.count, event.key) for event in events)
        print(
            f"PROFILE per update: {sum(row[0] for row in rows) / update_count:.2f} ms on {device_type.name}"
        )
        for milliseconds, call_count, name in rows[:-19:-1]:
            print(
                f"{milliseconds / update_count:9.2f} ms {call_count / update_count:6.0f} calls  {name[:110]}"
            )


class InOrderTrainer(transformers.Trainer):
    def _get_train_sampler(self, *args: object, **kwargs: object) -> None:
        return None


def choose_shared_hardware() -> Hardware:
    """Return the default hardware with an explicit precision, so that every implementation has the same."""
    return choose_hardware(TrainerConfig(precision=choose_hardware(TrainerConfig()).precision))


def make_training_arguments(
    directory: Path, settings: TrainingStep, hardware: Hardware, **extra_options: object
) -> transformers.TrainingArguments:
    return transformers.TrainingArguments(
        str(directory / "trainer"),
        per_device_train_batch_size=settings.batch_size,
        num_train_epochs=1,
        learning_rate=settings.lr,
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        optim="adamw_torch_fused",
        use_cpu=hardware.device.type == "cpu",
        bf16=hardware.precision == "bf16-mixed",
        fp16=hardware.precision == "16-mixed",
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=hardware.device.type == "cuda",
        dataloader_num_workers=2 * (hardware.device.type == "cuda"),
        disable_tqdm=True,
        **extra_options,
    )


def select_sorted_batches(lengths: np.ndarray, batch_size: int, batch_count: int) -> list[int]:
    """Return the indices of `batch_count` batches of the fully sorted file, evenly spaced over its tokens."""
    order = np.argsort(-lengths, kind="stable")
    cumulative_lengths = lengths[order].cumsum()
    midpoints = cumulative_lengths.searchsorted(
        (np.arange(batch_count) + 0.5) / batch_count * cumulative_lengths[-1]
    )
    start_indices = (midpoints - batch_size // 2).clip(0, max(0, len(order) - batch_size))
    return order.take(start_indices[:, None] + np.arange(batch_size), mode="wrap").ravel().tolist()


def write_samples(arguments: argparse.Namespace, directory: Path, seed: int) -> dict[str, list[int]]:
    """Write the stores `sample`, at random, and `sorted`, and return the label ids of each."""
    tokenizer = load_tokenizer(arguments.model)
    example_count = (arguments.updates + arguments.untimed) * arguments.batch_size
    if arguments.workload == "blocks":
        texts = islice(read_texts(arguments.file, arguments.text), 100 * example_count)
        store = tokenize_corpus(texts, tokenizer, directory / "all", max_length=512, packing="blocks")
        labels = [0] * len(store)
    else:
        split = read_split(arguments.file, arguments.text, "label")
        store, _ = tokenize_examples(split.texts, tokenizer, directory / "all", max_length=512)
        labels = np.unique(split.labels, return_inverse=True)[1].tolist()
    # Rows are repeated if the file has fewer than `example_count`.
    random_indices = random.Random(seed).sample(
        range(len(store)), example_count, counts=[-(-example_count // len(store))] * len(store)
    )
    sorted_indices = [
        index
        for batch_count in (arguments.untimed, arguments.updates)
        for index in select_sorted_batches(store.lengths, arguments.batch_size, batch_count)
    ]
    samples = {"sample": random_indices, "sorted": sorted_indices}
    for name, indices in samples.items():
        with TokenWriter(directory / name, len(tokenizer)) as writer:
            writer.write([store[index] for index in indices])
    return {name: [labels[index] for index in indices] for name, indices in samples.items()}


def measure_implementation(
    implementation: str,
    arguments: argparse.Namespace,
    directory: Path,
    label_ids: dict[str, list[int]],
    is_profiled: bool = False,
) -> tuple[float, ...]:
    """Return the tokens per second, the untimed seconds, the peak GB, and the percentage of the limit."""
    multiprocessing.set_start_method("fork", force=True)  # or the Trainer's workers would import torch again
    sample_name = "sample" if implementation in (*LIT_ADAPT_VARIANTS, "stock") else "sorted"
    store = TokenStore(directory / sample_name)
    labels = label_ids[sample_name]
    tokenizer = load_tokenizer(arguments.model)
    timer = UpdateTimer({arguments.untimed, arguments.untimed + arguments.updates})
    precision = "32" if implementation == "stock" and not torch.cuda.is_available() else arguments.precision
    hardware = choose_hardware(
        TrainerConfig(precision=precision, **LIT_ADAPT_VARIANTS.get(implementation, {}))
    )
    callbacks = [timer, *([UpdateProfiler(arguments.untimed)] if is_profiled else [])]
    is_classifier = arguments.workload == "finetune"
    settings = (FinetuneStep if is_classifier else MLMStep)(epochs=1, batch_size=arguments.batch_size)
    label_names = [str(index) for index in range(max(labels) + 1)]
    model = (
        load_for_labels(arguments.model, label_names) if is_classifier else load_masked_lm(arguments.model)
    )
    if is_classifier:
        settings = settings.resolve_lr(model.config.to_dict())  # the Trainer needs a number
    hardware = hardware.select_training_precision(model)
    # The order in which lit-adapt's sampler will visit the examples.
    updates = iterate_shuffled_batches(
        np.arange(len(store)), arguments.batch_size, 0, range(arguments.updates + arguments.untimed)
    )
    order = [index for _, update in updates for index in update]
    order = order if sample_name == "sample" else sorted(order)
    untimed_indices = order[: arguments.untimed * arguments.batch_size]
    timed_indices = order[arguments.untimed * arguments.batch_size :]

    peak_flops_per_second = measure_flops_per_second(hardware)
    lengths = store.lengths[timed_indices]
    output_count = len(timed_indices) if is_classifier else settings.mask_rate * (lengths - 2).sum()
    flops = count_required_flops(model, lengths, output_count, not is_classifier)

    if implementation == "lit-adapt-mkl":
        onednn.prefers_onednn = lambda: False
    if hardware.device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start_time = time.perf_counter()
    if implementation in LIT_ADAPT_VARIANTS:
        token_budget = hardware.micro_batch_tokens
        if is_classifier:
            split = (store, labels)
            data_module = TaskDataModule(
                split, split, batch_size=arguments.batch_size, micro_batch_tokens=token_budget
            )
            fit(ClsFinetuneModule(model, settings), data_module, hardware, callbacks=callbacks)
        else:
            data_module = DomainDataModule(
                store, tokenizer, settings, held_out=store, micro_batch_tokens=token_budget
            )
            fit(MLMAdaptModule(model, settings), data_module, hardware, callbacks=callbacks)
    else:
        lengths = store.lengths[timed_indices].reshape(-1, arguments.batch_size)
        print(f"{implementation}: {1 - lengths.mean() / lengths.max(axis=1).mean():.0%} padding", flush=True)
        rows = [
            {"input_ids": store[index].tolist()} | ({"label": labels[index]} if is_classifier else {})
            for index in untimed_indices + timed_indices
        ]
        collator_class = (
            transformers.DataCollatorWithPadding
            if is_classifier
            else transformers.DataCollatorForLanguageModeling
        )
        extra_options, length_multiple = BASELINES[implementation]
        options = make_training_arguments(directory, settings, hardware, **extra_options)
        collator = collator_class(tokenizer, pad_to_multiple_of=length_multiple)
        InOrderTrainer(model, options, collator, rows, callbacks=[timer]).train()

    if hardware.device.type == "cuda":
        # A graph's memory is reserved, but not counted as allocated.
        peak_bytes = torch.cuda.max_memory_reserved()
        model.cpu()
        gc.collect()
        torch.cuda.empty_cache()  # for the other implementations
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    timed_start = timer.end_times[arguments.untimed - 1]
    seconds = timer.end_times[-1] - timed_start
    limit_percentage = float(100 * flops / peak_flops_per_second / seconds)
    return (
        float(store.lengths[timed_indices].sum() / seconds),
        timed_start - start_time,
        peak_bytes / 1e9,
        limit_percentage,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=["sentences", "blocks", "finetune"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--updates", type=int, default=10, help="timed updates per implementation and round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples")
    parser.add_argument("--text", nargs="+", default=["text"], help="the text columns")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--untimed", type=int, help="default: 1, or on a GPU as many as are timed")
    parser.add_argument(
        "--against", nargs="*", choices=[*LIT_ADAPT_VARIANTS, *BASELINES][1:], help="default: all that apply"
    )
    parser.add_argument("--profile", action="store_true", help="also show a profile of lit-adapt's updates")
    parser.add_argument("--pause", action="store_true", help="after compiling, wait for a line of input")
    arguments = parser.parse_args()
    has_gpu = torch.cuda.device_count() > 0
    # On a GPU, the untimed updates compile the kernels for every size.
    arguments.untimed = arguments.untimed or (arguments.updates if has_gpu else 1)

    # Blocks are all one length, so grouping them changes nothing.
    baselines = ["stock"] if arguments.workload == "blocks" else ["stock", "grouped"]
    if has_gpu:
        baselines += ["compiled", "graphed", "lit-adapt-compiled", "lit-adapt-eager"]
    elif onednn.prefers_onednn():
        baselines.append("lit-adapt-mkl")
    implementations = ["lit-adapt", *(baselines if arguments.against is None else arguments.against)]
    results: dict[str, list[tuple[float, ...]]] = {name: [] for name in implementations}
    process_context = multiprocessing.get_context("forkserver")
    process_context.set_forkserver_preload(["__main__", "transformers.trainer"])
    # On a GPU each process is reused, so as to compile once. On a CPU that would hide its peak memory.
    max_tasks = None if has_gpu else 1
    pools = {
        name: ProcessPoolExecutor(1, process_context, max_tasks_per_child=max_tasks)
        for name in implementations
    }
    with tempfile.TemporaryDirectory() as directory:

        def submit_measurement(name: str, is_profiled: bool = False) -> Future:
            return pools[name].submit(
                measure_implementation, name, arguments, Path(directory), labels, is_profiled
            )

        labels = write_samples(arguments, Path(directory), arguments.seed + arguments.rounds)
        start_time = time.perf_counter()
        wait(
            [
                submit_measurement(name)
                for name in implementations
                if has_gpu and name not in ("stock", "grouped", "lit-adapt-eager")
            ]
        )
        print(f"Compiling took {time.perf_counter() - start_time:.0f} s.", flush=True)
        if arguments.pause:
            print("Waiting for a line on standard input.", flush=True)
            sys.stdin.readline()
        for round_index in range(arguments.rounds):
            labels = write_samples(arguments, Path(directory), arguments.seed + round_index)
            for name in list(results):
                if error := (future := submit_measurement(name)).exception():
                    traceback.print_exception(error)
                    del results[name]
                else:
                    results[name].append(future.result())
                    print(json.dumps({name: results[name][-1]}), flush=True)
        print_results(arguments, results)
        if arguments.profile:
            submit_measurement("lit-adapt", is_profiled=True).result()
    if failed_names := [name for name in implementations if name not in results]:
        sys.exit(f"Failed: {', '.join(failed_names)}")


def print_results(arguments: argparse.Namespace, results: dict[str, list[tuple[float, ...]]]) -> None:
    title = f"{arguments.workload}, {arguments.model}, batch {arguments.batch_size}"
    print(f"\n{title}: median (range) of {arguments.rounds} rounds")
    for name, rounds in results.items():
        rates, warmup_seconds, peak_gigabytes, limit_percentages = map(list, zip(*rounds, strict=True))
        reference_rates = [row[0] for row in next(iter(results.values()))]
        ratios = [reference_rate / rate for reference_rate, rate in zip(reference_rates, rates, strict=True)]
        print(
            f"RESULT {name:18} {format_median_and_range(rates, 0)} tokens/s, "
            f"{next(iter(results))} is {format_median_and_range(ratios, 2)}x, "
            f"{np.median(peak_gigabytes):.1f} GB, {np.median(limit_percentages):.0f}% of the limit, "
            f"{warmup_seconds[0]:.0f} s untimed",
            flush=True,
        )


if __name__ == "__main__":
    main()
