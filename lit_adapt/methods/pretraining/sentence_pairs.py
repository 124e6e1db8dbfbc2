"""Tokenization of documents into pairs of consecutive segments, for next-sentence prediction."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from lit_adapt.data.token_store import TokenStore, TokenWriter
from lit_adapt.data.tokenizing import get_special_token_ids, tokenize_without_special_tokens
from lit_adapt.progress import create_progress_bar

_DOCUMENT_CHUNK_SIZE = 64


def tokenize_documents(
    documents: Iterable[Sequence[str]], tokenizer: Any, directory: Path | str, *, max_length: int
) -> TokenStore:
    """Store every token of `documents` as pairs of segments.

    An example has as many consecutive sentences as fit, and is divided at a random sentence boundary. An
    example of one sentence has no second segment.

    Args:
        documents: Each is a list of its sentences.
        tokenizer: A transformers tokenizer.
        directory: Where the store is written.
        max_length: The maximum number of tokens per example, including special tokens.

    Returns:
        The store, as `DomainDataModule` takes it for the objective `next_sentence`.
    """
    prefix, suffix = get_special_token_ids(tokenizer)
    token_budget = max_length - len(prefix) - 2 * len(suffix)
    rng = np.random.default_rng(0)
    with (
        TokenWriter(directory, len(tokenizer)) as writer,
        create_progress_bar("tokenize", None, "texts", delay=2) as progress_bar,
    ):
        for chunk in batched(enumerate(documents), _DOCUMENT_CHUNK_SIZE):
            sentences = [sentence for _, document in chunk for sentence in document]
            encoded = iter(tokenize_without_special_tokens(tokenizer, sentences))
            examples = []
            pairs = []
            for document_id, document in chunk:
                for group in _group_sentences(list(islice(encoded, len(document))), token_budget):
                    boundary = rng.integers(1, max(len(group), 2))
                    second_segment = [*chain(*group[boundary:]), *suffix] if group[boundary:] else []
                    examples.append([*prefix, *chain(*group[:boundary]), *suffix, *second_segment])
                    pairs.append((document_id, len(second_segment)))
            writer.write(examples, pairs=pairs)
            progress_bar.update(len(chunk))
    return TokenStore(directory)


def _group_sentences(sentences: list[list[int]], token_budget: int) -> Iterator[list[list[int]]]:
    """Yield consecutive `sentences` in groups of at most `token_budget` tokens, slicing longer ones."""
    group: list[list[int]] = []
    token_count = 0
    for sentence in sentences:
        for start in range(0, len(sentence), token_budget):
            token_ids = sentence[start : start + token_budget]
            if token_count + len(token_ids) > token_budget:
                yield group
                group = []
                token_count = 0
            group.append(token_ids)
            token_count += len(token_ids)
    if group:
        yield group
