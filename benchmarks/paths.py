"""Every objective and kind of fine-tuning, compared with the transformers Trainer, on small models.

    python benchmarks/paths.py CHEMPROT.jsonl SCITLDR.jsonl REVIEWS.jsonl [--only causal lora]

The method is that of training.py, in one process. The Trainer gets the same examples precomputed, so it
spends no time on masks, pairs or windows. Its causal blocks attend across documents, as in its examples.
"""

import argparse
import random
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import torch.nn.functional as F
import transformers
from timing import format_median_and_range
from torch.nn.utils.rnn import pad_sequence
from training import InOrderTrainer, UpdateTimer, choose_shared_hardware, make_training_arguments

import lit_adapt
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.data.base import iterate_shuffled_batches
from lit_adapt.datasets.corpus import split_sentences
from lit_adapt.formats.records import read_records
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.heads import load_for_labels
from lit_adapt.nn.pretrained import load_language_model, load_tokenizer
from lit_adapt.training.trainer import fit

MODELS = {
    "roberta": "distilbert/distilroberta-base",
    "bert": "google-bert/bert-base-uncased",
    "gpt2": "distilbert/distilgpt2",
    "t5": "google-t5/t5-small",
}


class Workload(NamedTuple):
    model_key: str
    dataset_name: str
    settings: Any
    task_type: str | None = None


WORKLOADS = {
    "word": Workload("roberta", "sentences", lit_adapt.MLMStep(masking="word")),
    "span": Workload("roberta", "sentences", lit_adapt.MLMStep(masking="span")),
    "next_sentence": Workload(
        "bert", "abstracts", lit_adapt.MLMStep(objective="next_sentence", max_length=64)
    ),
    "causal": Workload("gpt2", "sentences", lit_adapt.MLMStep()),
    "causal_blocks": Workload("gpt2", "sentences", lit_adapt.MLMStep(packing="blocks", max_length=128)),
    "span_corruption": Workload("t5", "sentences", lit_adapt.MLMStep()),
    "seq2seq": Workload("t5", "abstracts", lit_adapt.Seq2SeqStep(), "seq2seq"),
    "decoder": Workload("gpt2", "sentences", lit_adapt.FinetuneStep(), "classification"),
    "decoder_lm": Workload("gpt2", "sentences", lit_adapt.FinetuneStep(lm_weight=0.5), "classification"),
    "multilabel": Workload("roberta", "sentences", lit_adapt.FinetuneStep(), "multilabel"),
    "regression": Workload("roberta", "sentences", lit_adapt.FinetuneStep(), "regression"),
    "lora": Workload("roberta", "sentences", lit_adapt.FinetuneStep(lora_rank=8), "classification"),
    "windows": Workload(
        "roberta", "reviews", lit_adapt.FinetuneStep(long_texts="windows", max_length=128), "classification"
    ),
}


def make_data_module(
    workload: Workload, rows: list[tuple[str, str]], tokenizer: Any, directory: str, token_budget: int
) -> Any:
    settings = workload.settings
    texts = [text for text, _ in rows]
    options = {"max_length": settings.max_length or 512}
    if workload.task_type is None:
        if settings.objective == "next_sentence":
            documents = [split_sentences(text, "en") for text in texts]
            store = lit_adapt.tokenize_documents(documents, tokenizer, directory, **options)
        else:
            store = lit_adapt.tokenize_corpus(
                texts, tokenizer, directory, packing=settings.packing, **options
            )
        return lit_adapt.DomainDataModule(
            store, tokenizer, settings, held_out=store, micro_batch_tokens=token_budget
        )
    truncation_options = getattr(settings, "truncation_options", {})
    store, _ = lit_adapt.tokenize_examples(
        [[text] for text in texts], tokenizer, directory, **options, **truncation_options
    )
    batch_options = {"batch_size": settings.batch_size, "micro_batch_tokens": token_budget}
    if workload.task_type == "seq2seq":
        return lit_adapt.Seq2SeqDataModule(
            tokenizer, (store, [target for _, target in rows]), **batch_options
        )
    samples = np.random.default_rng(0).random((len(store), 3))  # labels do not affect the speed
    labels = {
        "classification": samples.argmax(axis=1),
        "multilabel": samples > 0.5,
        "regression": samples[:, 0],
    }
    return lit_adapt.TaskDataModule(
        (store, labels[workload.task_type]), with_next_tokens=settings.lm_weight > 0, **batch_options
    )


