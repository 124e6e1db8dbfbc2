"""Loading of pretrained models with a task head, either newly initialised or already trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from lit_adapt.errors import UserError
from lit_adapt.nn.pretrained import (
    is_class_head,
    load_config,
    load_tokenizer,
    load_weights,
    resolve_objective,
)

PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
"""transformers' `problem_type` for each task type."""
_INITIAL_BOUNDARY_BIAS = -3.0  # few words start or end a span, so a new head starts at a low probability


def get_output_layer(classifier: Any) -> nn.Linear:
    """Return the last linear layer of the head of `classifier`."""
    return [
        module
        for name, module in classifier.named_modules()
        if isinstance(module, nn.Linear) and is_class_head(name)
    ][-1]


def get_task_type(config: Any) -> str:
    """Return the task type of `config`. Without a `problem_type`, one label means regression."""
    for task_type, problem_type in PROBLEM_TYPES.items():
        if problem_type == config.problem_type:
            return task_type
    return "regression" if config.num_labels == 1 else "classification"


def load_for_labels(directory: Path | str, labels: Sequence[str], task_type: str = "classification") -> Any:
    """Load the model in `directory` with a new head for `labels`, initialised from torch's generator.

    A saved head or pooler is replaced too. Its labels may have other meanings, and masked-LM training
    discards the pooler, so reusing it would favour the arms without adaptation.
    """
    model = _load_with_new_head(
        transformers.AutoModelForSequenceClassification,
        directory,
        ["value"] if task_type == "regression" else labels,
        problem_type=PROBLEM_TYPES[task_type],
    )
    if resolve_objective(model.config) == "causal":
        # A decoder's classifier finds the last token of a text by this id.
        model.config.pad_token_id = load_tokenizer(directory).pad_token_id
    return model


def load_for_tags(directory: Path | str, tags: Sequence[str]) -> Any:
    """Load the encoder in `directory` with a new token classification head for `tags`."""
    _require_encoder(directory)
    return _load_with_new_head(transformers.AutoModelForTokenClassification, directory, tags)


def load_for_answers(directory: Path | str, *, must_be_trained: bool = False) -> Any:
    """Load the encoder in `directory` with its question-answering head.

    If it has none, raise `UserError` with `must_be_trained`, and otherwise initialise a new one.
    """
    _require_encoder(directory)
    if any(name.endswith("ForQuestionAnswering") for name in load_config(directory).architectures or ()):
        return _load_with_trained_head(transformers.AutoModelForQuestionAnswering, directory)
    if must_be_trained:
        raise UserError(
            f"{directory} has no trained question-answering head. Put `multitask` before this step, or set "
            "model to a question-answering model."
        )
    model = _load_with_new_head(transformers.AutoModelForQuestionAnswering, directory, ["start", "end"])
    if (bias := get_output_layer(model).bias) is not None:
        nn.init.constant_(bias, _INITIAL_BOUNDARY_BIAS)
    return model


def load_for_choices(directory: Path | str, *, must_be_trained: bool = False) -> Any:
    """Load the model in `directory` with its multiple-choice head.

    If it has none, raise `UserError` with `must_be_trained`, and otherwise initialise a new one.
    """
    config = load_config(directory)
    if type(config) not in transformers.MODEL_FOR_MULTIPLE_CHOICE_MAPPING:
        raise UserError(
            f"transformers has no multiple-choice head for {directory}, a {config.model_type} model. "
            "Try model=FacebookAI/roberta-base."
        )
    if must_be_trained or any(name.endswith("ForMultipleChoice") for name in config.architectures or ()):
        return _load_with_trained_head(transformers.AutoModelForMultipleChoice, directory)
    return _load_with_new_head(
        transformers.AutoModelForMultipleChoice, directory, ["score"], problem_type=None
    )


def load_classifier(directory: Path | str) -> Any:
    """Load the trained sequence classifier in `directory`."""
    return _load_with_trained_head(transformers.AutoModelForSequenceClassification, directory)


def load_tagger(directory: Path | str) -> Any:
    """Load the trained token classifier in `directory`."""
    return _load_with_trained_head(transformers.AutoModelForTokenClassification, directory)


def _require_encoder(directory: Path | str) -> None:
    if resolve_objective(load_config(directory)) != "masked":
        raise UserError(
            f"Span extraction needs an encoder, and {directory} is not one. "
            "Try model=FacebookAI/roberta-base."
        )


def _load_with_new_head(auto_class: Any, directory: Path | str, labels: Sequence[str], **options: Any) -> Any:
    # Loading consumes random numbers for each missing weight, which must not affect the new head.
    with torch.random.fork_rng(devices=[]):
        model, _ = load_weights(
            auto_class,
            directory,
            num_labels=len(labels),
            id2label=dict(enumerate(labels)),
            label2id={label: label_id for label_id, label in enumerate(labels)},
            **options,
        )
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and is_class_head(name):
            nn.init.normal_(module.weight, std=getattr(model.config, "initializer_range", 0.02))
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return model


def _load_with_trained_head(auto_class: Any, directory: Path | str) -> Any:
    model, missing_names = load_weights(auto_class, directory)
    if missing_names:
        raise UserError(
            f"{directory} has no trained classifier (it lacks {missing_names[0]}). Use a model from a run "
            "with task.train, or give this one as model= to such a run."
        )
    return model
