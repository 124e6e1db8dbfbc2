"""Reading of JSONL, CSV, TSV and text files, label validation, and the dev split."""

import gzip
import json

import pytest

from lit_adapt import UserError
from lit_adapt.datasets.corpus import read_texts
from lit_adapt.datasets.split_files import read_split
from lit_adapt.datasets.task import make_task
from lit_adapt.formats.files import expand_patterns
from tests.support.factories import make_rows, write_jsonl
from tests.support.writers import read_rows

LITERAL_VALUES = [
    "NA",
    "null",
    "None",
    "01",
    "2020-01-01",
    "a\u2028b\x0cc",
    '"unclosed',
    'ends with"',
    "a, b; c",
]


def read_content(tmp_path, name, content, text=("text",), label="label"):
    path = tmp_path / name
    content = content if isinstance(content, bytes) else content.encode()
    path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return read_rows(path, text, label)


@pytest.mark.parametrize("compression_suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("name", "header", "format_line"),
    [
        ("a.jsonl", "", lambda value: json.dumps({"text": value, "label": value}, ensure_ascii=False)),
        ("a.csv", "text,label\n", lambda value: ",".join(['"' + value.replace('"', '""') + '"'] * 2)),
        ("a.tsv", "text\tlabel\n", lambda value: f"{value}\t{value}"),
    ],
)
def test_values_are_not_converted(tmp_path, name, header, format_line, compression_suffix):
    content = header + "".join(format_line(value) + "\n" for value in LITERAL_VALUES)
    path = tmp_path / (name + compression_suffix)
    path.write_bytes(gzip.compress(content.encode()) if compression_suffix else content.encode())
    split = read_split(path, ["text"], "label", declared_labels=LITERAL_VALUES)
    assert [text for (text,) in split.texts] == split.labels == LITERAL_VALUES


def test_plain_text_has_one_text_per_line(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(("\ufeff" + "\r\n\r\n".join(LITERAL_VALUES)).encode()))
    assert list(read_texts(tmp_path / "a.txt.gz", ["text"])) == LITERAL_VALUES


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufefftext,label\r\n"one, two",1\r\nthree,0\r\n\r\n'),
        ("a.CSV", "Label; Text \r1;one, two\r0 ;three"),
        ("a.csv", 'Survey\n,,\n,text,label,\n0,"one, two",1,\n,,,\n1,three,0\n'),
        ("a.csv", 'text,label\n"one, two",1\ntext,label\nthree,0\n'),
        ("a.csv", 'label, text\n1, "one, two"\n0, three\n'),
        ("a.csv", "text\tlabel\none, two\t1\nthree\t0\n"),
        ("a.tsv", '"text"\t"label"\n"one, two"\t1\n"three"\t"0"\n'),
        ("a.jsonl", '\ufeff{"text": "one, two", "label": 1.0}\r\n\n{"LABEL": 0, "text": "three", "id": 5}'),
    ],
)
def test_common_variants_give_the_same_rows(tmp_path, name, content):
    assert read_content(tmp_path, name, content) == [("one, two", "1"), ("three", "0")]


def test_text_pairs_and_column_indices_are_read(tmp_path):
    assert read_content(tmp_path, "a.csv", "y,b,a\nyes,B,A\n", ["a", "b"], "y") == [("A", "B", "yes")]
    assert read_content(tmp_path, "a.tsv", "yes\tA\nno\tB\n", ["1"], "0") == [("A", "yes"), ("B", "no")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"two\nlines",a\none, two,b\n', "line 4: 3 cells where 2"),
        ("a.csv", "text,label\n1,one,a\n2,two,b\n", "line 2: 3 cells where 2"),
        ("a.csv", 'text,label\nfine,a\n"unclosed,b\nnext,a\n', "line 3: unexpected end"),
        ("a.csv", "text,label\nfine,a\nunlabelled,\n", "line 3: the label is empty"),
        ("a.csv", "text,label\nfine,a\ncaf\xe9,b\n".encode("latin-1"), "line 3: not UTF-8"),
        ("a.csv", "text,label\nfine,a\n".encode("utf-16-le"), "line 1: not UTF-8"),
        ("a.csv", "sentence,label\nfine,a\n", "no column 'text'; it has 'sentence', 'label'"),
        ("a.csv", "text,text,label\na,b,c\n", "two columns named 'text'"),
        ("a.csv", "text,label\n", "empty"),
        ("a.csv", "sorted,a\n" * 5 + "text,label\nzoo,b\n", "rows of data above its header, line 6"),
        ("a.tsv", "text\tlabel\nno label\n", "line 2: 1 cells where 2"),
        ("a.jsonl", '{"text": "a", "label": "b"}\n{"text": "a",\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a", "label": null}\n', "line 1: 'label' has no value"),
        ("a.jsonl", '{"text": "a", "label": NaN}\n', "line 1: 'label' has no value"),
        ("a.jsonl", '{"text": "a", "label": ["b", "c"]}\n', "several values"),
        ("a.jsonl", '{"text": "\\ud83d", "label": "b"}\n', "lone surrogate"),
        ("a.txt", "text\n", "plain text"),
    ],
)
def test_invalid_record_error_names_the_file_and_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message) as raised:
        read_content(tmp_path, name, content)
    assert name in str(raised.value)


