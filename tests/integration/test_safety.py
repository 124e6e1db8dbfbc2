"""Input limits are enforced, text is never evaluated, no file runs code, and no input is overwritten."""

import csv
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import torch

import lit_adapt
from lit_adapt import UserError
from lit_adapt.config.loader import load_config
from lit_adapt.config.trust import TRUST_VARIABLE
from lit_adapt.data import tokenizing
from lit_adapt.formats import limits
from lit_adapt.formats.writing import write_rows
from lit_adapt.nn.pretrained import load_config as load_model_config
from lit_adapt.nn.pretrained import load_encoder
from lit_adapt.pipeline import store
from lit_adapt.training.checkpoints import find_checkpoint
from tests.support.factories import make_tokenizer, read_jsonl, write_jsonl
from tests.support.writers import HEADER, WRITERS, read_rows, save_sheets

FORMULAS = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", "{=A1}", "https://example.invalid"]


@pytest.mark.parametrize(
    "name", ["a.csv", "a.tsv", "a.json", "a.jsonl.xz", "a.parquet", "fasttext.txt", "directory"]
)
def test_a_record_has_a_limit(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_RECORD_CHARACTERS", 1000)
    WRITERS[name](tmp_path / name, [("x" * 900, "a")] * 5)
    assert len(read_rows(tmp_path / name)) == 5
    WRITERS[name](tmp_path / name, [("x", "a"), ("x" * 1001, "a")])
    with pytest.raises(UserError, match="limit of 1,000 characters"):
        read_rows(tmp_path / name)


@pytest.mark.parametrize("depth", [limits.MAX_NESTING_DEPTH, 10**6])
def test_json_nesting_has_a_limit(tmp_path, depth):
    rows = [
        f'{{"text": "a", "label": "b", "nested": {"[" * list_depth}{"]" * list_depth}}}\n'
        for list_depth in (limits.MAX_NESTING_DEPTH - 1, depth)
    ]
    (tmp_path / "a.jsonl").write_text("".join(rows))
    with pytest.raises(UserError, match="line 2: nested deeper"):
        read_rows(tmp_path / "a.jsonl")


def test_labels_and_workbooks_have_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LABELS", 2)
    save_sheets(path := tmp_path / "a.xlsx", rows=[HEADER, "xa", "yb", "zc"])
    with pytest.raises(UserError, match="3 different labels"):
        read_rows(path)
    monkeypatch.setattr(limits, "MAX_WORKBOOK_BYTES", path.stat().st_size)
    with pytest.raises(UserError, match="unpacks to over"):
        read_rows(path)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (
            "a0: &a0 [x]\n"
            + "".join(f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(60)),
            "expands to over",
        ),
        (
            "a0: &a0 {x: y}\n"
            + "".join(f"a{level + 1}: &a{level + 1} {{<<: [*a{level}, *a{level}]}}\n" for level in range(60)),
            "expands",
        ),
        ("arms: &loop [*loop]", "nested deeper"),
        ("arms: " + "[" * 101 + "]" * 101, "nested deeper"),
        ("a." * 200 + "a: b", "nested deeper"),
        ("#" * (limits.MAX_YAML_BYTES + 1), "over the limit"),
        ("task: {train: a.csv}\ntask: {test: b.csv}", "line 2: task is set twice"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=range(8),
)
def test_a_recipe_has_limits(tmp_path, recipe, message):
    (tmp_path / "a.yaml").write_text(recipe)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "a.yaml")


@pytest.mark.parametrize("scheme", ["bpe", "wordpiece"])
def test_a_long_text_is_tokenized_in_chunks_to_the_same_ids(monkeypatch, scheme):
    tokenizer = make_tokenizer(scheme)
    texts = ["the soup", "some old moon, near the orbit. " * 40, "salt"]
    monkeypatch.setattr(tokenizing, "_MAX_SEGMENT_CHARACTERS", 50)
    assert (
        tokenizing.tokenize_without_special_tokens(tokenizer, texts)
        == tokenizer(texts, add_special_tokens=False)["input_ids"]
    )


