"""Span records as model inputs: a prompt of queries, followed by a window of the context.

A context that exceeds `max_length` is split into windows that overlap by a third.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_adapt.datasets.corpus import batch_by_characters
from lit_adapt.formats.spans.records import Span, SpanRecord
from lit_adapt.methods.spans.passages import Passage, tokenize_passages
from lit_adapt.methods.spans.segmentation import Segmentation
from lit_adapt.nn.batch import PackedBatch, pack_sequences

_MAX_WORD_TOKENS = 24
_TOKENIZER_CHUNK_CHARACTERS = 500_000


class Window(NamedTuple):
    """One input sequence: the queries of some records, and a range of their common context."""

    record_indices: range
    passage: Passage
    words: range
    scored_words: range
    """The words that have more context here than in any other window."""
    spans: Sequence[Sequence[Span]]
    """For each record, its spans that overlap `words`."""

    def get_gold_ranges(self) -> list[tuple[int, int, int]]:
        """Return the query index and window-relative first and last word of each span that is contained."""
        offset = self.words.start
        return [
            (query_index, first_word - offset, last_word - offset)
            for query_index, spans in enumerate(self.spans)
            for first_word, last_word in map(self.passage.find_words, spans)
            if offset <= first_word <= last_word < self.words.stop
        ]


class WindowBatch(NamedTuple):
    """The windows in a `PackedBatch`, and the token indices of their words and queries.

    Each window has 1 + words *slots*. Slot 0 is the sequence's first token, which represents "no answer".
    """

    indices: tuple[int, ...]
    slots: PackedBatch
    """Its `input_ids` are the index of each slot's first token."""
    last_token_indices: Tensor  # (slots,)
    query_ranges: Tensor
    """(windows, queries, 2) token positions in the window. The range of an absent query is empty."""

    def to(self, device: torch.device) -> "WindowBatch":
        return WindowBatch(
            self.indices,
            self.slots.to(device),
            self.last_token_indices.to(device),
            self.query_ranges.to(device),
        )

    def make_word_mask(self) -> Tensor:
        """Return (windows, slots), which is true at words."""
        return self.slots.pad(self.slots.positions > 0)


class _Template(NamedTuple):
    """The special tokens before the queries, between them and the context, and after the context."""

    prefix: list[int]
    infix: list[int]
    suffix: list[int]
    context_type_id: int

    def count_tokens(self) -> int:
        return len(self.prefix) + len(self.infix) + len(self.suffix)


