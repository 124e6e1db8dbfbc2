"""Trains and exports a multiple-choice model. These stages never read the test split."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from lit_adapt.data.base import BaseDataModule
from lit_adapt.methods.classification.plan import ClassifierArguments
from lit_adapt.methods.classification.stages import TrainingExamples
from lit_adapt.methods.multiple_choice.data import ChoiceDataset, tokenize_questions
from lit_adapt.methods.multiple_choice.module import ChoiceModule
from lit_adapt.methods.multiple_choice.plan import ChoiceArguments
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.heads import load_for_choices
from lit_adapt.nn.pretrained import (
    get_position_limit,
    load_tokenizer,
    resolve_max_length,
    save_with_max_length,
)
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, StageContext, Summary
from lit_adapt.predictors.layout import write_metadata
from lit_adapt.training.trainer import fit_with_early_stopping, is_global_zero


def check_model(model_directory: Path, arguments: ChoiceArguments) -> None:
    """Raise UserError unless the model in `model_directory` can be trained with `arguments.settings`."""
    load_for_choices(model_directory)
    load_tokenizer(model_directory)
    resolve_max_length(model_directory, arguments.settings.max_length)


def run_training(context: StageContext, arguments: ChoiceArguments) -> Summary:
    """Train `arguments.model` on the labelled questions, and save it."""
    train = arguments.train
    examples = TrainingExamples("train", train.type, train.texts, train.encode_targets(arguments.labels))
    return train_on_questions(context, arguments, examples)


def train_on_questions(
    context: StageContext,
    arguments: ClassifierArguments,
    examples: TrainingExamples,
    *,
    new_head: bool = True,
) -> Summary:
    """Train `arguments.model` on `examples`, and save the weights that validate best.

    A multiple-choice head does not depend on the labels, so an existing one is always continued. Without
    `new_head`, it must exist.
    """
    torch.manual_seed(arguments.seed)
    settings = arguments.settings
    model_directory = context.get_path(arguments.model)
    hardware = choose_hardware(arguments.trainer)
    tokenizer = load_tokenizer(model_directory)
    max_length = resolve_max_length(model_directory, settings.max_length)
    model = load_for_choices(model_directory, must_be_trained=not new_head)
    position_limit = get_position_limit(model)
    module = ChoiceModule(model, settings)
    truncated_counts: dict[str, int] = {}
    with tempfile.TemporaryDirectory(dir=context.directory, ignore_cleanup_errors=True) as token_directory:

        def make_dataset(name: str, rows: Sequence[tuple[str, ...]], targets: np.ndarray) -> ChoiceDataset:
            store, truncated_counts[name] = tokenize_questions(
                rows, tokenizer, Path(token_directory, name), max_length, position_limit
            )
            return ChoiceDataset(store, targets, hardware.micro_batch_tokens)

        dev = arguments.dev
        data_module = BaseDataModule(
            make_dataset(examples.name, examples.rows, examples.targets),
            make_dataset("dev", dev.texts, dev.encode_targets(arguments.labels)) if dev else None,
            batch_size=settings.batch_size,
            seed=arguments.seed,
            num_workers=0,
        )
        summary = fit_with_early_stopping(
            module,
            data_module,
            hardware,
            arguments.metric,
            checkpoint_directory=context.directory,
            metrics_logger=context.metrics_logger,
        )
    if is_global_zero():
        output_directory = context.directory / MODEL_DIRECTORY
        save_with_max_length(module.model, model_directory, max_length, output_directory)
        write_metadata(
            output_directory,
            "multiple_choice",
            arguments.text_columns,
            "multiple_choice",
            labels=arguments.labels,
        )
    return summary | {"max_length": max_length, "truncated": truncated_counts}
