"""Tokenization of corpora and task examples into token stores."""

from collections.abc import Iterable, Sequence
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

from lit_adapt.data.token_store import TokenStore, TokenWriter
from lit_adapt.datasets.corpus import batch_by_characters
from lit_adapt.errors import UserError
from lit_adapt.nn.encoding import encode_examples
from lit_adapt.nn.pretrained import silence_transformers
from lit_adapt.progress import create_progress_bar

_CHARACTER_CHUNK_SIZE = 500_000
_MAX_SEGMENT_CHARACTERS = 500_000
_EXAMPLE_CHUNK_SIZE = 2048


def tokenize_corpus(
    texts: Iterable[str], tokenizer: Any, directory: Path | str, *, max_length: int, packing: str = "lines"
) -> TokenStore:
    """Store every token of `texts`, for continued pretraining.

    Args:
        texts: The corpus, which is streamed.
        tokenizer: A transformers tokenizer. For a decoder, each text ends in its EOS token.
        directory: Where the store is written.
        max_length: The maximum number of tokens per example, including special tokens.
        packing: With `lines`, each text is one example, or several if it is too long. With `blocks`, texts
            are joined by the separator token and sliced, and only the last block may be shorter.

    Returns:
        The store, as `DomainDataModule` takes it.
    """
    example_prefix, example_suffix = get_special_token_ids(tokenizer)
    text_prefix: list[int] = []
    text_suffix: list[int] = []
    if not example_suffix and tokenizer.eos_token_id is not None:
        # A decoder's special tokens delimit a text, not each slice of it.
        text_prefix = example_prefix
        text_suffix = [tokenizer.eos_token_id]
        example_prefix = []
    token_budget = max_length - len(example_prefix) - len(example_suffix)
    separator = example_suffix[:1]
    pending_token_ids: list[int] = []

    def slice_into_examples(sequences: Iterable[list[int]]) -> list[list[int]]:
        return [
            example_prefix + token_ids[start : start + token_budget] + example_suffix
            for token_ids in sequences
            for start in range(0, len(token_ids), token_budget)
        ]

    with (
        TokenWriter(directory, len(tokenizer)) as writer,
        create_progress_bar("tokenize", None, "texts", delay=2) as progress_bar,
    ):
        for chunk in batch_by_characters(texts, _CHARACTER_CHUNK_SIZE):
            encoded = tokenize_without_special_tokens(tokenizer, chunk)
            sequences = [text_prefix + token_ids + text_suffix for token_ids in encoded if token_ids]
            if packing == "blocks":
                for token_ids in sequences:
                    # At a block boundary, `example_suffix` already separates the texts.
                    pending_token_ids += separator if len(pending_token_ids) % token_budget else []
                    pending_token_ids += token_ids
                full_length = len(pending_token_ids) - len(pending_token_ids) % token_budget
                sequences = [pending_token_ids[:full_length]]
                pending_token_ids = pending_token_ids[full_length:]
            writer.write(slice_into_examples(sequences))
            progress_bar.update(len(chunk))
        writer.write(slice_into_examples([pending_token_ids]))
    return TokenStore(directory)


def tokenize_examples(
    examples: Iterable[str | Sequence[str]],
    tokenizer: Any,
    directory: Path | str,
    *,
    max_length: int,
    **truncation_options: Any,
) -> tuple[TokenStore, int]:
    """Store one sequence per example, for fine-tuning.

    Args:
        examples: Each is a text, or a sequence of one or two texts.
        tokenizer: A transformers tokenizer.
        directory: Where the store is written.
        max_length: The maximum number of tokens per example or window, including special tokens.
        **truncation_options: `long_texts` and `max_windows`, as in a step's settings.

    Returns:
        The store, and the number of examples that were truncated.

    Raises:
        UserError: If `examples` is one string, or an example has neither one nor two texts.
    """
    if isinstance(examples, str):
        raise UserError("examples must be a list of texts or of pairs of texts, not one string.")
    rows = ([example] if isinstance(example, str) else example for example in examples)
    num_truncated = 0
    with TokenWriter(directory, len(tokenizer)) as writer:
        for chunk in batched(rows, _EXAMPLE_CHUNK_SIZE):
            if (text_counts := set(map(len, chunk))) not in ({1}, {2}):
                raise UserError(f"examples must all have 1 text or all have 2, got {sorted(text_counts)}.")
            encoded = encode_examples(tokenizer, chunk, max_length, **truncation_options)
            writer.write(encoded.input_ids, encoded.token_type_ids)
            num_truncated += encoded.num_truncated
    return TokenStore(directory), num_truncated


def tokenize_without_special_tokens(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Return the token ids of each of `texts`, without truncation."""
    options = dict.fromkeys(("add_special_tokens", "return_attention_mask", "return_token_type_ids"), False)
    segments_by_text = [_split_long_text(text) for text in texts]
    sequences: list[list[int]] = []
    with silence_transformers():
        for chunk in batch_by_characters(chain.from_iterable(segments_by_text), 2 * _MAX_SEGMENT_CHARACTERS):
            sequences += tokenizer(chunk, **options)["input_ids"]
    if len(sequences) == len(texts):
        return sequences
    sequence_iterator = iter(sequences)
    return [
        list(chain.from_iterable(islice(sequence_iterator, len(segments)))) for segments in segments_by_text
    ]


def _split_long_text(text: str) -> list[str]:
    """Split `text` before spaces if it is long, as a tokenizer needs a hundred times its size in memory."""
    segments = []
    start = 0
    while len(text) - start > _MAX_SEGMENT_CHARACTERS:
        limit = start + _MAX_SEGMENT_CHARACTERS
        space_index = text.rfind(" ", start + 1, limit)
        stop = space_index if space_index > 0 else limit
        segments.append(text[start:stop])
        start = stop
    return [*segments, text[start:]]


def is_unsupported_script(tokenizer: Any, texts: Sequence[str]) -> bool:
    """Return whether `tokenizer` splits a sample of `texts` mostly into single bytes or unknown tokens."""
    sample = [text[:1000] for text in texts[:: 1 + len(texts) // 200]]
    token_ids = list(chain.from_iterable(tokenize_without_special_tokens(tokenizer, sample)))
    is_byte_level = len(token_ids) > 1.3 * sum(map(len, sample))
    return is_byte_level or 4 * token_ids.count(tokenizer.unk_token_id) > len(token_ids)


def get_special_token_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the token ids that `tokenizer` adds before a text, and those that it adds after."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    token_ids = encoded["input_ids"]
    is_special = encoded["special_tokens_mask"]
    return token_ids[: is_special.index(0)], token_ids[len(token_ids) - is_special[::-1].index(0) :]
