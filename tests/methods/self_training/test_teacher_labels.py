"""The file formats of `teacher_labels`."""

import numpy as np
import pytest

from lit_adapt import UserError
from lit_adapt.config.schema import TaskConfig
from lit_adapt.methods.self_training.teacher_labels import read_teacher_labels

LABELS = ["no", "yes"]


def read_content(directory, name, content, labels=LABELS, **task_settings):
    (directory / name).write_text(content)
    return read_teacher_labels(directory / name, TaskConfig(**task_settings), labels)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,label\nx,yes\ny,no\n"),
        ("a.csv", "text,label,prediction\n x ,no,yes\ny,no,no\n"),
        ("a.tsv", "Text\tYes\tNo\nx\t1\t0\ny\t0\t1\n"),
        ("a.csv", "text,prediction,probability_yes,probability_no\nx,no,1.0,0\ny,no,0,1\n"),
        ("a.csv", 'text,probabilities\nx,"{\'yes\': 1.0, \'no\': 0}"\ny,"{""no"": 0.99}"\n'),
        ("a.jsonl", '{"text": "x", "probabilities": {"yes": 1}}\n{"text": "y", "probabilities": {"no": 1}}'),
        ("a.txt", "__label__yes x\n__label__no y\n"),
    ],
)
def test_all_notations_have_the_same_content_and_identity(tmp_path, name, content):
    actual = read_content(tmp_path, name, content)
    assert actual.rows == [("x",), ("y",)]
    assert actual.predictions.tolist() == [[0, 1], [1, 0]]
    assert actual.identity == read_content(tmp_path, "b.csv", "text,label\nx,yes\ny,no\n").identity


def test_multilabel_probabilities_are_not_normalised_and_numbers_are_read(tmp_path):
    for content, expected in [
        ("text,no,yes\nx,0.9,0.8\n", [[0.9, 0.8]]),
        ("text,label\nx,yes|no\n", [[1, 1]]),
    ]:
        np.testing.assert_allclose(
            read_content(tmp_path, "a.csv", content, type="multilabel").predictions, expected
        )
    regression_labels = read_content(
        tmp_path, "a.csv", "text,prediction\nx,2.5\ny,-1\n", [], type="regression", metric="mae"
    )
    assert regression_labels.predictions.tolist() == [[2.5], [-1]]


def test_column_positions_are_not_mistaken_for_numeric_labels(tmp_path):
    actual = read_content(tmp_path, "a.tsv", "x\t1.0\ny\t0\n", ["0", "1"], text=["0"], label="1")
    assert actual.predictions.tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nx,yes\ny,Yes!\n", "line 3: 'Yes!' is not a label"),
        ("a.csv", "text,no,yes\nx,0,1\ny,20,80\n", "line 3: the probability of 'no' must be from 0 to 1"),
        ("a.csv", "text,no,yes\nx,nan,1\n", "must be from 0 to 1"),
        ("a.csv", "text,no,yes\nx,,1\n", "must be from 0 to 1"),
        ("a.csv", "text,no,yes\nx,0.9,0.9\n", "sum to 1.8"),
        ("a.csv", "text,no,yes\nx,0,0\n", "sum to 0"),
        ("a.csv", "text,score\nx,1\n", "no column 'label'"),
        ("a.jsonl", '{"text": "x", "probabilities": [0.2, 0.8]}', "must name their labels"),
        ("a.jsonl", '{"text": "x", "probabilities": {"maybe": 1}}', "'maybe' is not a label"),
        ("a.jsonl", "", "is empty"),
        ("a.txt", "one text\nanother text\n", "plain text"),
    ],
)
def test_invalid_content_is_rejected_with_its_location(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read_content(tmp_path, name, content)
