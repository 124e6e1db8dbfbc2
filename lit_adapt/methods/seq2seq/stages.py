"""The stages that fine-tune and export an encoder-decoder."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from lit_adapt.data.tokenizing import tokenize_examples
from lit_adapt.errors import UserError
from lit_adapt.methods.seq2seq.data import Seq2SeqDataModule
from lit_adapt.methods.seq2seq.generation import add_prefix, configure_generation
from lit_adapt.methods.seq2seq.module import Seq2SeqModule
from lit_adapt.methods.seq2seq.plan import GenerationSettings, Seq2SeqArguments, ZeroShotArguments
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.pretrained import (
    get_position_limit,
    load_seq2seq,
    load_tokenizer,
    resolve_max_length,
    save_with_max_length,
)
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, StageContext, Summary
from lit_adapt.predictors.layout import write_metadata
from lit_adapt.training.trainer import fit_with_early_stopping, is_global_zero


def check_arguments(model_directory: Path, arguments: Seq2SeqArguments | ZeroShotArguments) -> None:
    """Raise UserError unless `model_directory` is an encoder-decoder that supports `arguments`."""
    check_model(model_directory, arguments.settings.max_length, arguments.generation.max_target_length)


def check_model(model_directory: Path, max_length: int | None, max_target_length: int) -> None:
    """Raise UserError unless `model_directory` is an encoder-decoder that supports both lengths."""
    if max_target_length >= (position_limit := get_position_limit(load_seq2seq(model_directory))):
        raise UserError(
            f"task.max_target_length is {max_target_length}, but {model_directory} generates fewer than "
            f"{position_limit} tokens. Lower task.max_target_length."
        )
    load_tokenizer(model_directory)
    resolve_max_length(model_directory, max_length)


def run_finetuning(context: StageContext, arguments: Seq2SeqArguments) -> Summary:
    """Fine-tune and export the model, with early stopping on the dev split if there is one."""
    torch.manual_seed(arguments.seed)
    model_directory = context.get_path(arguments.model)
    hardware = choose_hardware(arguments.trainer)
    tokenizer = load_tokenizer(model_directory)
    max_length = resolve_max_length(model_directory, arguments.settings.max_length)
    model = _load_for_generation(model_directory, arguments.generation)
    module = Seq2SeqModule(model, tokenizer, arguments.settings)
    splits = {"train": arguments.train} | ({"dev": arguments.dev} if arguments.dev else {})
    with tempfile.TemporaryDirectory(dir=context.directory, ignore_cleanup_errors=True) as token_directory:
        datasets = []
        truncated_counts = {}
        for name, split in splits.items():
            texts = add_prefix(arguments.generation.prefix, split.texts)
            store, truncated_counts[name] = tokenize_examples(
                texts, tokenizer, Path(token_directory, name), max_length=max_length
            )
            datasets.append((store, split.labels))
        data_module = Seq2SeqDataModule(
            tokenizer,
            *datasets,
            max_target_length=arguments.generation.max_target_length,
            batch_size=arguments.settings.batch_size,
            seed=arguments.seed,
            micro_batch_tokens=hardware.micro_batch_tokens,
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
        _export_model(context, arguments, module.model)
    return summary | {
        "max_length": max_length,
        "truncated": truncated_counts,
        "targets_truncated": data_module.train.num_truncated,
    }


def run_zero_shot_export(context: StageContext, arguments: ZeroShotArguments) -> Summary:
    """Export the model with the task's generation settings."""
    _export_model(
        context, arguments, _load_for_generation(context.get_path(arguments.model), arguments.generation)
    )
    return {}


def _load_for_generation(model_directory: Path, generation: GenerationSettings) -> Any:
    model = load_seq2seq(model_directory)
    configure_generation(model, generation.max_target_length, generation.beams)
    return model


def _export_model(context: StageContext, arguments: Seq2SeqArguments | ZeroShotArguments, model: Any) -> None:
    input_directory = context.get_path(arguments.model)
    output_directory = context.directory / MODEL_DIRECTORY
    max_length = resolve_max_length(input_directory, arguments.settings.max_length)
    save_with_max_length(model, input_directory, max_length, output_directory)
    prefix = arguments.generation.prefix
    write_metadata(output_directory, "seq2seq", arguments.text_columns, "seq2seq", prefix=prefix)
