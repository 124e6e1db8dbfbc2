"""Labels as annotation tools and data libraries export them."""

import csv
import json
import unicodedata

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from lit_adapt import UserError
from lit_adapt.config.loader import load_config
from lit_adapt.datasets.corpus import read_texts
from lit_adapt.datasets.split_files import read_split
from lit_adapt.formats.cells import parse_list_cell
from lit_adapt.formats.records import read_records
from lit_adapt.pipeline.file_cache import FileCache
from lit_adapt.pipeline.inputs import Inputs
from tests.support.factories import write_jsonl


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


@pytest.fixture(params=["jsonl", "csv", "parquet"])
def write_table(request, tmp_path):
    writer = {"jsonl": write_jsonl, "csv": write_csv, "parquet": write_parquet}[request.param]
    return lambda rows: writer(tmp_path / f"rows.{request.param}", rows)


def make_rows(labels, column="label"):
    return [{"text": f"text {index}", column: label} for index, label in enumerate(labels)]


def read_labels(path, task_type="classification", column="label", **options):
    return read_split(path, ["text"], column, task_type, **options).labels


@pytest.mark.parametrize(
    "print_value", [json.dumps, repr, lambda value: str(np.array(value)), lambda value: repr(np.array(value))]
)
@pytest.mark.parametrize(
    "value",
    [
        ["it's", 'a "b"', "c, d", "e f", "\\", "(", "array(", "é"] * 9,
        [3, 0, -1],
        [1.0, 0.5],
        [[0, 4], [5, 9]],
        [],
    ],
)
def test_printed_lists_parse_to_their_values(print_value, value):
    assert parse_list_cell(print_value(value)) == value


def test_arrays_inside_objects_are_parsed_and_abbreviated_arrays_are_rejected():
    answers = {"text": np.array(["a b"], object), "answer_start": np.array([3], np.int32)}
    assert parse_list_cell(str(answers)) == {"text": ["a b"], "answer_start": [3]}
    with pytest.raises(ValueError, match="is not a list"):
        parse_list_cell(str(np.arange(2000)))


def test_class_label_names_are_read_from_parquet(tmp_path):
    datasets = pytest.importorskip("datasets")
    class_label = datasets.ClassLabel(names=["neg", "pos"])
    path = tmp_path / "rows.parquet"
    features = {
        "text": datasets.Value("string"),
        "label": class_label,
        "tags": datasets.List(class_label),
        "spans": datasets.List({"start": datasets.Value("int32"), "type": class_label}),
    }
    columns = {
        "text": ["a", "b", "c"],
        "label": [1, 0, -1],
        "tags": [[0, 1], [], [1]],
        "spans": [[{"start": 0, "type": 1}], [], []],
    }
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(path)
    assert next(read_records(path, ["text"], "")).cells == {
        "text": "a",
        "label": "pos",
        "tags": ["neg", "pos"],
        "spans": [{"start": 0, "type": "pos"}],
    }
    assert read_labels(path, "multilabel", "tags") == [("neg", "pos"), (), ("pos",)]
    with pytest.raises(UserError, match="row 3: 'label' has no value"):
        read_labels(path)


def test_nested_nanosecond_timestamps_are_read(tmp_path):
    timestamp_type = pyarrow.timestamp("ns")
    columns = {
        "text": ["a"],
        "times": pyarrow.array([[1]], pyarrow.list_(timestamp_type)),
        "events": pyarrow.array([[{"time": 1}]], pyarrow.list_(pyarrow.struct([("time", timestamp_type)]))),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), path := tmp_path / "rows.parquet")
    expected = "1970-01-01 00:00:00.000000001"
    (record,) = read_records(path, ["text"], "")
    assert record.cells == {"text": "a", "times": [expected], "events": [{"time": expected}]}


def test_prodigy_rows_that_were_not_accepted_are_skipped(write_table, capsys):
    answers = {"a": "accept", "b": "reject", "c": "ignore", "d": "accept"}
    rows = [{"text": name, "accept": [name], "answer": answer} for name, answer in answers.items()]
    path = write_table(rows)
    assert read_labels(path, column="accept") == ["a", "d"]
    assert "Excluded 2 rows" in capsys.readouterr().err
    assert read_labels(path, "multilabel", "accept") == [("a",), ("d",)]
    assert read_labels(path, column="answer") == list(answers.values())
    assert list(read_texts(path, ["text"])) == list(answers)


def test_answer_column_is_prodigys_only_if_most_values_are(write_table):
    def read_answers(*answers):
        return read_labels(
            write_table([{"text": "a", "label": answer, "Answer": answer} for answer in answers])
        )

    assert read_answers("reject", "appeal", "settle") == ["reject", "appeal", "settle"]
    assert read_answers("accept", " Reject") == ["accept"]
    with pytest.raises(UserError, match="Answer='acept'"):
        read_answers("accept", "reject", "acept")


def test_spacy_cats_are_read_as_labels(write_table):
    cats = [{"a": 1.0, "b": 0.0}, {"a": 0.0, "b": 1.0}]
    assert read_labels(write_table(make_rows(cats, "cats")), column="cats") == ["a", "b"]
    path = write_table(make_rows([*cats, {"a": 0.0, "b": 0.0}], "cats"))
    assert read_labels(path, "multilabel", "cats") == [("a",), ("b",), ()]
    with pytest.raises(UserError, match=r"'a' is '0\.7'. Give 0 or 1"):
        read_labels(write_table(make_rows([{"a": 0.7}])), "multilabel")


