"""Weights for source records, by their cross-entropy difference from the target's (Xu et al. 2019)."""

from collections.abc import Sequence

import numpy as np

from lit_adapt.formats.spans.records import SpanRecord
from lit_adapt.lexical.ngrams import NgramModel, build_repeated_word_vocabulary

_MAX_SPAN_WORDS = 30  # longer spans share the last histogram bin


def compute_similarity_weights(
    sources: Sequence[Sequence[SpanRecord]], target: Sequence[SpanRecord]
) -> list[np.ndarray]:
    """Return a weight for each record of `sources`, from 0 for the least similar to `target` to 1.

    It compares span lengths and the questions' bigrams. Other queries are templates, so unless all records
    are questions, it compares the contexts' bigrams.
    """
    datasets = [target, *sources]
    are_questions = all(records[0].kind == "answer" for records in datasets)
    texts = [
        [record.query if are_questions else record.context for record in records] for records in datasets
    ]
    vocabulary = build_repeated_word_vocabulary(dict.fromkeys(text for group in texts for text in group))
    word_ids = [list(vocabulary.encode(group, keep_unknown=True)) for group in texts]
    language_models = [
        NgramModel(list({row.tobytes(): row for row in rows}.values()), len(vocabulary), 2)
        for rows in word_ids
    ]
    span_lengths = [np.array([_count_span_words(record) for record in records]) for records in datasets]
    bin_count = _MAX_SPAN_WORDS + 1
    length_losses = [
        -np.log((np.bincount(lengths, minlength=bin_count) + 1) / (len(lengths) + bin_count))
        for lengths in span_lengths
    ]

    def score_sources(model_indices: Sequence[int]) -> np.ndarray:
        """Return the loss of all source records, with one of `model_indices` for each source."""
        text_scores = []
        length_scores = []
        for index, model_index in enumerate(model_indices, start=1):
            token_counts = [len(row) + 1 for row in word_ids[index]]
            text_scores.append(language_models[model_index].compute_losses(word_ids[index]) / token_counts)
            length_scores.append(length_losses[model_index][span_lengths[index]])
        return _scale_min_max(np.concatenate(text_scores)) + _scale_min_max(np.concatenate(length_scores))

    weights = 1 - _scale_min_max(score_sources([0] * len(sources)) - score_sources(range(1, len(datasets))))
    return np.split(weights, np.cumsum([len(records) for records in sources])[:-1])


def _count_span_words(record: SpanRecord) -> int:
    """Return the number of words in the first span of `record`, or 0 if it has none."""
    if not record.spans:
        return 0
    return min(len(record.context[record.spans[0].start : record.spans[0].end].split()), _MAX_SPAN_WORDS)


def _scale_min_max(values: np.ndarray) -> np.ndarray:
    return (values - values.min()) / (np.ptp(values) or 1)
