"""Questions per second of multiple-choice training, compared with transformers' Trainer.

    python benchmarks/multiple_choice.py C3_TRAIN.json --model google-bert/bert-base-multilingual-cased

Both sides run one epoch over the same sample, with the same tokens, batch size and precision, after a warm-up
run. Loading and tokenization are not timed. The Trainer's collator needs equally many options, so the sample
has only questions with the most frequent count. The Trainer runs both shuffled and grouped by length.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import batched
from pathlib import Path

import torch
import transformers
from timing import format_median_and_range

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.data.base import BaseDataModule
from lit_adapt.datasets.choices import count_options, read_choice_split
from lit_adapt.datasets.split import Split
from lit_adapt.formats.choices import CHOICE_COLUMNS, OPTION_LETTERS
from lit_adapt.methods.multiple_choice.config import ChoiceStep
from lit_adapt.methods.multiple_choice.data import ChoiceDataset, tokenize_questions
from lit_adapt.methods.multiple_choice.model import encode_questions
from lit_adapt.methods.multiple_choice.module import ChoiceModule
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.pretrained import load_tokenizer
from lit_adapt.training.trainer import fit

LEARNING_RATE = 2e-5


def measure_seconds(train: Callable[[], object]) -> float:
    """Return the wall time of `train`, including the GPU work that it queues."""
    start_time = time.perf_counter()
    train()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def time_lit_adapt(args: argparse.Namespace, split: Split, directory: Path) -> float:
    """Return the seconds of one epoch on `split`. `directory` is for temporary files."""
    hardware = choose_hardware(TrainerConfig(precision=args.precision, devices=1))
    store, _ = tokenize_questions(split.texts, load_tokenizer(args.model), directory, args.max_length, 512)
    dataset = ChoiceDataset(store, split.encode_targets(OPTION_LETTERS), hardware.micro_batch_tokens)
    data_module = BaseDataModule(dataset, None, batch_size=args.batch_size, seed=0, num_workers=0)
    settings = ChoiceStep(epochs=1, batch_size=args.batch_size, lr=LEARNING_RATE)
    module = ChoiceModule(transformers.AutoModelForMultipleChoice.from_pretrained(args.model), settings)
    return measure_seconds(lambda: fit(module, data_module, hardware))


def time_trainer(args: argparse.Namespace, split: Split, directory: Path, *, sampling: str) -> float:
    """Return the seconds of one Trainer epoch on `split`, with `shuffled` or `grouped` `sampling`."""
    tokenizer = load_tokenizer(args.model)
    encoded = encode_questions(tokenizer, split.texts, args.max_length, 512)
    columns = {"input_ids": encoded.input_ids, "token_type_ids": encoded.token_type_ids}
    examples = [{"label": int(target)} for target in split.encode_targets(OPTION_LETTERS)]
    for name, sequences in columns.items():
        for example, options in zip(
            examples, batched(sequences or (), count_options(split.texts[0])), strict=False
        ):
            example[name] = list(options)
    lengths = [max(map(len, example["input_ids"])) for example in examples]

    class LengthGroupedTrainer(transformers.Trainer):
        def _get_train_sampler(self, *_: object) -> object:
            # The built-in option would use a question's option count as its length.
            return transformers.trainer_pt_utils.LengthGroupedSampler(args.batch_size, lengths=lengths)

    trainer = (LengthGroupedTrainer if sampling == "grouped" else transformers.Trainer)(
        transformers.AutoModelForMultipleChoice.from_pretrained(args.model),
        transformers.TrainingArguments(
            str(directory),
            num_train_epochs=1,
            per_device_train_batch_size=args.batch_size,
            learning_rate=LEARNING_RATE,
            bf16=args.precision == "bf16-mixed",
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ),
        data_collator=transformers.DataCollatorForMultipleChoice(tokenizer),
        train_dataset=examples,
    )
    return measure_seconds(trainer.train)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-multilingual-cased")
    parser.add_argument("--questions", type=int, default=1600)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--precision", choices=["bf16-mixed", "32-true"], default="bf16-mixed")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    split = read_choice_split(args.file, CHOICE_COLUMNS, "answer")
    option_count = statistics.mode(map(count_options, split.texts))
    indices = [index for index, row in enumerate(split.texts) if count_options(row) == option_count]
    random.Random(0).shuffle(indices)
    sample = split.select_rows(indices[: args.questions])
    timers = {
        "lit-adapt": time_lit_adapt,
        "Trainer, shuffled": partial(time_trainer, sampling="shuffled"),
        "Trainer, grouped by length": partial(time_trainer, sampling="grouped"),
    }
    for name, time_epoch in timers.items():
        questions_per_second = []
        for rows in [split.select_rows(indices[: 2 * args.batch_size]), *[sample] * args.repeats]:
            with tempfile.TemporaryDirectory() as directory:
                questions_per_second.append(len(rows) / time_epoch(args, rows, Path(directory)))
        print(f"{name}: {format_median_and_range(questions_per_second[1:], 1)} questions/s", flush=True)


if __name__ == "__main__":
    main()