@pytest.mark.parametrize("is_array", [False, True])
def test_spacy_training_pairs_are_read(tmp_path, is_array):
    pairs = [["one", {"cats": {"a": True, "b": False}}], ["two", {"cats": {"a": False, "b": True}}]]
    (path := tmp_path / "rows.json").write_text(
        json.dumps(pairs) if is_array else "\n".join(map(json.dumps, pairs))
    )
    assert read_labels(path, column="cats") == ["a", "b"]


def make_label_studio_task(text, *choice_lists, **annotation_fields):
    annotations = [
        {"result": [{"id": index, "from_name": "topic", "value": {"choices": choices}}] if choices else []}
        | annotation_fields
        for index, choices in enumerate(choice_lists)
    ]
    return {"id": 1, "data": {"text": text}, "annotations": annotations}


def test_label_studio_tasks_are_read_unless_cancelled_or_conflicting(tmp_path):
    tasks = [
        make_label_studio_task("one", ["b", "a"], ["a", "b"]),
        make_label_studio_task("skipped", ["a"], was_cancelled=True),
        make_label_studio_task("two", []),
    ]
    path = write_jsonl(tmp_path / "tasks.json", tasks)
    assert read_labels(path, "multilabel") == [("a", "b"), ()]
    assert list(read_texts(path, ["text"])) == ["one", "skipped", "two"]
    with pytest.raises(UserError, match="line 1: its annotations disagree"):
        read_labels(write_jsonl(path, [make_label_studio_task("one", ["a"], ["b"])]), column="topic")


@pytest.mark.parametrize(("name", "encode"), [("rows.jsonl", lambda value: value), ("rows.csv", json.dumps)])
def test_label_studio_choices_are_read_from_flat_exports(tmp_path, name, encode):
    writer = write_csv if name.endswith("csv") else write_jsonl
    path = writer(tmp_path / name, make_rows([encode({"choices": ["b", "a"]}), "a"]))
    assert read_labels(path, "multilabel") == [("a", "b"), ("a",)]


@pytest.mark.parametrize(
    "labels", [["a#b", "c"], ["a#b", "a", "c, d"], ["a/b", "a"], ["a b", "b"], ["a~b", "a"]]
)
def test_ambiguous_separator_is_rejected(write_table, labels):
    with pytest.raises(UserError, match=r"task\.separator"):
        read_labels(write_table(make_rows(labels)), "multilabel")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["frozenset({'a', 'b'})", "frozenset()"], [("a", "b"), ()]),
        (['c("a", "b")', "character(0)"], [("a", "b"), ()]),
        (["a\uff1bb", "a"], [("a", "b"), ("a",)]),
        (["tensor([1., 0., 1.])", "tensor([0., 1., 0.], device='cuda:0')"], [("0", "2"), ("1",)]),
        (["[1.e+00 0.e+00 1.e+00]", "[np.False_, np.True_, np.False_]"], [("0", "2"), ("1",)]),
    ],
)
def test_label_lists_are_parsed_in_python_r_and_tensor_notations(write_table, cells, expected):
    assert read_labels(write_table(make_rows(cells)), "multilabel") == expected


def test_lists_of_named_flags_are_rejected(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", make_rows([["yes", "no", "yes"], ["no", "yes", "no"]]))
    with pytest.raises(UserError, match="Write them as 0 and 1"):
        read_labels(path, "multilabel")


def test_punctuation_inside_labels_is_no_separator(write_table):
    assert read_labels(write_table(make_rows(["C#", "Sci/Tech"])), "multilabel") == [("C#",), ("Sci/Tech",)]
    assert read_labels(write_table(make_rows(["A#X|B#Y"])), "multilabel") == [("A#X", "B#Y")]


@pytest.mark.parametrize("joined", ["a#c", "a|b", "a, b", "('a', 'b')", "['a' 'b']"])
def test_joined_labels_are_not_a_class(write_table, joined):
    with pytest.raises(UserError, match=r"task\.type=multilabel"):
        read_labels(write_table(make_rows(["a", "b", joined])))


@pytest.mark.parametrize("task_type", ["classification", "multilabel"])
@pytest.mark.parametrize("marker", ["NA", "NULL", "nan", "None", "N/A", "(null)", "NaT"])
def test_missing_value_markers_are_labels_only_if_declared(tmp_path, task_type, marker):
    path = write_csv(tmp_path / "rows.csv", make_rows(["EU", "US", marker]))
    with pytest.raises(UserError, match=r"line 4: the label is missing.*task\.labels"):
        read_labels(path, task_type)
    assert marker in read_labels(path, task_type, declared_labels=["EU", "US", marker])[2]


def test_declared_labels_must_equal_the_training_labels(tmp_path):
    path = write_csv(tmp_path / "rows.csv", make_rows(["a", "b"] * 5))

    def load_task(labels):
        return Inputs(
            load_config(None, [f"task.train={path}", f"task.labels={labels}"]), FileCache(tmp_path)
        ).task

    assert load_task("[b,a]").labels == ["a", "b"]
    with pytest.raises(UserError, match=r"line 3: label 'b' is not in task\.labels"):
        load_task("[a,c]")
    with pytest.raises(UserError, match="lists 'c', which never occurs"):
        load_task("[a,b,c]")


@pytest.mark.parametrize("task_type", ["classification", "multilabel", "seq2seq"])
def test_texts_and_labels_are_read_in_nfc(write_table, task_type):
    def read_form(form):
        text = unicodedata.normalize(form, "영화 café")
        path = write_table([{"text": text, "label": text}])
        return read_split(path, ["text"], "label", task_type).identity, list(read_texts(path, ["text"]))

    assert read_form("NFD") == read_form("NFC")
