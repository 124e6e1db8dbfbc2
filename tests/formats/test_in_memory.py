"""DataFrames, `datasets` objects and lists of rows give the same settings and rows as files."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.feather
import pytest

from lit_adapt import UserError
from lit_adapt.config.domains import load_domains_config
from lit_adapt.config.loader import load_config
from lit_adapt.config.runs import load_runs
from lit_adapt.datasets.corpus import read_texts
from lit_adapt.formats.files import expand_pattern
from lit_adapt.formats.in_memory import open_as_path
from lit_adapt.pipeline.inputs import read_splits
from tests.support.writers import read_rows

datasets = pytest.importorskip("datasets")
pandas = pytest.importorskip("pandas")

TEXTS = ["NA", "two\nlines", "caf\u00e9 \u2028 \U0001f44d", "01"]
LABELS = ["pos", "neg", "neg", "pos"]
ROWS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
EXPECTED_ROWS = list(zip(TEXTS, LABELS, strict=True))


@dataclasses.dataclass
class Example:
    text: str
    label: str


def make_dataset():
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["pos", "neg"])
    )
    return datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1, 1, 0]}, features)


DATA_FACTORIES = {
    "rows": lambda: ROWS,
    "dataclasses": lambda: [Example(**row) for row in ROWS],
    "named tuples": lambda: list(pandas.DataFrame(ROWS).itertuples()),
    "columns": lambda: {"text": TEXTS, "label": np.array(LABELS)},
    "indexed columns": lambda: pandas.DataFrame(ROWS).to_dict(),
    "frame": lambda: pandas.DataFrame(ROWS, index=[7, 7, 3, 1]).astype({"label": "category"}),
    "frame with mixed column": lambda: pandas.DataFrame(ROWS).assign(
        extra=[object(), 1, pandas.NaT, b"\xff"]
    ),
    "frame with label index": lambda: pandas.DataFrame(ROWS).set_index("label"),
    "arrow table": lambda: pyarrow.Table.from_pylist(ROWS),
    "arrow stream": lambda: pyarrow.Table.from_pylist(ROWS).to_reader(3),
    "dataset": make_dataset,
    "formatted dataset": lambda: make_dataset().with_format("numpy", columns=["label"]),
    "reordered dataset": lambda: make_dataset().select([3, 2, 1, 0, 0]).select([3, 2, 1, 0]),
}


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_train_split(data, **settings):
    return read_splits(load_config({"task": {"train": data, **settings}}).task)["train"]


@pytest.mark.parametrize("name", DATA_FACTORIES)
def test_data_gives_the_split_that_its_file_gives(name):
    Path("train.json").write_text(json.dumps(ROWS))
    split = read_train_split(DATA_FACTORIES[name]())
    assert [(text, label) for (text,), label in zip(split.texts, split.labels, strict=True)] == EXPECTED_ROWS
    assert split.identity == read_train_split("train.json").identity


def test_copy_is_addressed_by_content_and_written_once():
    frame = pandas.DataFrame(ROWS)
    path = read_train_split(frame).path
    inode = path.stat().st_ino
    assert path.is_relative_to(Path("runs/.cache/in-memory").resolve())
    assert read_train_split(frame.copy()).path == path
    assert path.stat().st_ino == inode
    frame.loc[0, "text"] = "edited"
    assert read_train_split(frame).texts[0] == ("edited",)
    assert read_rows(path) == EXPECTED_ROWS


def test_every_data_setting_accepts_in_memory_data():
    frame = pandas.DataFrame(ROWS)
    config = load_config(
        {
            "cache_dir": "cache",
            "task": {"train": frame, "dev": ROWS, "test": make_dataset(), "unlabelled": frame.text},
            "task.more_tests": datasets.DatasetDict({"other.site": make_dataset()}),
            "domain": {"files": [frame, "a.txt", ROWS], "exclude": make_dataset()["text"]},
        }
    )
    task = config.task
    domain = config.domain
    assert domain.files.pop(1) == "a.txt"
    names = [task.train, task.dev, task.test, task.more_tests["other.site"]]
    for name in (*names, *task.unlabelled, *domain.files, *domain.exclude):
        assert Path(name).is_relative_to(Path("cache").resolve())
        assert list(read_texts(Path(name), ["text"])) == TEXTS


def test_runs_and_domains_accept_in_memory_data():
    runs = load_runs({"runs.a.task.train": ROWS, "runs.b.task.train": ROWS[::-1]})
    assert read_rows(Path(runs.configs["b"].task.train)) == EXPECTED_ROWS[::-1]
    settings, corpora = load_domains_config({"a": pandas.DataFrame(ROWS), "sample_texts": np.int64(5)})
    assert settings.sample_texts == 5
    assert list(read_texts(Path(corpora["a"][0]), ["text"])) == TEXTS


@pytest.mark.parametrize("convert", [list, np.array, lambda texts: pandas.Series(texts).values])
@pytest.mark.parametrize("template", ["review number {}.", "\u7b2c{}\u6761", "see http://example.invalid/{}"])
def test_list_of_texts_is_stored_in_the_text_column(convert, template):
    texts = [template.format(index) for index in range(12)]
    [name] = load_config({"task.unlabelled": convert(texts), "task.text": "body"}).task.unlabelled
    assert list(read_texts(Path(name), ["body"])) == texts


@pytest.mark.parametrize(
    "names",
    [
        ["my corpus", "other corpus"],
        [f"my files/part {index}.txt" for index in range(12)],
        [f"corpus/{index}" for index in range(12)],
        [f"corpus{index}" for index in range(12)],
        [f"my corpus {index}/*" for index in range(12)],
        [f"https://example.invalid/{index}?a=b" for index in range(12)],
    ],
)
def test_list_of_missing_paths_is_not_read_as_texts(names):
    assert load_config({"domain.files": names}).domain.files == names


def test_list_of_directories_in_data_dir_is_not_read_as_texts():
    names = [f"my corpus {index}" for index in range(12)]
    for name in names:
        Path("data", name).mkdir(parents=True)
    assert load_config({"domain.files": names, "data_dir": "data"}).domain.files == names


def test_blank_lines_in_a_list_of_texts_are_not_paths():
    [name] = load_config({"domain.files": ["a first text", "", "a second text", ""] * 5}).domain.files
    assert list(read_texts(Path(name), ["text"])) == ["a first text", "a second text"] * 5


def test_several_lists_of_texts_are_several_files():
    corpora = [[f"{noun} number {index}" for index in range(12)] for noun in ("review", "article")]
    names = load_config({"domain.files": corpora}).domain.files
    assert [list(read_texts(Path(name), ["text"])) for name in names] == corpora


@pytest.mark.parametrize(
    ("task_type", "values", "expected"),
    [
        ("classification", np.array([1.0, 0.0]), ["1", "0"]),
        ("classification", pandas.array([True, False]), ["true", "false"]),
        ("regression", pandas.array([0.1, 2], "Float32"), [0.1, 2]),
        ("regression", np.array([0.25, 2], np.float32), [0.25, 2]),
        ("multilabel", [np.array(["b", "a"]), {"c"}], [("a", "b"), ("c",)]),
    ],
)
def test_typed_label_columns_are_converted_for_the_task_type(task_type, values, expected):
    frame = pandas.DataFrame({"text": ["a", "b"], "label": values})
    assert read_train_split(frame, type=task_type).labels == expected


def test_class_label_names_of_token_tags_are_retained():
    tags = datasets.List(datasets.ClassLabel(names=["O", "B-per", "I-per"]))
    features = datasets.Features(tokens=datasets.List(datasets.Value("string")), ner_tags=tags)
    dataset = datasets.Dataset.from_dict(
        {"tokens": [["Ann", "Lee", "ran"]], "ner_tags": [[1, 2, 0]]}, features
    )
    [[span]] = read_train_split(dataset, type="ner").labels
    assert (span.start, span.end, span.label) == (0, 7, "per")


@pytest.mark.parametrize(
    ("make_data", "message"),
    [
        (
            lambda: [*ROWS, {"text": "a", "label": pandas.NA}],
            r"task\.train\.jsonl, line 5: 'label' has no value",
        ),
        (lambda: pandas.DataFrame([*ROWS, {"label": "a"}]), "line 5: 'text' has no value"),
        (lambda: pandas.DataFrame(ROWS).rename(columns={"text": "body"}), "no column 'text'; it has 'body'"),
        (lambda: pandas.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns of one name"),
        (lambda: pandas.DataFrame(ROWS)[:0], "empty"),
        (lambda: make_dataset().select([]), "empty"),
        (lambda: make_dataset().map(lambda _: {"label": -1}), "row 1: 'label' has no value"),
        (lambda: datasets.DatasetDict(train=make_dataset()), r"DatasetDict .* dataset\['train'\]"),
        (lambda: make_dataset().to_iterable_dataset(), "IterableDataset"),
        (lambda: EXPECTED_ROWS, r"row 1: \('NA', 'pos'\) has no column names"),
        (lambda: {"text": TEXTS, "label": LABELS[1:]}, "columns of equal length"),
        (lambda: [{"text": "\ud83d", "label": "a"}], "line 1: contains a lone surrogate"),
    ],
)
def test_invalid_data_is_rejected_with_its_cause(make_data, message):
    with pytest.raises(UserError, match=message):
        read_train_split(make_data())


@pytest.mark.parametrize(
    "key", ["task.train", "task", "task.type", "task.more_tests", "seeds", "debug", None]
)
@pytest.mark.parametrize("convert", [list, pandas.DataFrame, json.dumps])
def test_error_never_prints_a_complete_data_set(key, convert):
    data = convert([{"body": f"sentence number {index} " * 5} for index in range(1000)])
    with pytest.raises(UserError) as raised:
        read_splits(load_config({key: data} if key else data).task)
    assert len(str(raised.value)) < 1500


def test_numpy_values_give_the_same_settings_as_python_values():
    expected = {
        "seeds": [0, 1],
        "debug": True,
        "task": {"shots": 4, "labels": ["a", "b"], "train": "a.csv"},
        "steps.finetune": {"lr": 3e-5, "class_weights": {"a": 2}},
    }
    actual = {
        "seeds": np.arange(2),
        "debug": np.True_,
        "task": {"shots": np.int64(4), "labels": pandas.Series([*"aba"]).unique(), "train": np.str_("a.csv")},
        "steps.finetune": {"lr": np.float32(3e-5), "class_weights": {np.str_("a"): np.int8(2)}},
    }
    assert load_config(actual) == load_config(None, expected)


def test_open_as_path_removes_its_temporary_file():
    with open_as_path(make_dataset(), "data") as path:
        assert read_rows(path) == EXPECTED_ROWS
    assert not path.exists()


def test_saved_dataset_is_read_from_its_listed_shards_in_order():
    make_dataset().select([0, 0, 0]).save_to_disk("saved", num_shards=3)  # the next save leaves these shards
    make_dataset().save_to_disk("saved", num_shards=2)
    datasets.load_from_disk("saved").map(lambda row: {"text": "cached"})
    assert len(list(Path("saved").glob("*.arrow"))) > 2
    assert read_rows(Path("saved")) == EXPECTED_ROWS
    assert [text for path in expand_pattern("saved") for text in read_texts(path, ["text"])] == TEXTS
    Path("saved/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match="lacks its shard"):
        read_rows(Path("saved"))


def test_saved_dataset_dict_needs_a_split_unless_it_is_a_corpus():
    datasets.DatasetDict(train=make_dataset(), test=make_dataset()).save_to_disk("saved")
    with pytest.raises(UserError, match="DatasetDict with the splits test, train"):
        read_rows(Path("saved"))
    assert read_rows(Path("saved/train")) == EXPECTED_ROWS
    assert [text for path in expand_pattern("saved") for text in read_texts(path, ["text"])] == 2 * TEXTS


@pytest.mark.parametrize("name", ["a.feather", "a.arrow"])
def test_arrow_file_is_read_and_a_truncated_one_is_rejected(name):
    pyarrow.feather.write_feather(make_dataset().data.table, name, chunksize=3)
    path = Path(name)
    assert read_rows(path) == EXPECTED_ROWS
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="complete"):
        read_rows(path)
