"""The DataModules for continued pretraining on unlabelled text."""

from typing import Any

import numpy as np

from lit_adapt.data.base import BaseDataModule, BatchDataset
from lit_adapt.data.masking import MaskedLMDataset, Masker
from lit_adapt.data.token_store import ConcatenatedStore, TokenStore
from lit_adapt.methods.pretraining.config import MLMStep
from lit_adapt.methods.pretraining.objectives import (
    CausalLMDataset,
    NextSentenceDataset,
    SpanCorrupter,
    SpanCorruptionDataset,
    get_sentinel_ids,
)
from lit_adapt.nn.hardware import CPU_MICRO_BATCH_TOKENS

_MAX_HELD_OUT_FRACTION = 0.05
_MIN_TRAINING_FRACTION = 0.8
_VALIDATION_SEED = 2**32  # outside the range of run seeds, so held-out masks are the same in all runs


class DomainDataModule(BaseDataModule):
    """Samples new targets in each training epoch, and fixed targets on held-out text.

    Args:
        corpus: The training text, from `tokenize_corpus` or `tokenize_documents`.
        tokenizer: The tokenizer of `corpus`. If `settings.objective` is `auto`, its mask token selects
            masked LM, else its sentinels select span corruption, and else the objective is causal.
        settings: The objective, masking and batch size.
        held_out: The validation text. By default, up to 5% of `corpus` or one example is held out, unless
            that would remove a fifth of its tokens.
        seed: Determines the order of examples and the training targets.
        micro_batch_tokens: The maximum number of tokens per forward pass.
        num_workers: The number of data loader processes.
    """

    def __init__(
        self,
        corpus: TokenStore,
        tokenizer: Any,
        settings: MLMStep | None = None,
        *,
        held_out: TokenStore | None = None,
        seed: int = 0,
        micro_batch_tokens: int = CPU_MICRO_BATCH_TOKENS,
        num_workers: int = 0,
    ) -> None:
        settings = settings or MLMStep()
        if held_out is None:
            held_out = corpus
            train_indices, held_out_indices = _split_corpus(corpus, settings.held_out_tokens)
        else:
            train_indices = np.arange(len(corpus))
            held_out_indices = _sample_examples(held_out, settings.held_out_tokens, 1.0)
        # Held-out targets always have the default masking, so that losses are comparable between steps.
        defaults = MLMStep(objective=settings.objective)
        super().__init__(
            _make_dataset(corpus, train_indices, micro_batch_tokens, tokenizer, settings, seed),
            _make_dataset(
                held_out, held_out_indices, micro_batch_tokens, tokenizer, defaults, _VALIDATION_SEED
            ),
            batch_size=settings.batch_size,
            seed=seed,
            num_workers=num_workers,
        )


class AugmentedDataModule(DomainDataModule):
    """A `DomainDataModule` over the `task` corpus and `extra` text, such as curated or selected text.

    Both stores are shuffled together, and each example occurs once per epoch. `options` are the keyword
    arguments of `DomainDataModule`.
    """

    def __init__(
        self,
        task: TokenStore,
        extra: TokenStore,
        tokenizer: Any,
        settings: MLMStep | None = None,
        **options: Any,
    ) -> None:
        super().__init__(ConcatenatedStore(task, extra), tokenizer, settings, **options)


def _make_dataset(
    store: TokenStore, indices: np.ndarray, token_budget: int, tokenizer: Any, settings: MLMStep, seed: int
) -> BatchDataset:
    objective = settings.objective
    if objective == "auto" and tokenizer.mask_token_id is None:
        objective = "span_corruption" if len(get_sentinel_ids(tokenizer)) else "causal"
    if objective == "causal":
        return CausalLMDataset(store, indices, token_budget, tokenizer.eos_token_id)
    if objective == "span_corruption":
        corrupter = SpanCorrupter(tokenizer, settings.mask_rate)
        return SpanCorruptionDataset(store, indices, token_budget, corrupter, seed)
    dataset_class = NextSentenceDataset if objective == "next_sentence" else MaskedLMDataset
    masker = Masker(tokenizer, settings.mask_rate, settings.masking)
    return dataset_class(store, indices, token_budget, masker, seed)


def _split_corpus(corpus: TokenStore, max_held_out_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the training indices and the held-out indices of `corpus`."""
    held_out_indices = _sample_examples(corpus, max_held_out_tokens, _MAX_HELD_OUT_FRACTION)
    # Duplicates of a held-out example are excluded from training, or the loss would reward memorisation.
    train_indices = np.flatnonzero(~np.isin(corpus.checksums, corpus.checksums[held_out_indices]))
    if corpus.lengths[train_indices].sum() < _MIN_TRAINING_FRACTION * corpus.lengths.sum():
        return np.arange(len(corpus)), held_out_indices[:0]
    return train_indices, held_out_indices


def _sample_examples(store: TokenStore, max_tokens: int, max_fraction: float) -> np.ndarray:
    """Return indices of distinct examples, selected by checksum so that they depend only on the text."""
    _, distinct_indices = np.unique(store.checksums, return_index=True)
    candidates = distinct_indices[: min(int(len(distinct_indices) * max_fraction), max_tokens)]
    example_count = int((np.cumsum(store.lengths[candidates]) <= max_tokens).sum())
    return distinct_indices[: max(example_count, 1)]
