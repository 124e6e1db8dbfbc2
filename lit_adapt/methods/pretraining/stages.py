"""Runs the stages of continued pretraining: tokenization, vocabulary extension and adaptation."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from lit_adapt.data.token_store import TokenStore
from lit_adapt.data.tokenizing import tokenize_corpus, tokenize_without_special_tokens
from lit_adapt.datasets.corpus import Corpus, batch_by_characters, iterate_texts
from lit_adapt.datasets.corpus_views import iterate_documents
from lit_adapt.datasets.fingerprints import compute_fingerprint, sample_bottom_k
from lit_adapt.errors import UserError
from lit_adapt.formats.files import read_versioned_json, write_json
from lit_adapt.methods.pretraining.config import MLMStep
from lit_adapt.methods.pretraining.data import AugmentedDataModule, DomainDataModule
from lit_adapt.methods.pretraining.module import MLMAdaptModule
from lit_adapt.methods.pretraining.objectives import SpanCorrupter
from lit_adapt.methods.pretraining.plan import (
    NEW_TOKENS_FILE,
    AdaptArguments,
    ExtendVocabularyArguments,
    TokenizeArguments,
)
from lit_adapt.methods.pretraining.sentence_pairs import tokenize_documents
from lit_adapt.methods.pretraining.vocabulary_extension import (
    add_embeddings,
    add_words,
    find_fragmented_words,
)
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.pretrained import (
    load_language_model,
    load_tokenizer,
    resolve_max_length,
    resolve_objective,
    save_model_and_tokenizer,
    silence_transformers,
)
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, SNAPSHOT_DIRECTORY, Output, StageContext, Summary
from lit_adapt.training.snapshots import SnapshotCallback
from lit_adapt.training.trainer import fit, is_global_zero, validate

_NEW_TOKENS_FORMAT = 1
_TEXT_SAMPLE_SIZE = 100_000
_MAX_SAMPLED_TEXT_LENGTH = 5000
_CHARACTER_CHUNK_SIZE = 500_000
_MAX_REPORTED_WORDS = 20


def run_tokenization(context: StageContext, arguments: TokenizeArguments) -> Summary:
    """Write the token store of `arguments.corpus` to the stage's directory."""
    model_directory = context.get_path(arguments.model)
    tokenizer = load_tokenizer(model_directory)
    max_length = resolve_max_length(model_directory, arguments.max_length)
    corpus = _resolve_corpus(context, arguments.corpus)
    if arguments.pairing:
        documents = iterate_documents(corpus, arguments.pairing["language"])
        store = tokenize_documents(documents, tokenizer, context.directory, max_length=max_length)
    else:
        store = tokenize_corpus(
            iterate_texts(corpus),
            tokenizer,
            context.directory,
            max_length=max_length,
            packing=arguments.packing,
        )
    if not len(store):
        raise UserError("The adaptation text has no token that the tokenizer recognises. Check the files.")
    return {"examples": len(store), "stored_tokens": int(store.lengths.sum())}


def run_vocabulary_extension(context: StageContext, arguments: ExtendVocabularyArguments) -> Summary:
    """Save `arguments.model` with new tokens for the most fragmented words in a sample of the corpora."""
    texts = chain.from_iterable(
        iterate_texts(_resolve_corpus(context, source)) for source in arguments.corpora
    )
    hashed_texts = ((compute_fingerprint(text), text[:_MAX_SAMPLED_TEXT_LENGTH]) for text in texts)
    sample = sample_bottom_k(hashed_texts, _TEXT_SAMPLE_SIZE)

    def tokenize_sample(tokenizer: Any) -> Iterator[list[int]]:
        for batch in batch_by_characters(sample, _CHARACTER_CHUNK_SIZE):
            yield from tokenize_without_special_tokens(tokenizer, batch)

    model_directory = context.get_path(arguments.model)
    original_tokenizer = load_tokenizer(model_directory)
    extended_tokenizer = load_tokenizer(model_directory)
    words = find_fragmented_words(
        original_tokenizer, tokenize_sample(original_tokenizer), arguments.word_count
    )
    if not (subword_ids := add_words(extended_tokenizer, words)):
        raise UserError("The tokenizer splits no word that recurs in the text. Remove new_words.")
    torch.manual_seed(0)  # for any head that the model lacks
    model = load_language_model(model_directory, arguments.objective, new_head=arguments.new_head)
    first_new_id = len(original_tokenizer)
    with silence_transformers():
        add_embeddings(model, first_new_id, subword_ids)
    output_directory = context.directory / MODEL_DIRECTORY
    save_model_and_tokenizer(model, extended_tokenizer, output_directory)
    new_ids = list(range(first_new_id, first_new_id + len(subword_ids)))
    write_json(context.directory / NEW_TOKENS_FILE, {"format": _NEW_TOKENS_FORMAT, "ids": new_ids})
    original_token_count = sum(map(len, tokenize_sample(original_tokenizer)))
    # Counted with the tokenizer as later steps will load it.
    extended_token_count = sum(map(len, tokenize_sample(load_tokenizer(output_directory))))
    return {
        "new_words": len(words),
        "new_tokens": len(subword_ids),
        "tokens_saved": 1 - extended_token_count / original_token_count,
        "words": [original_tokenizer.decode(word).strip() for word in words[:_MAX_REPORTED_WORDS]],
    }


