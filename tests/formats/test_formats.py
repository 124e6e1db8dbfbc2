"""Every format gives the same rows, and an error in any reports its location."""

import csv
import json
import tempfile
import unicodedata
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_adapt import UserError
from lit_adapt.config.schema import TaskConfig
from lit_adapt.datasets.corpus import read_texts
from lit_adapt.datasets.split_files import read_split
from lit_adapt.datasets.task import make_task
from lit_adapt.formats import json_files, streams
from lit_adapt.formats.files import expand_patterns
from lit_adapt.formats.records import read_records
from lit_adapt.formats.writing import write_rows
from lit_adapt.pipeline.inputs import read_splits
from tests.support.writers import (
    HEADER,
    LOSSLESS_WRITERS,
    WRITERS,
    read_rows,
    save_class_directories,
    save_delimited,
    save_parquet,
    save_sheets,
)

ROWS = [("one, two", "a"), ("it's; three", "a"), ('say "four"', "b"), ("NA", "b")]
_CHARACTERS = st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from("\"',;\t\r\n\\ =<")
TEXTS = st.text(_CHARACTERS, max_size=30)
LABELS = TEXTS.map(lambda text: unicodedata.normalize("NFC", f"x{text}".strip()))


def write_and_read_rows(name, rows):
    with tempfile.TemporaryDirectory() as directory:
        WRITERS[name](path := Path(directory, name), rows)
        # Declared, because a label such as `x;a` would otherwise be rejected as two labels.
        split = read_split(path, ["text"], "label", declared_labels=[label for _, label in rows])
    return [(text, label) for (text,), label in zip(split.texts, split.labels, strict=True)]


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_is_readable_as_split_corpus_and_exclusion(tmp_path, name):
    WRITERS[name](path := tmp_path / name, ROWS)
    texts = [text for text, _ in ROWS]
    files = expand_patterns([str(path)], "")
    assert read_rows(path) == ROWS
    assert [record.values[0] for record in read_records(path, ["text"], "")] == texts
    assert [text for file in files for text in read_texts(file, ["text"])] == texts
    assert "one, two" in [
        cell for file in files for text in read_texts(file, ()) for cell in text.split("\t")
    ]


@pytest.mark.parametrize("name", LOSSLESS_WRITERS)
@settings(max_examples=30)
@given(rows=st.lists(st.tuples(TEXTS, LABELS), max_size=6))
def test_any_text_and_label_round_trip(name, rows):
    assert write_and_read_rows(name, [*ROWS, *rows]) == [*ROWS, *rows]


@given(st.lists(st.tuples(TEXTS, LABELS), max_size=6), st.sampled_from("\t\r\n"))
def test_text_round_trips_through_minimally_quoted_tsv(rows, separator):
    # A cell with both a tab and a line break can look like two rows with stray quotes.
    rows = [
        tuple(cell.replace("\t", "") if separator != "\t" else " ".join(cell.splitlines()) for cell in row)
        for row in rows
    ]
    assert write_and_read_rows("a.tsv", [*ROWS, *rows]) == [*ROWS, *rows]


@pytest.mark.parametrize("name", ["fasttext.txt", "directory"])
@given(
    rows=st.lists(st.tuples(TEXTS, st.text(st.characters(categories=["Lo", "Nd"]), max_size=9)), max_size=6)
)
def test_any_line_round_trips_through_formats_without_quoting(name, rows):
    rows = [(" ".join(f"x{text}".split()), unicodedata.normalize("NFC", f"x{label}")) for text, label in rows]
    assert sorted(write_and_read_rows(name, [*ROWS, *rows])) == sorted([*ROWS, *rows])


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv.zst", "a.xlsx"])
@given(texts=st.lists(TEXTS | st.just("<r><t>a</t></r>"), max_size=6))
def test_written_rows_round_trip(name, texts):
    rows = [(f"x{text}" if "csv" in name else text, "a") for text in ["first", *texts]]
    with tempfile.TemporaryDirectory() as directory:
        write_rows(path := Path(directory, name), [dict(zip(HEADER, row, strict=True)) for row in rows])
        assert read_rows(path) == rows


