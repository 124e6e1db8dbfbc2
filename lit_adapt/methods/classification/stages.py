"""Trains a transformer as a classifier or regressor. These stages never read the test split."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lit_adapt.data.masking import MaskedLMDataset, Masker
from lit_adapt.data.token_store import TokenStore
from lit_adapt.data.tokenizing import is_unsupported_script, tokenize_examples
from lit_adapt.errors import UserError
from lit_adapt.methods.classification.data import InputNoise, MaskedLMSampler, TaskDataModule
from lit_adapt.methods.classification.module import ClsFinetuneModule
from lit_adapt.methods.classification.plan import ClassifierArguments, FinetuneArguments
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.heads import get_output_layer, load_classifier, load_for_labels
from lit_adapt.nn.losses import LabelLoss
from lit_adapt.nn.pretrained import (
    load_config,
    load_language_model,
    load_tokenizer,
    resolve_max_length,
    resolve_objective,
    save_with_max_length,
)
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, Output, StageContext, Summary
from lit_adapt.pipeline.unlabelled import read_sampled_rows
from lit_adapt.predictors.layout import write_metadata
from lit_adapt.terminal import escape_control_characters
from lit_adapt.training.trainer import fit_with_early_stopping, is_global_zero

logger = logging.getLogger(__name__)


class TrainingExamples(NamedTuple):
    """The training rows and targets of a classifier."""

    name: str
    """Its key in the summary's `truncated`."""
    task_type: str
    rows: Sequence[tuple[str, ...]]
    targets: np.ndarray
    """As `Split.encode_targets` returns them, or soft labels."""
    unlabelled_rows: Sequence[tuple[str, ...]] = ()
    """Added to `rows` for an encoder's masked-LM loss."""


def check_classifier(model_directory: Path, arguments: ClassifierArguments) -> None:
    """Raise a `UserError` if the model in `model_directory` cannot be trained with `arguments.settings`."""
    load_for_labels(model_directory, arguments.labels)
    load_tokenizer(model_directory)
    _check_settings(model_directory, arguments)


def check_finetuning(model_directory: Path, arguments: FinetuneArguments) -> None:
    """Run the checks of `check_classifier`, and check the head and tokenizer against `arguments.train`."""
    train = arguments.train
    classifier = load_for_labels(model_directory, arguments.labels, train.type)
    has_bias = get_output_layer(classifier).bias is not None
    targets = train.encode_targets(arguments.labels)
    LabelLoss(train.type, arguments.labels, arguments.settings, targets, has_bias=has_bias)
    tokenizer = load_tokenizer(model_directory)
    _check_settings(model_directory, arguments)
    if is_unsupported_script(tokenizer, [row[0] for row in train.texts]):
        logger.warning(
            "The tokenizer of this %s model does not cover the script of %s. "
            "Try model=FacebookAI/xlm-roberta-base, or a model for that language.",
            classifier.config.model_type,
            escape_control_characters(train.path.name),
        )


def _check_settings(model_directory: Path, arguments: ClassifierArguments) -> None:
    """Raise a `UserError` if the model does not support the `max_length` or `lm_weight` in `arguments`."""
    resolve_max_length(model_directory, arguments.settings.max_length)
    if arguments.settings.lm_weight:
        # An upstream adaptation stage either checks the base model's head itself, or trains a new one.
        is_adapted = isinstance(arguments.model, Output)
        _load_auxiliary_model(model_directory, new_head=is_adapted)


def _load_auxiliary_model(model_directory: Path, *, new_head: bool = False) -> Any:
    """Return the language model whose head `lm_weight` uses. With `new_head`, that head may be untrained."""
    objective = resolve_objective(load_config(model_directory))
    if objective not in ("masked", "causal"):
        raise UserError(
            f"lm_weight requires a masked or causal language model, and {model_directory} is not one. "
            "Set lm_weight=0."
        )
    try:
        return load_language_model(model_directory, new_head=new_head)
    except UserError as error:
        raise UserError(f"lm_weight requires a language-model head, or must be 0. {error}") from error


def run_finetuning(context: StageContext, arguments: FinetuneArguments) -> Summary:
    """Train `arguments.model` with a new head on the labelled rows, and save it."""
    train = arguments.train
    unlabelled_rows = read_sampled_rows(context.get_path(arguments.unlabelled))
    examples = TrainingExamples(
        "train", train.type, train.texts, train.encode_targets(arguments.labels), unlabelled_rows
    )
    return train_classifier(context, arguments, examples)


