"""Tokenization of texts inside a pattern.

The tokens are those of the formatted string. Only the texts are truncated, and the mask is identified by its
index, so a literal mask token in a text is treated as ordinary text.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import batched, chain
from typing import Any, NamedTuple

import numpy as np

from lit_adapt.errors import UserError
from lit_adapt.methods.pet.patterns import PatternElement, Placeholder
from lit_adapt.nn.pretrained import silence_transformers

_ROW_CHUNK_SIZE = 256
_LITERAL = -1
"""The `element_index` of special tokens and of the pattern's literal text."""


class Cloze(NamedTuple):
    """One tokenized example with a single mask token."""

    token_ids: np.ndarray
    token_type_ids: np.ndarray
    mask_index: int
    is_truncated: bool


class ClozeStore:
    """An in-memory `SequenceStore` of clozes."""

    def __init__(self, clozes: list[Cloze], has_token_types: bool) -> None:
        self.clozes = clozes
        self.has_token_types = has_token_types
        self.lengths = np.array([len(cloze.token_ids) for cloze in clozes], np.int32)
        self.num_truncated = sum(cloze.is_truncated for cloze in clozes)

    def __len__(self) -> int:
        return len(self.clozes)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.clozes[index].token_ids

    def select_rows(self, rows: slice) -> "ClozeStore":
        """Return a store with the clozes in `rows`."""
        return ClozeStore(self.clozes[rows], self.has_token_types)

    def get_token_types(self, indices: np.ndarray) -> list[np.ndarray] | None:
        """Return the token type ids of the clozes at `indices`, or None if the model takes none."""
        return [self.clozes[index].token_type_ids for index in indices] if self.has_token_types else None


class _Token(NamedTuple):
    id: int
    type_id: int
    element_index: int = _LITERAL
    """The index of the pattern element that produced this token."""


class ClozeEncoder:
    """Tokenizes rows of texts inside the pattern `elements`, into at most `max_length` tokens each."""

    def __init__(self, tokenizer: Any, elements: list[PatternElement], max_length: int) -> None:
        if tokenizer.mask_token_id is None:
            raise UserError(f"{tokenizer.name_or_path} has no mask token. Use a BERT-style encoder.")
        self.tokenizer = tokenizer
        self.elements = elements
        self.max_length = max_length
        self._placeholder_indices = [
            index for index, element in enumerate(elements) if isinstance(element, Placeholder)
        ]
        self._special_tokens: list[list[_Token]] = [[]]
        """The special tokens before, between and after the segments."""
        self._segment_type_ids: dict[int, int] = {}
        probe = tokenizer(*["a"] * len(self._placeholder_indices), return_token_type_ids=True)
        for token_id, type_id, segment in zip(
            probe["input_ids"], probe["token_type_ids"], probe.sequence_ids(), strict=True
        ):
            if segment is None:
                self._special_tokens[-1].append(_Token(token_id, type_id))
            elif segment not in self._segment_type_ids:
                self._segment_type_ids[segment] = type_id
                self._special_tokens.append([])

    def __call__(self, rows: Sequence[Sequence[str]]) -> ClozeStore:
        """Return one cloze for each of `rows`, which hold one text per column."""
        # The spans between placeholders are tokenized separately, as a tokenizer does around special tokens.
        starts = [0, *(index + 1 for index in self._placeholder_indices)]
        element_ranges = list(map(range, starts, [*self._placeholder_indices, len(self.elements)]))
        clozes = []
        for chunk in batched(rows, _ROW_CHUNK_SIZE):
            spans = [self._tokenize_span(chunk, element_range) for element_range in element_ranges]
            clozes += [self._join_spans(row_spans) for row_spans in zip(*spans, strict=True)]
        return ClozeStore(clozes, "token_type_ids" in self.tokenizer.model_input_names)

    def _tokenize_span(self, rows: Sequence[Sequence[str]], element_range: range) -> list[list[_Token]]:
        """Return, for each of `rows`, the tokens of the elements in `element_range`."""
        elements: list[Any] = [self.elements[index] for index in element_range]
        element_indices = np.array(
            [_LITERAL if isinstance(self.elements[index], str) else index for index in element_range]
            + [_LITERAL]
        )
        type_id = self._segment_type_ids[self.elements[: element_range.start].count(Placeholder.SEP)]
        formatted_rows = [
            [element if isinstance(element, str) else row[element].strip() for element in elements]
            for row in rows
        ]
        with silence_transformers():
            encoded = self.tokenizer(
                # A label word's token includes its leading space.
                ["".join(strings).rstrip() for strings in formatted_rows],
                add_special_tokens=False,
                split_special_tokens=True,
                return_offsets_mapping=True,
            )
        spans = []
        for strings, token_ids, offsets in zip(
            formatted_rows, encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            # A token belongs to the element of its last character, as it may start with the preceding space.
            string_ends = np.cumsum([len(string) for string in strings])
            token_element_indices = element_indices[
                string_ends.searchsorted([end for _, end in offsets])
            ].tolist()
            spans.append(
                [
                    _Token(token_id, type_id, element_index)
                    for token_id, element_index in zip(token_ids, token_element_indices, strict=True)
                ]
            )
        return spans

    def _join_spans(self, spans: Sequence[list[_Token]]) -> Cloze:
        """Concatenate one row's `spans` with the mask and the special tokens."""
        tokens = self._special_tokens[0] + spans[0]
        segment = 0
        for element_index, span in zip(self._placeholder_indices, spans[1:], strict=True):
            if self.elements[element_index] is Placeholder.MASK:
                mask = _Token(self.tokenizer.mask_token_id, self._segment_type_ids[segment], element_index)
                tokens.append(mask)
            else:
                tokens += self._special_tokens[1]
                segment = 1
            tokens += span
        tokens += self._special_tokens[-1]
        if is_truncated := len(tokens) > self.max_length:
            tokens = self._truncate_texts(tokens, mask.element_index)
        token_ids, type_ids, _ = np.fromiter(chain.from_iterable(tokens), np.int32).reshape(-1, 3).T.copy()
        return Cloze(token_ids, type_ids, tokens.index(mask), is_truncated)

    def _truncate_texts(self, tokens: list[_Token], mask_element_index: int) -> list[_Token]:
        """Shorten `tokens` to `max_length` by removing the ends of the texts, from the longest first."""
        text_lengths = Counter(
            token.element_index
            for token in tokens
            if token.element_index not in (_LITERAL, mask_element_index)
        )
        token_budget = self.max_length - len(tokens) + text_lengths.total()
        if token_budget < max(1, len(text_lengths)):
            raise UserError(
                "The pattern alone fills max_length, so no text fits. Shorten it, or increase max_length."
            )
        length_limits = {}
        for rank, element_index in enumerate(sorted(text_lengths, key=text_lengths.__getitem__)):
            length_limits[element_index] = min(
                text_lengths[element_index], token_budget // (len(text_lengths) - rank)
            )
            token_budget -= length_limits[element_index]
        retained_tokens = []
        seen_token_counts = Counter[int]()
        for token in tokens:
            seen_token_counts[token.element_index] += 1
            if seen_token_counts[token.element_index] <= length_limits.get(token.element_index, len(tokens)):
                retained_tokens.append(token)
        return retained_tokens
