"""The n-gram language model, and the commands that use it."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lit_adapt
from lit_adapt.lexical.ngrams import NgramModel
from tests.support.factories import (
    TOPIC_WORDS,
    make_texts,
    read_jsonl,
)


def compute_kneser_ney(ngram_counts, target_ngram, vocabulary_size):
    """Return the probability of `target_ngram` by recursion on the highest-order `ngram_counts`."""
    if not target_ngram:
        return 1 / vocabulary_size
    lower_order_probability = compute_kneser_ney(
        Counter(ngram[1:] for ngram in ngram_counts), target_ngram[1:], vocabulary_size
    )
    continuation_counts = [count for ngram, count in ngram_counts.items() if ngram[:-1] == target_ngram[:-1]]
    return (
        (
            max(ngram_counts[target_ngram] - 0.75, 0)
            + 0.75 * len(continuation_counts) * lower_order_probability
        )
        / sum(continuation_counts)
        if continuation_counts
        else lower_order_probability
    )


SEQUENCES = st.lists(st.lists(st.integers(0, 4), max_size=6), min_size=1, max_size=8)


@given(SEQUENCES, SEQUENCES, st.integers(1, 3))
def test_ngram_model_equals_interpolated_kneser_ney(train, test, order):
    def list_ngrams(text):
        padded = ["start"] * (order - 1) + [*text, "end"]
        return [tuple(padded[index : index + order]) for index in range(len(text) + 1)]

    ngram_counts = Counter(target_ngram for text in train for target_ngram in list_ngrams(text))
    context = list_ngrams(test[0])[-1][:-1]
    assert sum(
        compute_kneser_ney(ngram_counts, (*context, word), 6) for word in [*range(5), "end"]
    ) == pytest.approx(1)
    expected = [
        -sum(np.log(compute_kneser_ney(ngram_counts, target_ngram, 6)) for target_ngram in list_ngrams(text))
        for text in test
    ]
    model = NgramModel([np.array(text, int) for text in train], 4, order)
    assert model.compute_losses([np.array(text, int) for text in test]) == pytest.approx(expected)


def test_ngram_loss_is_lowest_on_the_same_topic_and_selects_it(project_directory):
    texts = make_texts(600, 9)
    for index, topic in enumerate(TOPIC_WORDS):
        Path(f"{topic}.txt").write_text("\n".join(texts[index::3]))
    losses = lit_adapt.domains({topic: f"{topic}.txt" for topic in TOPIC_WORDS} | {"model": []})["ngram"]
    assert np.argmin(losses, axis=0).tolist() == [0, 1, 2]

    lit_adapt.select(None, ["task.train=food.txt", "domain.files=domain.txt", "method=ngram", "budget=40"])
    rows = read_jsonl("selected.jsonl")
    assert len(rows) == 40
    assert all(set(row["text"].split()) & set(TOPIC_WORDS["food"]) for row in rows)