class Windows:
    """The windows of `records`, as a sequence store for a DataModule or a predictor.

    With `joins_queries`, consecutive `mentions` records of one row share a window, as far as their queries
    fit in half of `max_length`. `segmentation` is None for a model that was trained on unsplit text.
    """

    def __init__(
        self,
        tokenizer: Any,
        records: Sequence[SpanRecord],
        max_length: int,
        segmentation: Segmentation | None,
        *,
        joins_queries: bool = True,
    ) -> None:
        self.records = records
        self._has_token_types = "token_type_ids" in tokenizer.model_input_names
        self._single_template = _detect_template(tokenizer, is_pair=False)
        self._pair_template = _detect_template(tokenizer, is_pair=True)
        self._max_query_tokens = max(0, max_length // 2 - self._pair_template.count_tokens())
        self._query_ids = {
            query: _tokenize_query(tokenizer, query)[: self._max_query_tokens]
            for query in {record.query for record in records}
        }
        passages: dict[str, Passage] = {}
        max_word_tokens = min(_MAX_WORD_TOKENS, max_length // 4)
        contexts = dict.fromkeys(record.context for record in records)
        for chunk in batch_by_characters(contexts, _TOKENIZER_CHUNK_CHARACTERS):
            chunk_passages = tokenize_passages(tokenizer, chunk, max_word_tokens, segmentation)
            passages.update(zip(chunk, chunk_passages, strict=True))
        self.items: list[Window] = []
        lengths = []
        for record_indices in self._group_records(joins_queries):
            passage = passages[records[record_indices[0]].context]
            prompt, _, template = self._build_prompt(record_indices)
            fixed_length = len(prompt) + len(template.suffix)
            for window in _split_passage(passage, records, record_indices, max_length - fixed_length):
                self.items.append(window)
                lengths.append(fixed_length + len(passage.get_token_ids(window.words)))
        self.lengths = np.array(lengths, np.int32)

    def _group_records(self, joins_queries: bool) -> Iterator[range]:
        """Yield the indices of the records of each prompt."""

        def get_group_key(index: int) -> Any:
            record = self.records[index]
            is_joinable = joins_queries and record.kind == "mentions" and record.query
            return (record.row_index, record.context) if is_joinable else index

        for _, group in groupby(range(len(self.records)), get_group_key):
            indices = list(group)
            start = indices[0]
            token_count = 0
            for index in indices:
                query_length = len(self._query_ids[self.records[index].query])
                if index > start and token_count + query_length > self._max_query_tokens:
                    yield range(start, index)
                    start = index
                    token_count = 0
                token_count += query_length + 1  # the query and its separator
            yield range(start, indices[-1] + 1)

    def _build_prompt(
        self, record_indices: range, query_order: Sequence[int] | None = None
    ) -> tuple[list[int], np.ndarray, _Template]:
        """Return the token ids before the context, each query's range in them, and their template.

        `query_order` selects and orders the queries of `record_indices`.
        """
        queries = [self.records[index].query for index in record_indices]
        template = self._pair_template if queries[0] else self._single_template
        prompt = list(template.prefix)
        ranges = np.zeros((len(queries), 2), np.int64)
        for position, query_index in enumerate(range(len(queries)) if query_order is None else query_order):
            if position:
                prompt += template.infix[:1]
            query_ids = self._query_ids[queries[query_index]]
            # The first token represents a query that has no token.
            ranges[query_index] = (len(prompt), len(prompt) + len(query_ids)) if query_ids else (0, 1)
            prompt += query_ids
        return prompt + template.infix, ranges, template

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._encode_window(index)[0]

    def _encode_window(
        self, index: int, query_order: Sequence[int] | None = None
    ) -> tuple[np.ndarray, np.ndarray, int, np.ndarray]:
        """Return the token ids, the token types, the prompt length and the query ranges of window `index`."""
        window = self.items[index]
        prompt, query_ranges, template = self._build_prompt(window.record_indices, query_order)
        token_ids = np.array(
            [*prompt, *window.passage.get_token_ids(window.words).tolist(), *template.suffix]
        )
        token_types = (np.arange(len(token_ids)) >= len(prompt)) * template.context_type_id
        return token_ids, token_types, len(prompt), query_ranges

    def get_token_types(self, indices: np.ndarray) -> list[np.ndarray] | None:
        return [self._encode_window(index)[1] for index in indices] if self._has_token_types else None

    def get_record(self, index: int) -> SpanRecord:
        """Return the first record of window `index`. All its records share kind, row and context."""
        return self.records[self.items[index].record_indices[0]]

    def make_batch(
        self, indices: np.ndarray, query_orders: Sequence[Sequence[int]] | None = None
    ) -> tuple[PackedBatch, WindowBatch]:
        """Pack the windows `indices`. Each of `query_orders` selects and orders one window's queries."""
        orders: Sequence[Sequence[int] | None] = query_orders or [None for _ in indices]
        encodings = map(self._encode_window, indices, orders)
        token_ids, token_types, prompt_lengths, query_ranges = zip(*encodings, strict=True)
        tokens = pack_sequences(token_ids, token_types if self._has_token_types else None)
        first_token_indices = []
        last_token_indices = []
        padded_ranges = np.zeros((len(indices), max(map(len, query_ranges)), 2), np.int64)
        for position, start in enumerate(tokens.start_indices.tolist()):
            window = self.items[indices[position]]
            offsets = window.passage.token_offsets[window.words.start : window.words.stop + 1]
            offsets = offsets - offsets[0] + start + prompt_lengths[position]
            first_token_indices.append(np.r_[start, offsets[:-1]])
            last_token_indices.append(np.r_[start, offsets[1:] - 1])
            padded_ranges[position, : len(window.record_indices)] = query_ranges[position]
        return tokens, WindowBatch(
            tuple(indices.tolist()),
            pack_sequences(first_token_indices),
            torch.from_numpy(np.concatenate(last_token_indices)),
            torch.from_numpy(padded_ranges),
        )


def _tokenize_query(tokenizer: Any, query: str) -> list[int]:
    text = " ".join(unicodedata.normalize("NFC", query).split())
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]


def _detect_template(tokenizer: Any, *, is_pair: bool) -> _Template:
    """Return the special tokens that `tokenizer` adds to a query and a context, or to a context alone."""
    probe = tokenizer(*["a"] * (1 + is_pair), return_token_type_ids=True)
    token_ids = probe["input_ids"]
    positions = [index for index, sequence_id in enumerate(probe.sequence_ids()) if sequence_id is not None]
    context_positions = [index for index in positions if probe.sequence_ids()[index] == is_pair]
    query_positions = positions[: -len(context_positions)]
    prefix = token_ids[: positions[0]]
    return _Template(
        # Without a special token or a query before the context, slot 0 would have no token.
        prefix if prefix or is_pair else [tokenizer.pad_token_id],
        token_ids[query_positions[-1] + 1 : context_positions[0]] if is_pair else [],
        token_ids[context_positions[-1] + 1 :],
        probe["token_type_ids"][context_positions[0]],
    )


def _split_passage(
    passage: Passage, records: Sequence[SpanRecord], record_indices: range, token_budget: int
) -> Iterator[Window]:
    """Yield the windows of `passage`, each with at most `token_budget` tokens of it."""
    offsets = passage.token_offsets
    word_count = len(offsets) - 1
    word_ranges: list[range] = []
    start = 0
    while True:
        stop = int(offsets.searchsorted(offsets[start] + token_budget, "right")) - 1
        word_ranges.append(range(start, stop))
        if stop == word_count:
            break
        start = max(start + 1, int(offsets.searchsorted(offsets[stop] - token_budget // 3)))
    midpoints = [
        (previous_range.stop + next_range.start) // 2 for previous_range, next_range in pairwise(word_ranges)
    ]
    spans = [
        (position, span) for position, index in enumerate(record_indices) for span in records[index].spans
    ]
    first_words, last_words = np.array([passage.find_words(span) for _, span in spans], int).reshape(-1, 2).T
    for words, scored_words in zip(word_ranges, pairwise([0, *midpoints, word_count]), strict=True):
        spans_by_record: list[list[Span]] = [[] for _ in record_indices]
        for span_index in np.flatnonzero((first_words < words.stop) & (last_words >= words.start)):
            position, span = spans[span_index]
            spans_by_record[position].append(span)
        yield Window(record_indices, passage, words, range(*scored_words), spans_by_record)
