"""The notations of multi-label, regression and seq2seq targets in files."""

import pytest

import lit_adapt
from lit_adapt.datasets.split_files import read_split
from lit_adapt.datasets.task import make_task
from tests.support.factories import make_texts, write_jsonl


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", '{"text":"x","label":["b","a"]}\n{"text":"y","label":[]}\n{"text":"z","label":"b"}', {}),
        ("a.csv", "text,label\nx,b|a\ny,\nz,b", {}),
        ("a.csv", 'text,label\r\nx,"a, b"\r\ny, \r\nz,b', {}),
        ("a.tsv", "text\tlabel\nx\ta; b;\ny\t\nz\tb", {}),
        ("a.csv", 'text,label\nx,"[\'a\', \'b\']"\ny,[]\nz,"[""b""]"', {}),
        ("a.csv", 'text,label\nx,"{a,b}"\ny,{}\nz,{b}', {}),
        ("a.csv", "text,label\nx,\"('a', 'b')\"\ny,()\nz,\"('b',)\"", {}),
        ("a.csv", "text,label\nx,['a' 'b']\ny,[]\nz,['b']", {}),
        ("a.csv", "text,label\nx,\"{'a', 'b'}\"\ny,set()\nz,{'b'}", {}),
        ("a.csv", "text,label\nx,a#b\ny,\nz,b", {"separator": "#"}),
        ("a.csv", 'text,label\nx,"a\nb"\ny,\nz,b', {}),
        ("a.csv", "text,label\nx,a b\ny,\nz,b", {"separator": " "}),
        ("a.csv", "text,b,a\nx,1,TRUE\ny,0,0\nz,1.0,false", {"label_columns": ["b", "a"]}),
    ],
)
def test_all_label_set_notations_parse_identically(tmp_path, name, content, options):
    (tmp_path / name).write_text(content)
    assert read_split(tmp_path / name, ["text"], "label", "multilabel", **options).labels == [
        ("a", "b"),
        (),
        ("b",),
    ]


@pytest.mark.parametrize(
    "cells",
    [
        ("[0, 1, 1]", "[1, 0, 0]"),
        ("[False, True, True]", "[True, False, False]"),
        ("0 1 1", "1 0 0"),
        ("[0. 1. 1.]", "[1. 0. 0.]"),
        ("[False  True  True]", "[ True False False]"),
        ("array([0., 1., 1.], dtype=float32)", "[np.int64(1), np.int64(0), np.int64(0)]"),
        ("1,2", "0.0"),
    ],
)
def test_an_indicator_vector_is_not_parsed_as_the_labels_0_and_1(tmp_path, cells):
    (tmp_path / "a.csv").write_text('text,label\nx,"{}"\ny,"{}"\nz,'.format(*cells))
    assert read_split(tmp_path / "a.csv", ["text"], "label", "multilabel").labels == [("1", "2"), ("0",), ()]


@pytest.mark.parametrize(
    ("task_type", "cell", "message"),
    [
        ("multilabel", '"a, b|c"', "task.separator"),
        ("multilabel", "['a' ... 'b']", "line 3: .* is not a list"),
        ("regression", '"1,5"', "line 3: '1,5' is not a number"),
        ("multilabel", '"[0.9, 0.1]"', "line 3: the labels are fractions"),
        ("multilabel", '"[0, 1, 1]"', "flags, where other rows have"),
        ("regression", "nan", "not a number"),
        ("regression", "1e999", "not a number"),
        ("seq2seq", " ", "line 3: the target text is empty"),
    ],
)
def test_an_ambiguous_target_is_rejected(tmp_path, task_type, cell, message):
    (tmp_path / "a.csv").write_text(f"text,label\nx,1\ny,{cell}\n")
    with pytest.raises(lit_adapt.UserError, match=message):
        read_split(tmp_path / "a.csv", ["text"], "label", task_type)


def test_the_dev_split_leaves_a_rare_label_in_train(tmp_path):
    rows = [
        {"text": text, "label": ["common"], "value": index} for index, text in enumerate(make_texts(100, 0))
    ]
    rows[0]["label"] = ["common", "rare"]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    task = make_task(read_split(path, ["text"], "label", "multilabel"), None, None, 0.9)
    assert ("common", "rare") in task.train.labels
    assert len(make_task(read_split(path, ["text"], "value", "regression"), None, None, 0.2).dev) == 20