@given(
    st.lists(st.dictionaries(TEXTS, TEXTS | st.floats(allow_nan=False) | st.none()), max_size=4),
    st.integers(1, 9),
)
def test_json_is_parsed_across_any_block_boundary(rows, block_size):
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "read_blocks", lambda path: streams.read_blocks(path, block_size))
        (path := Path(directory, "a.json")).write_text(json.dumps(rows, indent=block_size % 2 or None))
        assert list(json_files.read_objects(path)) == list(enumerate(rows, start=1))


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "text,label\nplain,a\n'one, two',b\n", ["plain", "one, two"]),
        ("a.csv", "text,label\nplain,a\n'it''s',b\n", ["plain", "it's"]),
        ("a.csv", "text,label\n'Tis fine,a\nthe boys',b\n", ["'Tis fine", "the boys'"]),
        ("a.csv", "text,label\n'Alien',a\nplain,b\n", ["'Alien'", "plain"]),
        ("a.csv", "sep=;\ntext;label\none,a;a\ntwo;b\n", ["one,a", "two"]),
        ("a.csv", "text,label\none,a\n\ufeffText,Label\ntwo,b\n", ["one", "two"]),
        ("a.csv", "__label__a one, two\n__label__b three\n", ["one, two", "three"]),
        ("a.tsv", 'text\tlabel\n"open\ta\nclose"\tb\n', ['"open', 'close"']),
        ("a.tsv", 'text\tlabel\n"Hi"\ta\n"Hi" he said\tb\n', ['"Hi"', '"Hi" he said']),
        ("a.tsv", 'label\ttext\na\t"one\n\ntwo"\nb\t"a\tb"\n', ["one\n\ntwo", "a\tb"]),
        ("a.tsv", "'text'\t'label'\n'one'\t'a'\n'it''s'\t'b'\n", ["one", "it's"]),
        ("a.tsv", 'text\tlabel\n"one, two"\ta\nthree\tb\n', ["one, two", "three"]),
        ("a.tsv", 'text\tlabel\n"one, two"\ta\nthree, four\tb\n', ['"one, two"', "three, four"]),
        ("a.txt", "one __label__a\n\n__label__b\ttwo\n", ["one", "two"]),
        ("a.json", '[{"text": "one", "label": ["a"]}]\n[{"text": "two", "label": "b"},]', ["one", "two"]),
        (
            "a.json",
            '{\n "text": "one",\n "label": "a"\n}\n\ufeff{"text": "two", "label": "b"}',
            ["one", "two"],
        ),
    ],
)
def test_quoting_and_layout_variants_are_parsed(tmp_path, name, content, texts):
    (tmp_path / name).write_text(content, encoding="utf-8")
    assert read_rows(tmp_path / name) == list(zip(texts, "ab", strict=True))


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quote", "\"'")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_file_with_no_header_is_read_in_any_dialect(tmp_path, delimiter, quote, quoting):
    rows = [*ROWS, ("two\nlines", "a")]
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file, delimiter=delimiter, quotechar=quote, quoting=quoting).writerows(rows)
    assert read_rows(tmp_path / "a.csv", ["0"], "1") == rows


