"""Adapt a pretrained language model to a domain and task, and see whether it helped."""

from importlib import import_module
from typing import Any

from lit_adapt.progress import configure_logging

configure_logging()

# Imported on first use, since torch and Lightning take seconds to load.
_LAZY_IMPORTS = {
    "train": "api",
    "select": "api",
    "domains": "api",
    "load": "api",
    "evaluate": "api",
    "export": "api",
    "UserError": "errors",
    "TrainingError": "errors",
    "MLMStep": "methods.pretraining.config",
    "FinetuneStep": "methods.classification.config",
    "Seq2SeqStep": "methods.seq2seq.config",
    "VampireStep": "methods.vampire.config",
    "PETStep": "methods.pet.config",
    "StudentStep": "methods.self_training.config",
    "Prompt": "methods.pet.prompt",
    "PETModule": "methods.pet.module",
    "PETDataModule": "methods.pet.data",
    "MLMAdaptModule": "methods.pretraining.module",
    "ClsFinetuneModule": "methods.classification.module",
    "Seq2SeqModule": "methods.seq2seq.module",
    "Seq2SeqDataModule": "methods.seq2seq.data",
    "TaggingModule": "methods.spans.module",
    "ReaderModule": "methods.spans.module",
    "TaggingDataModule": "methods.spans.data",
    "ReaderDataModule": "methods.spans.data",
    "Span": "formats.spans.records",
    "SpanRecord": "formats.spans.records",
    "VampireModule": "methods.vampire.module",
    "AugmentedDataModule": "methods.pretraining.data",
    "VampireDataModule": "methods.vampire.data",
    "DomainDataModule": "methods.pretraining.data",
    "TaskDataModule": "methods.classification.data",
    "Vocabulary": "lexical.vocabulary",
    "store_words": "methods.vampire.data",
    "tokenize_corpus": "data.tokenizing",
    "tokenize_documents": "methods.pretraining.sentence_pairs",
    "tokenize_examples": "data.tokenizing",
}
__all__ = list(_LAZY_IMPORTS)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("lit-adapt")
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)