def check_adaptation(model_directory: Path, arguments: AdaptArguments) -> None:
    """Raise a `UserError` if the model does not support the objective, masking or length in `arguments`."""
    settings = arguments.settings
    config = load_language_model(model_directory, settings.objective, new_head=settings.new_head).config
    tokenizer = load_tokenizer(model_directory)
    objective = resolve_objective(config)
    if objective != "masked" and settings.masking != "token":
        raise UserError(
            f"masking is for masked LMs, and the objective of {model_directory} is {objective}. Remove it."
        )
    if objective == "span_corruption":
        SpanCorrupter(tokenizer)  # raises if there are no sentinel tokens
    resolve_max_length(model_directory, settings.max_length)


def run_adaptation(context: StageContext, arguments: AdaptArguments) -> Summary:
    """Continue pretraining, save the model and its snapshots, and measure the loss before and after."""
    torch.manual_seed(arguments.seed)
    hardware = choose_hardware(arguments.trainer)
    model_directory = context.get_path(arguments.model)
    tokenizer = load_tokenizer(model_directory)
    settings = _match_training_length(context, arguments)
    model = load_language_model(model_directory, settings.objective, new_head=settings.new_head)
    settings = replace(settings, objective=resolve_objective(model.config, settings.objective))
    new_tokens_path = context.get_path(arguments.new_tokens)
    new_ids = read_versioned_json(new_tokens_path, _NEW_TOKENS_FORMAT)["ids"] if new_tokens_path else ()
    module = MLMAdaptModule(model, settings, new_ids)
    store = TokenStore(context.get_path(arguments.tokens))
    options: dict[str, Any] = {
        "held_out": TokenStore(context.get_path(arguments.held_out)) if arguments.held_out else None,
        "seed": arguments.seed,
        "micro_batch_tokens": hardware.micro_batch_tokens,
    }
    data_module = (
        AugmentedDataModule(
            store, TokenStore(context.get_path(arguments.extra)), tokenizer, settings, **options
        )
        if arguments.extra
        else DomainDataModule(store, tokenizer, settings, **options)
    )

    def save_model(subdirectory: str) -> None:
        if is_global_zero():
            save_model_and_tokenizer(module.get_merged_model(), tokenizer, context.directory / subdirectory)

    snapshots = SnapshotCallback(
        arguments.snapshots, lambda index: save_model(f"{SNAPSHOT_DIRECTORY}/{index}")
    )
    initial_losses = _summarize_losses(validate(module, data_module, hardware), settings.objective, "before")
    summary = fit(
        module,
        data_module,
        hardware,
        checkpoint_directory=context.directory,
        metrics_logger=context.metrics_logger,
        callbacks=[snapshots],
        should_finish=False,
    )
    final_losses = _summarize_losses(validate(module, data_module, hardware), settings.objective, "after")
    module.finish()  # after validation, as a merged model is in float32 and may not fit the device
    save_model(MODEL_DIRECTORY)
    if arguments.snapshots:
        summary["snapshots"] = [
            {key: record[key] for key in ("update", "tokens")} for record in snapshots.records
        ]
    return {
        **summary,
        **initial_losses,
        **final_losses,
        "objective": settings.objective,
        "held_out": "dev" if arguments.held_out else "corpus",
        "examples": len(data_module.train),
    }


def _resolve_corpus(context: StageContext, source: Corpus | Output) -> Corpus | Path:
    return context.get_path(source) if isinstance(source, Output) else source


def _match_training_length(context: StageContext, arguments: AdaptArguments) -> MLMStep:
    """Return the settings, with the number of updates that `arguments.length_reference` implies."""
    if not arguments.length_reference:
        return arguments.settings
    stores = (arguments.tokens, arguments.length_reference)
    example_count = sum(len(TokenStore(context.get_path(store))) for store in stores)
    return replace(arguments.settings, epochs=None, max_steps=arguments.settings.count_updates(example_count))


def _summarize_losses(metrics: Mapping[str, float], objective: str, suffix: str) -> Summary:
    """Return the validation losses in `metrics`, under keys that end in `suffix`."""
    losses = {f"loss_{suffix}": metrics.get("val_loss")}
    if metrics and objective == "causal":  # the other objectives give no probability of the text
        losses[f"perplexity_{suffix}"] = math.exp(min(metrics["val_loss"], 700))
    if "val_auxiliary_loss" in metrics:
        losses[f"next_sentence_loss_{suffix}"] = metrics["val_auxiliary_loss"]
    return losses
