"""BIO tagging of each word at its first token, with constrained Viterbi decoding."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lit_adapt.formats.spans.records import Span, remove_overlaps
from lit_adapt.formats.spans.tags import decode_tag_ranges
from lit_adapt.methods.spans.windows import Window, WindowBatch, Windows
from lit_adapt.nn.batch import MicroBatch, PackedBatch
from lit_adapt.nn.forward import apply_token_head, compute_token_states


def make_tag_names(types: Sequence[str]) -> list[str]:
    """Return `O`, and the `B-` and `I-` tag of each of `types`."""
    return ["O", *(f"{prefix}-{label}" for label in types for prefix in "BI")]


def get_tag_names(model: Any) -> list[str]:
    """Return the tags of the token classifier `model`, in the order of its logits."""
    return [model.config.id2label[tag_id] for tag_id in range(model.config.num_labels)]


def encode_gold_tags(window: Window, tag_ids: Mapping[str, int]) -> np.ndarray:
    """Return the (words,) tag ids of `window`. Of entities that overlap, only the longest is tagged."""
    tags = np.full(len(window.words), tag_ids["O"])
    for span in remove_overlaps(sorted(window.spans[0], key=lambda span: span.start - span.end)):
        first_word, last_word = (word - window.words.start for word in window.passage.find_words(span))
        tags[max(first_word, 0) : last_word + 1] = tag_ids[f"I-{span.label}"]
        if 0 <= first_word <= last_word:
            tags[first_word] = tag_ids[f"B-{span.label}"]
    return tags


def compute_tag_logits(model: Any, tokens: PackedBatch, batch: WindowBatch) -> Tensor:
    """Return (slots, tags) logits, in the order of `batch.slots`."""
    return apply_token_head(model, compute_token_states(model, tokens, batch.slots.input_ids))


def split_log_probs(logits: Tensor, batch: WindowBatch) -> dict[int, np.ndarray]:
    """Return the (words, tags) log-probabilities of each window in `batch`, from (slots, tags) `logits`."""
    log_probs = logits.detach().float().log_softmax(dim=-1).cpu().split(batch.slots.lengths)
    return {
        index: slot_log_probs[1:].numpy()
        for index, slot_log_probs in zip(batch.indices, log_probs, strict=True)
    }


def decode_viterbi(log_probs: np.ndarray, tags: Sequence[str]) -> list[int]:
    """Return the most probable tag ids for (words, tags) `log_probs` in which each I- continues an entity."""
    tag_ids = np.arange(len(tags))
    begin_ids = np.array(
        [
            tags.index(f"B{tag[1:]}") if tag.startswith("I-") and f"B{tag[1:]}" in tags else tag_id
            for tag_id, tag in enumerate(tags)
        ]
    )
    is_unconstrained = begin_ids == tag_ids
    path_scores = np.where(is_unconstrained, 0.0, -np.inf) + log_probs[0]
    backpointers = []
    for word_log_probs in log_probs[1:]:
        same_type_ids = np.where(path_scores[begin_ids] > path_scores, begin_ids, tag_ids)
        backpointers.append(np.where(is_unconstrained, path_scores.argmax(), same_type_ids))
        path_scores = path_scores[backpointers[-1]] + word_log_probs
    path = [int(path_scores.argmax())]
    for previous_ids in reversed(backpointers):
        path.append(int(previous_ids[path[-1]]))
    return path[::-1]


def decode_token_labels(
    logits: Tensor, micro_batch: MicroBatch, tags: Sequence[str]
) -> list[tuple[list[Span], list[Span]]]:
    """Return each sequence's gold and predicted entities, with offsets that count its labelled tokens.

    `logits` are (targets, tags), for the `targets` of `micro_batch`.
    """

    def decode_tags(tag_ids: Sequence[int]) -> list[Span]:
        return [Span(*tag_range) for tag_range in decode_tag_ranges([tags[tag_id] for tag_id in tag_ids])]

    target_counts = micro_batch.tokens.sequence_ids[micro_batch.target_indices].bincount().tolist()
    log_probs = logits.float().log_softmax(dim=-1).cpu().split(target_counts)
    return [
        (decode_tags(gold_tag_ids.tolist()), decode_tags(decode_viterbi(sequence_log_probs.numpy(), tags)))
        for gold_tag_ids, sequence_log_probs in zip(
            micro_batch.targets.split(target_counts), log_probs, strict=True
        )
        if len(gold_tag_ids)
    ]


def decode_entities(
    windows: Windows, log_probs: Mapping[int, np.ndarray], tags: Sequence[str]
) -> list[list[Span]]:
    """Return each row's entities. A word's `log_probs` are those of the one window that owns it."""
    chunks_by_row = defaultdict(list)
    passages = {}
    for index, window in enumerate(windows.items):
        row_index = windows.get_record(index).row_index
        start = window.scored_words.start - window.words.start
        chunks_by_row[row_index].append(log_probs[index][start : start + len(window.scored_words)])
        passages[row_index] = window.passage
    entities = []
    for row_index, passage in passages.items():
        row_log_probs = np.concatenate(chunks_by_row[row_index])
        path = decode_viterbi(row_log_probs, tags) if len(row_log_probs) else []
        confidences = np.exp(row_log_probs[np.arange(len(path)), path])
        entities.append(
            [
                passage.make_span(start, stop - 1, label, confidences[start:stop].min())
                for start, stop, label in decode_tag_ranges([tags[tag_id] for tag_id in path])
            ]
        )
    return entities
