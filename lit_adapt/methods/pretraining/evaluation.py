"""Evaluation of a language model's loss on samples of text, without training."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.data.tokenizing import tokenize_corpus
from lit_adapt.methods.pretraining.config import MLMStep
from lit_adapt.methods.pretraining.data import DomainDataModule
from lit_adapt.methods.pretraining.module import MLMAdaptModule
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.pretrained import load_language_model, load_tokenizer, resolve_max_length, resolve_objective
from lit_adapt.training.trainer import validate

_BYTES_PER_TOKEN = 4  # approximately, in English


def compute_language_model_losses(
    model_directory: Path, samples: Sequence[Sequence[str]], token_count: int, trainer: TrainerConfig
) -> list[float | None]:
    """Return the mean loss per target on about the first `token_count` tokens of each of `samples`.

    The texts are counted in bytes, so that all models are evaluated on the same text. Models with the same
    tokenizer also get the same masks.
    """
    hardware = choose_hardware(trainer)
    module = MLMAdaptModule(load_language_model(model_directory))
    tokenizer = load_tokenizer(model_directory)
    max_length = resolve_max_length(model_directory, None)
    losses = []
    for texts in samples:
        byte_offsets = np.cumsum([len(text.encode()) for text in texts])
        text_count = int(byte_offsets.searchsorted(token_count * _BYTES_PER_TOKEN)) + 1
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            store = tokenize_corpus(texts[:text_count], tokenizer, directory, max_length=max_length)
            settings = MLMStep(
                objective=resolve_objective(module.model.config),
                held_out_tokens=len(store.tokens) + len(store) + 1,  # all of the store
            )
            data_module = DomainDataModule(
                store, tokenizer, settings, held_out=store, micro_batch_tokens=hardware.micro_batch_tokens
            )
            losses.append(validate(module, data_module, hardware).get("val_loss"))
    return losses