def test_interpolation_and_markup_are_not_evaluated_in_names_labels_or_reports(base_overrides, run_cli):
    prefix = "${oc.env:HOME}<b>\x1b[2J"
    for name in ("train", "dev", "test"):
        rows = read_jsonl(f"{name}.jsonl")
        write_jsonl(Path(f"{prefix}{name}.jsonl"), [row | {"label": prefix + row["label"]} for row in rows])
    file_overrides = [f"task.{name}={prefix}{name}.jsonl" for name in ("train", "dev", "test")]
    status, stdout, stderr = run_cli("train", *base_overrides, *file_overrides, "arms=[tfidf]")
    assert status == 0
    assert load_config("run/config.yaml").task.train == f"{prefix}train.jsonl"
    assert lit_adapt.load("run/models/tfidf").predict(["moon orbit"]) == [f"{prefix}space"]
    assert "\x1b" not in stdout + stderr + Path("run/report.md").read_text()
    status, _, stderr = run_cli("train", *base_overrides, file_overrides[0], "arms=[tfidf]")
    assert status == 2
    assert r"<b>\x1b[2Jspace" in stderr


def test_predictions_contain_no_formula(base_overrides, run_cli):
    lit_adapt.train(None, [*base_overrides, "arms=[tfidf]"])
    save_sheets(Path("new.xlsx"), rows=[["text", "=id"], *([text, 7] for text in FORMULAS if text[0] != "{")])
    for name in ("out.xlsx", "out.csv"):
        assert run_cli("predict", "run/models/tfidf", "new.xlsx", "-o", name)[0] == 0
    rows = list(openpyxl.load_workbook("out.xlsx").active.iter_rows())
    assert [(row[0].value, row[1].value) for row in rows[:3]] == [("text", "=id"), ("=1+1", 7), ("+cmd|x", 7)]
    assert not any(cell.data_type == "f" or cell.hyperlink for row in rows for cell in row)
    with open("out.csv", newline="") as file:
        assert not [cell for row in csv.reader(file) for cell in row if cell.strip()[0] in "=+-@"]


def test_a_text_too_long_for_a_workbook_is_rejected_not_truncated(tmp_path):
    with pytest.raises(UserError, match="Row 2 does not fit"):
        write_rows(tmp_path / "a.xlsx", [{"text": "a"}, {"text": "a" * 40_000}])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv.gz", "a.xlsx"])
def test_a_failed_write_preserves_the_previous_file(tmp_path, name):
    def generate_rows():
        yield {"text": "new"}
        raise OSError("No space left on device")

    (tmp_path / name).write_text("previous")
    with pytest.raises(OSError, match="No space"):
        write_rows(tmp_path / name, generate_rows())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]


def test_no_command_overwrites_an_input(base_overrides, run_cli):
    lit_adapt.train(None, [*base_overrides, "arms=[tfidf]"])
    Path("texts").mkdir()
    shutil.copy("domain.txt", "texts")
    shutil.copy("train.jsonl", "domains.json")
    Path("link.jsonl").symlink_to("train.jsonl")
    input_paths = [
        Path(name)
        for name in (
            "run/predictions/tfidf/seed-0.jsonl",
            "run/models/tfidf/lit_adapt.json",
            "test.jsonl",
            "train.jsonl",
            "link.jsonl",
            "domains.json",
        )
    ]

    def read_inputs():
        return {path: path.read_bytes() for path in [*input_paths, *Path("texts").iterdir()]}

    expected_contents = read_inputs()
    for command in (
        ["train", *base_overrides, "arms=[tfidf]", "task.test=run/predictions/tfidf/seed-0.jsonl"],
        ["predict", "run/models/tfidf", "test.jsonl", "-o", "run/models/tfidf/lit_adapt.json"],
        ["predict", "run/models/tfidf", "test.jsonl", "-o", "test.jsonl", "--overwrite"],
        ["predict", "run/models/tfidf", "texts", "-o", "texts/out.csv"],
        ["select", "task.train=train.jsonl", "domain.files=texts", "out=link.jsonl"],
        ["domains", "a=domains.json", "b=domain.txt", "run_dir=."],
    ):
        status, _, stderr = run_cli(*command)
        assert read_inputs() == expected_contents, command
        assert status == 2
        assert "overwrite" in stderr or "input" in stderr


class PicklePayload:
    def __reduce__(self):
        return Path.touch, (Path("executed").resolve(),)


