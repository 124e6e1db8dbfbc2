"""The division of labelled rows into folds."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_adapt.datasets.folds import add_folds, select_fold
from lit_adapt.datasets.split import Split
from lit_adapt.datasets.task import Task
from lit_adapt.errors import UserError


def make_folds(texts, labels, fold_count, task_type="classification"):
    rows = [text if isinstance(text, tuple) else (text,) for text in texts]
    train = Split(Path("train.csv"), rows, list(labels), list(range(len(rows))), task_type)
    return add_folds(Task(train, None, None, []), fold_count)


def list_fold_texts(task):
    return [{task.train.texts[index] for index in fold} for fold in task.folds]


@given(st.lists(st.integers(2, 15), min_size=3, max_size=5), st.integers(2, 6), st.randoms())
def test_folds_are_a_balanced_stratified_partition_regardless_of_the_row_order(class_sizes, fold_count, rng):
    rows = [
        (f"text {label} {index}", str(label))
        for label, class_size in enumerate(class_sizes)
        for index in range(class_size)
    ]
    task = make_folds(*zip(*rows, strict=True), fold_count)
    assert sorted(index for fold in task.folds for index in fold) == list(range(len(rows)))
    assert np.ptp(list(map(len, task.folds))) <= 1
    label_counts = [Counter(task.train.labels[index] for index in fold) for fold in task.folds]
    for label in set(task.train.labels):
        assert np.ptp([counts[label] for counts in label_counts]) <= 1
    rng.shuffle(rows)
    assert list_fold_texts(make_folds(*zip(*rows, strict=True), fold_count)) == list_fold_texts(task)


def test_duplicates_share_a_fold_even_if_their_case_spacing_or_label_differs():
    texts = [f"text number {index}" for index in range(20)]
    task = make_folds([*texts, *(f" {text.upper()}" for text in texts)], "ab" * 10 + "aabb" * 5, 5)
    for fold_index, fold in enumerate(task.folds):
        assert sorted(index % 20 for index in fold) == sorted(2 * [index for index in fold if index < 20])
        fold_task = select_fold(task, fold_index)
        assert (len(fold_task.train), len(fold_task.test), fold_task.dev) == (40 - len(fold), len(fold), None)


def test_pairs_about_one_passage_share_a_fold():
    pairs = [(f"claim {index}", f"the long passage number {index % 6}") for index in range(24)]
    task = make_folds(pairs, "a" * 12 + "b" * 12, 3)
    assert [len({passage for _, passage in texts}) for texts in list_fold_texts(task)] == [2, 2, 2]


def test_each_regression_fold_spans_the_range_of_targets():
    task = make_folds([f"text {index}" for index in range(20)], map(float, range(20)), 4, "regression")
    assert [[index // 4 for index in fold] for fold in task.folds] == [[0, 1, 2, 3, 4]] * 4


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [("abab", "xyxy", "only 2 different texts"), ("abcde", "xxyyz", "labelled 'z' .* are in one fold")],
)
def test_too_few_rows_name_the_cause(texts, labels, message):
    with pytest.raises(UserError, match=message):
        make_folds(texts, labels, 3)