def train_classifier(
    context: StageContext,
    arguments: ClassifierArguments,
    examples: TrainingExamples,
    *,
    new_head: bool = True,
) -> Summary:
    """Train `arguments.model` on `examples`, and save the weights with the best validation score.

    Without `new_head`, `arguments.model` is a classifier for the same labels, and its head is kept.
    """
    torch.manual_seed(arguments.seed)
    settings = arguments.settings
    model_directory = context.get_path(arguments.model)
    hardware = choose_hardware(arguments.trainer)
    tokenizer = load_tokenizer(model_directory)
    max_length = resolve_max_length(model_directory, settings.max_length)
    module = _create_module(model_directory, arguments, examples, new_head=new_head)
    truncated_counts: dict[str, int] = {}
    with tempfile.TemporaryDirectory(dir=context.directory, ignore_cleanup_errors=True) as token_directory:

        def tokenize_rows(name: str, rows: Sequence[tuple[str, ...]]) -> TokenStore:
            store, truncated_counts[name] = tokenize_examples(
                rows,
                tokenizer,
                Path(token_directory, name),
                max_length=max_length,
                **settings.truncation_options,
            )
            return store

        train = tokenize_rows(examples.name, examples.rows), examples.targets
        dev = None
        if arguments.dev:
            dev = tokenize_rows("dev", arguments.dev.texts), arguments.dev.encode_targets(arguments.labels)
        sampler = None
        if module.masked_lm_head is not None:
            store = tokenize_rows("masked-LM", [*examples.rows, *examples.unlabelled_rows])
            dataset = MaskedLMDataset(
                store, None, hardware.micro_batch_tokens, Masker(tokenizer), arguments.seed
            )
            sampler = MaskedLMSampler(dataset, ratio=1)
        data_module = TaskDataModule(
            train,
            dev,
            with_next_tokens=settings.lm_weight > 0 and sampler is None,
            input_noise=_create_input_noise(tokenizer, arguments),
            masked_lm_sampler=sampler,
            batch_size=settings.batch_size,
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
        output_directory = context.directory / MODEL_DIRECTORY
        save_with_max_length(module.model, model_directory, max_length, output_directory)
        write_metadata(
            output_directory,
            "transformer",
            arguments.text_columns,
            examples.task_type,
            long_texts=settings.truncation_options,
        )
    return summary | {"max_length": max_length, "truncated": truncated_counts}


def _create_input_noise(tokenizer: Any, arguments: ClassifierArguments) -> InputNoise | None:
    """Return the noise that `mask_rate` and `drop_rate` specify, or None if both are 0."""
    mask_rate = arguments.settings.mask_rate
    drop_rate = arguments.settings.drop_rate
    if not (mask_rate or drop_rate):
        return None
    if arguments.settings.long_texts == "windows":
        # A text's windows must keep their equal lengths, so tokens are masked instead of deleted.
        return InputNoise(tokenizer, mask_rate=1 - (1 - mask_rate) * (1 - drop_rate), seed=arguments.seed)
    return InputNoise(tokenizer, mask_rate=mask_rate, drop_rate=drop_rate, seed=arguments.seed)


def _create_module(
    model_directory: Path, arguments: ClassifierArguments, examples: TrainingExamples, *, new_head: bool
) -> ClsFinetuneModule:
    """Return the module for the model in `model_directory`, with the head that `lm_weight` requires."""
    if new_head:
        classifier = load_for_labels(model_directory, arguments.labels, examples.task_type)
    else:
        classifier = load_classifier(model_directory)
    lm_head = masked_lm = None
    if arguments.settings.lm_weight:
        if resolve_objective(classifier.config) != "causal":
            masked_lm = _load_auxiliary_model(model_directory)
        elif not classifier.config.tie_word_embeddings:
            lm_head = _load_auxiliary_model(model_directory).get_output_embeddings().weight.detach()
    module = ClsFinetuneModule(
        classifier, arguments.settings, targets=examples.targets, lm_head=lm_head, masked_lm=masked_lm
    )
    if not new_head:
        module.loss.unfold_scale_from(get_output_layer(classifier))
    return module