def make_reference_rows(workload: Workload, data_module: Any, index: int) -> list[dict[str, torch.Tensor]]:
    """Return the example at `index` as transformers takes it: one row, or one per window."""
    micro_batch = data_module.train.collate(np.array([index]), 0)
    input_ids = micro_batch.tokens.input_ids
    if micro_batch.source:
        return [{"input_ids": micro_batch.source.input_ids, "labels": input_ids}]
    if workload.task_type:
        windows = input_ids.chunk(-(-len(input_ids) // (workload.settings.max_length or 512)))
        return [{"input_ids": window, "labels": micro_batch.targets[0]} for window in windows]
    if workload.model_key == "gpt2":
        return [{"input_ids": input_ids, "labels": input_ids}]
    row = {
        "input_ids": input_ids,
        "labels": torch.full_like(input_ids, -100).index_put(
            (micro_batch.target_indices,), micro_batch.targets
        ),
    }
    if micro_batch.auxiliary_targets is not None:
        row |= {
            "token_type_ids": micro_batch.tokens.token_type_ids,
            "next_sentence_label": micro_batch.auxiliary_targets.sum(),
        }
    return [row]


def collate_rows(pad_id: int, examples: list[list[dict[str, torch.Tensor]]]) -> dict[str, Any]:
    rows = [
        row | {"attention_mask": torch.ones_like(row["input_ids"])}
        for window_rows in examples
        for row in window_rows
    ]
    padding_values = {"input_ids": pad_id, "labels": -100}
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {
        name: pad_sequence(column, True, padding_values.get(name, 0))
        if column[0].ndim
        else torch.stack(column)
        for name, column in columns.items()
    } | {"window_counts": [len(window_rows) for window_rows in examples]}


def compute_reference_loss(settings: Any, model: Any, inputs: dict[str, Any], **_: Any) -> torch.Tensor:
    window_counts = inputs.pop("window_counts")
    if max(window_counts) > 1:
        labels = torch.stack(
            [window_labels[0] for window_labels in inputs.pop("labels").split(window_counts)]
        )
        return F.cross_entropy(
            torch.stack([logits.mean(dim=0) for logits in model(**inputs).logits.split(window_counts)]),
            labels,
        )
    if not getattr(settings, "lm_weight", 0):
        return model(**inputs).loss
    output = model(**inputs, output_hidden_states=True)
    logits = F.linear(output.hidden_states[-1][:, :-1], model.get_input_embeddings().weight)
    targets = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)[:, 1:]
    return output.loss + settings.lm_weight * F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def measure_seconds(
    implementation: str, workload: Workload, model_name: str, data_module: Any, tokenizer: Any, directory: str
) -> float:
    timer = UpdateTimer()
    hardware = choose_shared_hardware()
    settings = workload.settings
    if workload.task_type in (None, "seq2seq"):
        model = load_language_model(model_name, getattr(settings, "objective", "auto"))
    else:
        model = load_for_labels(model_name, ["a", "b", "c"], workload.task_type)
        settings = settings.resolve_lr(model.config.to_dict())  # the Trainer needs a number
    if implementation == "lit-adapt":
        modules: dict[str | None, Callable] = {
            None: lit_adapt.MLMAdaptModule,
            "seq2seq": partial(lit_adapt.Seq2SeqModule, tokenizer=tokenizer),
        }
        module = modules.get(workload.task_type, lit_adapt.ClsFinetuneModule)(model, settings=settings)
        fit(module, data_module, hardware, callbacks=[timer])
        return timer.end_times[-1] - timer.end_times[0]
    updates = iterate_shuffled_batches(
        data_module.train.indices, settings.batch_size, 0, range(settings.max_steps)
    )
    order = [index for _, update in updates for index in update]
    if implementation == "grouped":
        order[settings.batch_size :] = sorted(
            order[settings.batch_size :], key=lambda index: -data_module.train.lengths[index]
        )
    if rank := settings.lora_rank:
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=rank, target_modules="all-linear", task_type="SEQ_CLS")
        )
    options = make_training_arguments(Path(directory), settings, hardware, remove_unused_columns=False)
    rows = [make_reference_rows(workload, data_module, index) for index in order]
    trainer = InOrderTrainer(
        model, options, partial(collate_rows, tokenizer.pad_token_id), rows, callbacks=[timer]
    )
    trainer.compute_loss = partial(compute_reference_loss, settings)
    trainer.train()
    return timer.end_times[-1] - timer.end_times[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for argument_name in ("sentences", "abstracts", "reviews"):
        parser.add_argument(argument_name, type=Path)
    for model_key, default in MODELS.items():
        parser.add_argument(f"--{model_key}", default=default)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--updates", type=int, default=3, help="timed updates per implementation and round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()

    for workload_name in arguments.only:
        workload = WORKLOADS[workload_name]
        workload = workload._replace(
            settings=replace(
                workload.settings, batch_size=arguments.batch_size, max_steps=arguments.updates + 1
            )
        )
        columns = ["source", "target"] if workload.dataset_name == "abstracts" else ["text", "label"]
        rows = [record.values for record in read_records(vars(arguments)[workload.dataset_name], columns, "")]
        model_name = vars(arguments)[workload.model_key]
        seconds = {"lit-adapt": [], "stock": [], "grouped": []}
        tokenizer = load_tokenizer(model_name)
        token_budget = choose_hardware(TrainerConfig()).micro_batch_tokens
        for seed in range(arguments.rounds):
            sample = random.Random(seed).sample(
                rows, min(len(rows), 4 * arguments.batch_size * (arguments.updates + 1))
            )
            with tempfile.TemporaryDirectory() as directory:
                data_module = make_data_module(workload, sample, tokenizer, directory, token_budget)
                for implementation, durations in seconds.items():
                    durations.append(
                        measure_seconds(
                            implementation, workload, model_name, data_module, tokenizer, directory
                        )
                    )
        ratios = {
            baseline: np.divide(seconds[baseline], seconds["lit-adapt"]).tolist()
            for baseline in ("stock", "grouped")
        }
        formatted = ", ".join(
            f"{format_median_and_range(speedups, 2)}x {baseline}" for baseline, speedups in ratios.items()
        )
        milliseconds = 1000 * np.median(seconds["lit-adapt"]) / arguments.updates
        print(
            f"RESULT {workload_name:16} {milliseconds:.0f} ms per update: {formatted}",
            flush=True,
        )


if __name__ == "__main__":
    main()