def test_no_pickle_runs_from_a_model_or_a_stage(base_overrides):
    lit_adapt.train(None, [*base_overrides, "arms=[tfidf]"])
    np.save("run/models/tfidf/idf.npy", np.array([PicklePayload()]))
    with pytest.raises(UserError, match="damaged"):
        lit_adapt.load("run/models/tfidf")
    Path("model/model.safetensors").unlink()
    torch.save({"weight": PicklePayload()}, "model/pytorch_model.bin")
    with pytest.raises(UserError, match="pickle"):
        load_encoder("model")
    torch.save({"state_dict": PicklePayload()}, "update-000000001.ckpt")
    assert find_checkpoint(Path()) == (None, 0)
    assert not Path("executed").exists()
    pickle.loads(pickle.dumps(PicklePayload()))
    assert Path("executed").exists()


def test_remote_code_runs_only_when_trusted(project_directory, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(project_directory / "modules")
    )
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(
        json.dumps(config | {"model_type": "custom", "auto_map": {"AutoConfig": "custom.CustomConfig"}})
    )
    Path("model/custom.py").write_text(
        "import transformers\nopen('executed', 'w').close()\n"
        "class CustomConfig(transformers.RobertaConfig):\n    model_type = 'custom'\n"
    )
    with pytest.raises(UserError, match=TRUST_VARIABLE):
        load_model_config("model")
    assert not Path("executed").exists()
    monkeypatch.setenv(TRUST_VARIABLE, "1")
    assert load_model_config("model").model_type == "custom"
    assert Path("executed").exists()


def get_stage_names(results):
    return {Path(stage["dir"]).name for stage in results["stages"]}


def list_stored_stages():
    return {path.name for path in Path("runs/.cache/stages").iterdir() if path.is_dir()}


def test_pruning_retains_referenced_stages_by_default_and_never_breaks_an_export(base_overrides, run_cli):
    deleted_run = lit_adapt.train(None, [*base_overrides, "arms=[dapt]", "run_dir=deleted"])
    arms = ["tfidf", "tapt", "frozen", "word2vec"]
    retained_run = lit_adapt.train(
        None, [*base_overrides, f"arms=[{','.join(arms)}]", "steps.word2vec.min_count=1"]
    )
    expected_probabilities = [
        lit_adapt.load(f"run/models/{arm}").predict_proba(["moon orbit"]) for arm in arms
    ]
    stage_sizes = [
        float(line.split()[-3])
        for line in run_cli("cache")[1].splitlines()
        if line.split()[-1:] in (["run"], ["deleted"])
    ]
    assert len(stage_sizes) == len(list_stored_stages())
    assert stage_sizes == sorted(stage_sizes, reverse=True)

    shutil.rmtree("deleted")
    run_cli("cache", "--prune", "--older-than", "1")
    assert list_stored_stages() == get_stage_names(deleted_run) | get_stage_names(retained_run)
    run_cli("cache", "--prune")
    assert list_stored_stages() == get_stage_names(retained_run)
    assert run_cli("cache", "--prune", "../../run")[0] == 2
    run_cli("cache", "--prune", removed_name := min(list_stored_stages()))
    assert list_stored_stages() == get_stage_names(retained_run) - {removed_name}
    Path("runs/.cache/files/thesis.txt").touch()
    run_cli("cache", "--prune", "--all")
    assert not list_stored_stages()
    assert [path.name for path in Path("runs/.cache/files").iterdir()] == ["thesis.txt"]
    shutil.rmtree("model")
    np.testing.assert_equal(
        [lit_adapt.load(f"run/models/{arm}").predict_proba(["moon orbit"]) for arm in arms],
        expected_probabilities,
    )
    assert run_cli("report", "run")[0] == 0


def test_pruning_skips_the_stages_of_a_running_run(base_overrides, run_cli):
    from filelock import FileLock

    results = lit_adapt.train(None, [*base_overrides, "arms=[tfidf]"])
    last_stage_directory = Path(results["stages"][-1]["dir"])
    (last_stage_directory / "manifest.json").unlink()
    with FileLock(last_stage_directory.with_suffix(".lock")):
        assert store.is_stage_locked(last_stage_directory)
        assert run_cli("cache", "--prune", "--all")[0] == 0
    assert list_stored_stages() == get_stage_names(results)