PROSE = {
    "apostrophes": ["they call it 'fresh', 'local' food", "it's fine; we'd go back", "a 'quiet' room"],
    "one comma in each text": ["cold, wet day", "fine, thanks", "small, clean room"],
    "quotations": ['he said "no", then "yes", and left', "rock 'n' roll, 'live', on stage", "plain"],
    "semicolons": ["first; second; third", "the '80s; the '90s", "one, two"],
}


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("style", PROSE)
def test_punctuation_in_prose_does_not_determine_the_delimiter(tmp_path, style, delimiter):
    rows = [(f"{text} {index}", "ab"[index % 2]) for index, text in enumerate(PROSE[style] * 4)]
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert read_rows(tmp_path / "a.csv", ["0"], "1") == rows


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "texts",
    [
        ["The board met on Monday, and voted.", 'She said "no, thanks" and left.', "A plain sentence."],
        ['The "Model X" (2019), reviewed.', "Prices rose 3.5% in May.", 'Rated "good", "fair", or "poor".'],
        ["It's the author's second book.", 'The "Model X" (2019), reviewed.', "A plain sentence."],
    ],
)
def test_single_quoting_is_detected_in_prose_with_quotations(tmp_path, texts, delimiter):
    rows = list(zip(texts, "aba", strict=True))
    save_delimited(path := tmp_path / "a.csv", rows, delimiter=delimiter, quotechar="'")
    assert read_rows(path) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.json",
            '[\n{"text": "a", "label": "b"},\n{"text": "a", "label": ""}]',
            "line 3, item 2: the label is",
        ),
        ("a.json", '[{"text": "a", "label": "b"}, {"text": "a"}]', "line 1, item 2 has no column 'label'"),
        ("a.json", '[\n{"text": "a", "label": "b"}\n{"text": "a"}]', "line 3: not valid JSON .a comma"),
        ("a.json", '[\n{"text": "a", "label": "b"},\n', "not valid JSON"),
        ("a.json", '[["a", "b"]]', "line 1: not a JSON object"),
        ("a.json", b'[\n\n{"text": "caf\xe9"}]', "line 3: not UTF-8"),
        (
            "a.jsonl",
            '{"Text": "a", "TEXT": "b", "label": "c"}',
            "two columns named 'text', among 'Text', 'TEXT'",
        ),
        ("a.txt", "__label__a one\n__label__b two\nthree\n", "line 3: the label is missing"),
        ("a.txt", "__label__a __label__b one\n", "line 1: the label holds several"),
        ("a.csv", "apple,a\ntext,label\nzoo,a\n", "rows of data above its header, line 2"),
        ("a.csv", "text,label\none,a\ntwo,#N/A\n", "line 3: the label is a spreadsheet's error"),
        ("a.csv", "text,label\none,1\ntwo,1\nTotal,2\n", "line 4 looks like a row of totals"),
        ("a.csv", "id,text,label\n1,one,1\n2,two,1\nTotal,,2\n", "line 4 looks like a row of totals"),
        ("a.csv", "text,label\n,stars\none,1\ntwo,2\n", "line 2 looks like a row of units"),
        ("a.txt", "", "empty"),
        ("a.csv", "text,label\none,1\ntwo,NA\nthree,0\n", "line 3: the label is missing"),
        ("a.tsv", '"text"\t"label"\n"say \\"hi\\" now"\t"a"\n', "line 2: .* Close the quote"),
        ("a.csv", "Survey\nsentence;class\none;a\n", "it has 'sentence', 'class'"),
        ("a.xlsx", "text,label\n", "Save it again as .xlsx"),
        ("a.parquet", "text,label\n", "Cannot read"),
        ("a.csv.zst", "text,label\n", "Cannot read"),
    ],
)
def test_error_reports_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message) as raised:
        read_rows(tmp_path / name)
    assert name in str(raised.value)


@pytest.mark.parametrize("suffix", ["zst", "bz2", "xz"])
def test_a_truncated_archive_is_an_error(tmp_path, suffix):
    save_delimited(path := tmp_path / f"a.csv.{suffix}", ROWS)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(UserError, match="complete"):
        read_rows(path)


def test_a_workbook_is_read_from_the_one_sheet_with_the_columns(tmp_path):
    table = [["Survey"], [], [None, " Text", "LABEL"], [None, 2024, 1.0, "a note"], [], [None, "two", 0]]
    save_sheets(path := tmp_path / "a.xlsx", notes=[["About"]], rows=table, header_only=[HEADER])
    assert read_rows(path) == [("2024", "1"), ("two", "0")]
    save_sheets(path, train=table, test=table)
    with pytest.raises(UserError, match="sheets 'train' and 'test'"):
        read_rows(path)
    save_sheets(path, rows=[HEADER, ROWS[0], ["unlabelled"]])
    with pytest.raises(UserError, match="row 3: the label is empty"):
        read_rows(path)