def test_truncated_gzip_is_an_error(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"line\n" * 1000)[:-10])
    with pytest.raises(UserError, match="complete"):
        list(read_texts(tmp_path / "a.txt.gz", ["text"]))


def test_globs_match_each_file_once_and_brackets_in_a_name_are_literal(tmp_path):
    for name in ("a[1].txt", "b.txt"):
        (tmp_path / name).touch()
    paths = expand_patterns([str(tmp_path / "a[1].txt"), str(tmp_path / "*.txt")], "domain.files")
    assert [path.name for path in paths] == ["a[1].txt", "b.txt"]


def make_split(tmp_path, rows):
    return read_split(write_jsonl(tmp_path / "rows.jsonl", rows), ["text"], "label")


@pytest.mark.parametrize("variant", ["Pos", "pos.", "\uff50os"])
def test_labels_that_differ_only_in_notation_are_an_error(tmp_path, variant):
    rows = [{"text": "a", "label": label} for label in ("pos", "neg", variant)]
    with pytest.raises(UserError, match=f"line 3: label '{variant}' differs from 'pos'"):
        make_task(make_split(tmp_path, rows), None, None, 0.1)


def test_a_class_name_may_end_with_a_separator(tmp_path):
    rows = [{"text": "a", "label": label} for label in ("C", "C#")]
    assert make_split(tmp_path, rows).labels == ["C", "C#"]


def test_dev_split_is_stratified_loses_no_row_and_ignores_row_order(tmp_path):
    rows = make_rows(300, 0)
    rows += [*rows[:30], {"text": "alone", "label": "rare"}]
    task = make_task(make_split(tmp_path, rows), None, None, 0.1)
    assert sorted(task.train.line_numbers + task.dev.line_numbers) == list(range(1, len(rows) + 1))
    assert all(task.dev.labels.count(label) in (11, 12) for label in ("food", "sport", "space"))
    assert "rare" in task.train.labels
    assert not set(task.train.texts) & set(task.dev.texts)
    assert set(make_task(make_split(tmp_path, rows[::-1]), None, None, 0.1).dev.texts) == set(task.dev.texts)


def test_rows_of_one_sentence_are_assigned_to_the_same_split(tmp_path):
    templates = ["<< {} >>", "[[ {} ]]", "{}"]
    rows = [
        row | {"text": template.format(row["text"])} for row in make_rows(100, 0) for template in templates
    ]
    task = make_task(make_split(tmp_path, rows), None, None, 0.2)
    train, dev = ({text.strip("<>[] ") for (text,) in split.texts} for split in (task.train, task.dev))
    assert len(task.dev) == pytest.approx(60, abs=6)
    assert not train & dev


def test_a_header_is_not_read_as_an_example(tmp_path):
    with pytest.raises(UserError, match="line 1 looks like a header"):
        read_content(tmp_path, "a.csv", "text,label\n" + "a,x\nb,y\n" * 6, ["0"], "1")


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", '{"data": {"texts": ["a, b, c"]}}'), ("a.csv", "a, b, c;1"), ("a.tsv", "1\ta, b, c")],
)
def test_with_no_columns_named_every_text_is_read(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert "a, b, c" in read_texts(tmp_path / name, ())