def test_a_formula_is_read_as_its_saved_result(tmp_path):
    import xlsxwriter

    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, HEADER)
        sheet.write_row(2, 0, ["one"])
        sheet.write_formula(2, 1, '=LOWER("A")', value="a")
    assert read_rows(path) == [("one", "a")]
    openpyxl.load_workbook(path).save(path)  # which drops the results
    with pytest.raises(UserError, match=r"row 3: '=LOWER.* no saved result"):
        read_rows(path)


def test_a_directory_skips_hidden_files_and_rejects_a_text_with_no_label(tmp_path):
    save_class_directories(tmp_path, ROWS)
    (tmp_path / "a" / ".DS_Store").write_bytes(b"\0")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert read_rows(tmp_path) == ROWS
    (tmp_path / "stray.txt").write_text("five")
    with pytest.raises(UserError, match=r"stray\.txt has no label"):
        read_rows(tmp_path)


@pytest.mark.parametrize(
    ("train", "dev", "test", "labels"),
    [
        ([-1, 1], [-1.0, 1.0], ["-1.0", "+1"], ["-1", "1"]),
        ([0.5, 1], [0.5, 1.0], ["0.5", "1.0"], ["0.5", "1"]),
        ([False, True], [False, True], ["FALSE", "True"], ["false", "true"]),
        (["250.0", "V10"], ["250.0", "V10"], ["250.0", " V10 "], ["250.0", "V10"]),
    ],
)
def test_labels_match_across_splits_and_formats(tmp_path, train, dev, test, labels):
    paths = {"train": tmp_path / "a.json", "dev": tmp_path / "a.xlsx", "test": tmp_path / "a.csv"}
    for path, split_labels in zip(paths.values(), (train, dev, test), strict=True):
        WRITERS[path.name](path, list(zip("xy", split_labels, strict=True)))
    task = make_task(
        *read_splits(TaskConfig(**{name: str(path) for name, path in paths.items()})).values(), None
    )
    assert task.train.labels == task.dev.labels == task.test.labels == labels


def test_parquet_reads_label_lists_and_reports_a_missing_value(tmp_path):
    save_parquet(path := tmp_path / "a.parquet", [("one", ["a", "b"]), ("two", [])])
    assert read_rows(path, ["text"], "label", "multilabel") == [("one", ("a", "b")), ("two", ())]
    save_parquet(path, [*ROWS, ("five", None)])
    with pytest.raises(UserError, match="row 5: 'label' has no value"):
        read_rows(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'Text,,Annotation\nid,text,label\n1,"x, y",a\n'),
        ("a.txt", 'Survey\ntext,label\n"x, y",a\n'),
        ("a.csv", 'label, text\na, "x, y"\n'),
    ],
)
def test_table_with_irregular_header_is_readable_as_corpus_and_exclusion(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert list(read_texts(tmp_path / name, ["text"])) == ["x, y"]
    assert "x, y" in read_texts(tmp_path / name, ())


def test_a_row_of_data_is_not_detected_as_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("id,type,body\n1,text,Hello\n2,image,Bye\n")
    with pytest.raises(UserError, match="no column 'text'; it has 'id', 'type', 'body'"):
        list(read_texts(tmp_path / "a.csv", ["text"]))


def test_parquet_tokens_are_joined_and_timestamps_are_not_read_as_text(tmp_path):
    table = pyarrow.table({"tokens": [["x", "y"]], "time": pyarrow.array([1], pyarrow.timestamp("ns"))})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert list(read_texts(tmp_path / "a.parquet", ())) == ["x y"]
