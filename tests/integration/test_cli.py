"""The commands, and their messages for invalid input."""

import csv
import json
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import lit_adapt
from lit_adapt.cli import main
from lit_adapt.pipeline import example
from lit_adapt.report.render import render_markdown
from tests.conftest import ROOT
from tests.support.factories import make_model, make_rows, read_jsonl, save_model, write_jsonl


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def replace_weights_with_text():
    Path("model/model.safetensors").unlink()
    Path("model/pytorch_model.bin").write_text("version 1 of a large-file pointer")


INVALID_INPUTS = {
    "missing file": (None, "task.train=nope.csv", "there is no file nope.csv"),
    "empty glob": (None, "domain.files=corpus/*.txt", "no file matches corpus/*.txt"),
    "missing column": (None, "task.label=topic", "no column 'topic'; it has 'text', 'label'"),
    "empty file": (lambda: Path("invalid.csv").touch(), "task.train=invalid.csv", "invalid.csv is empty"),
    "empty corpus": (
        lambda: Path("invalid.txt").write_text("\n \n"),
        "domain.files=invalid.txt",
        "invalid.txt is empty",
    ),
    "one class": (
        lambda: write_jsonl(Path("train.jsonl"), make_rows(30, 1)[::3]),
        "seeds=[0]",
        "only one class",
    ),
    "unseen label": (
        lambda: write_jsonl(Path("dev.jsonl"), [{"text": "a", "label": "art"}]),
        "seeds=[0]",
        "dev.jsonl, line 1: label 'art' never occurs in train.jsonl",
    ),
    "unknown key": (None, "steps.finetune.learning_rate=1", "Unknown setting steps.finetune.learning_rate"),
    "unknown arm": (None, "arms=[base,tpat]", "Did you mean tapt?"),
    "arm without text": (None, "arms=[base,curated]", "Set task.unlabelled="),
    "all text leaks": (None, "domain.files=test.jsonl", "no text left"),
    "unknown hub model": (None, "model=nobody/nothing", "Unknown model nobody/nothing"),
    "unknown directory": (None, "model=./no/such/directory", "Unknown model ./no/such/directory"),
    "no masked-LM head": (
        lambda: save_model("invalid", "roberta", "cls"),
        "model=invalid",
        "no trained masked-LM head",
    ),
    "another model's objective": (None, "steps.dapt.objective=causal", "so its objective is masked"),
    "no documents": (None, "steps.dapt.objective=next_sentence", "needs several documents"),
    "negative lm_weight": (None, "steps.finetune.lm_weight=-1", "lm_weight must be at least 0"),
    "weight of no label": (None, "steps.finetune.class_weights.fod=2", "Did you mean food?"),
    "words to regress on": (None, "task.type=regression", "line 1: 'food' is not a number"),
    "encoder for seq2seq": (None, "task.type=seq2seq", "seq2seq needs an encoder-decoder"),
    "no tokenizer": (lambda: make_model("roberta").save_pretrained("invalid"), "model=invalid", "tokenizer"),
    "truncated weights": (
        lambda: os.truncate("model/model.safetensors", 999),
        "seeds=[0]",
        "Cannot load model",
    ),
    "weights not fetched": (replace_weights_with_text, "seeds=[0]", "Cannot load model"),
    "too few embeddings": (
        lambda: save_model("invalid", "roberta", vocab_size=50),
        "model=invalid",
        "50 embeddings",
    ),
    "no such home": (None, "task.train=~nobody-here/a.csv", "there is no file"),
    "user's own directory": (
        lambda: Path("models/base").mkdir(parents=True),
        "run_dir=.",
        "which no run wrote",
    ),
    "too long": (None, "steps.dapt.max_length=65", "takes at most 64 tokens"),
    "overwrites its model": (
        lambda: save_model("run/models/base/old", "bert"),
        "model=run/models/base/old",
        "overwrite",
    ),
    "run_dir is a file": (None, "run_dir=domain.txt", "is a file"),
}


@pytest.mark.parametrize(("prepare", "setting", "message"), INVALID_INPUTS.values(), ids=INVALID_INPUTS)
def test_invalid_input_exits_2_before_any_stage_and_changes_no_result(
    base_overrides, run_cli, prepare, setting, message
):
    assert run_cli("train", *base_overrides, "arms=[tfidf]")[0] == 0
    if prepare:
        prepare()
    previous_files = read_files("run") | read_files("runs/.cache/stages")
    status, _, error = run_cli("train", *base_overrides, "arms=[base,dapt]", setting)
    assert status == 2
    assert message in error
    assert "Traceback" not in error
    assert read_files("run") | read_files("runs/.cache/stages") == previous_files


def test_inspect_counts_rows_labels_and_overlap(project_directory, run_cli):
    write_jsonl(Path("test.jsonl"), make_rows(90, 1)[:4])
    status, output, _ = run_cli("inspect", "task.train=train.jsonl", "--json", "task.test=test.jsonl")
    summary = json.loads(output)
    assert (status, summary["train"]["rows"]) == (0, 90)
    assert summary["test"]["labels"] == {"food": 2, "space": 1, "sport": 1}
    assert summary["test"]["also_in"] == {"train": 4}
    assert "train: 90 rows" in run_cli("inspect", "task.train=train.jsonl", "domain.files=domain.txt")[1]


def test_plan_shows_what_is_cached_and_trains_nothing(base_overrides, run_cli):
    run_cli("train", *base_overrides, "arms=[tfidf]")
    previous_files = read_files("runs/.cache/stages")
    status, output, _ = run_cli("plan", *base_overrides, "arms=[tfidf,base]", "model=not/downloaded")
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert status == 0
    assert {"tfidf cached 90 rows", "finetune/seed-0 to run 3 updates, batch 16"} <= set(lines)
    assert read_files("runs/.cache/stages") == previous_files


@pytest.fixture
def classifier_directory(base_overrides):
    """An exported `tfidf` model of two labels, for which scikit-learn fits a single logit."""
    for name in ("train", "dev", "test"):
        write_jsonl(
            Path(f"{name}.jsonl"), [row for row in read_jsonl(f"{name}.jsonl") if row["label"] != "sport"]
        )
    return lit_adapt.train(None, [*base_overrides, "arms=[tfidf]"])["arms"]["tfidf"]["model"]


def test_predict_keeps_rows_order_and_columns(classifier_directory, run_cli):
    Path("new.csv").write_text("id,text,prediction\n01,moon orbit,x\nNA,,y\n-3,=soup+salt,z\n")
    status, output, _ = run_cli("predict", classifier_directory, "new.csv")
    rows = [json.loads(line) for line in output.splitlines()]
    assert status == 0
    assert [(row["id"], row["input_prediction"]) for row in rows] == [("01", "x"), ("NA", "y"), ("-3", "z")]
    assert [row["prediction"] for row in rows[::2]] == ["space", "food"]

    assert run_cli("predict", classifier_directory, "new.csv", "-o", "out/new.csv")[0] == 0
    with open("out/new.csv", newline="") as file:
        last_row = list(csv.DictReader(file))[-1]
    assert (last_row["id"], last_row["text"], last_row["prediction"]) == ("-3", "'=soup+salt", "food")


def test_predict_keeps_columns_that_only_later_rows_have(classifier_directory, run_cli):
    write_jsonl(Path("new.jsonl"), [{"text": "moon"}, {"text": "soup", "tags": [1, 2]}])
    assert run_cli("predict", classifier_directory, "new.jsonl", "-o", "new.tsv")[0] == 0
    rows = [line.split("\t")[:3] for line in Path("new.tsv").read_text().splitlines()]
    assert rows == [["text", "tags", "prediction"], ["moon", "", "space"], ["soup", "[1, 2]", "food"]]


def test_predict_keeps_an_empty_text_and_one_that_looks_like_the_header(classifier_directory, run_cli):
    Path("new.csv").write_text('text\nmoon\n""\ntext\n-\n')
    assert run_cli("predict", classifier_directory, "new.csv", "-o", "out.csv")[0] == 0
    with open("out.csv", newline="") as file:
        assert [row["text"] for row in csv.DictReader(file)] == ["moon", "", "text", "-"]


def test_failed_predict_changes_no_file(classifier_directory, run_cli):
    Path("broken.jsonl").write_text('{"text": "moon"}\n{"text"\n')
    previous_files = read_files(".")
    assert run_cli("predict", classifier_directory, "test.jsonl", "-o", "./test.jsonl")[0] == 2
    assert run_cli("predict", classifier_directory, "broken.jsonl", "-o", "test.jsonl")[0] == 2
    assert run_cli("predict", "nowhere", "test.jsonl")[0] == 2
    assert read_files(".") == previous_files


def test_python_predict_checks_its_input(classifier_directory):
    model = lit_adapt.load(classifier_directory)
    assert model.predict([]) == []
    for texts in ("moon", [("a", "b")], [None]):
        with pytest.raises(lit_adapt.UserError):
            model.predict(texts)


def test_user_text_is_escaped_in_reports(base_overrides, run_cli):
    results = lit_adapt.train(None, [*base_overrides, "arms=[tfidf]"])
    results["failures"] = [{"stage": "tfidf", "error": "<b>|[a](b)\x1b[2J"}]
    assert r"\<b>\|\[a\](b)\\x1b\[2J" in render_markdown(results)
    write_jsonl(Path("escapes.jsonl"), [{"text": "a", "label": "[bold]\x1b[2J"}])
    assert r"[bold]\x1b[2J" in run_cli("inspect", "task.train=escapes.jsonl")[1].split("Rows per label")[1]


def test_quickstart_writes_example_files_and_compares_arms(project_directory, run_cli):
    settings = ["model=model", "steps.dapt.max_steps=1", "steps.finetune.max_steps=1"]
    status, output, _ = run_cli("train", "quickstart", *settings)
    results = json.loads(Path("runs/quickstart/results.json").read_text())
    assert status == 0
    assert [line.split()[:2] for line in output.strip().splitlines()[-3:]] == [
        ["base", "2"],
        ["dapt", "2"],
        ["tfidf", "1"],
    ]
    assert (results["task"]["rows"]["train"], len(results["task"]["labels"])) == (120, 6)
    assert results["task"]["repeats_of_train"] == 0
    assert results["corpora"]["dapt"]["texts"] > 1000
    assert results["arms"]["tfidf"]["mean"] > 0.3
    assert Path("runs/quickstart/data/train.csv").read_text().startswith("text,label\n")


def test_the_sample_data_is_the_same_in_every_process():
    code = "from lit_adapt.pipeline.example import _sample_data; print(ascii(_sample_data()))"
    process = run_python("-c", code, env=os.environ | {"PYTHONHASHSEED": "1"}, check=True)
    assert process.stdout.strip() == ascii(example._sample_data())


def test_a_cached_run_in_another_process_never_imports_torch(base_overrides):
    lit_adapt.train(None, [*base_overrides, "arms=[base,dapt]"])
    process = run_python("-X", "importtime", ROOT / "train.py", *base_overrides, "arms=[base,dapt]")
    assert process.returncode == 0
    assert process.stdout.count("(reused)") == 3
    assert "torch" not in {line.split("|")[-1].strip() for line in process.stderr.splitlines()}


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_termination_is_a_failure_and_leaves_the_stage_unfinished(base_overrides, signal_number):
    command = [
        sys.executable,
        ROOT / "train.py",
        *base_overrides,
        "arms=[base]",
        "steps.finetune.max_steps=100000",
    ]
    with subprocess.Popen([*command, "steps.finetune.patience=9999"], stderr=subprocess.PIPE) as process:
        stderr_bytes = b""
        while b"train:" not in stderr_bytes and (chunk := process.stderr.read1()):
            stderr_bytes += chunk
        process.send_signal(signal_number)
        process.communicate()
    assert process.returncode == 128 + signal_number
    assert not list(Path("runs/.cache").rglob("manifest.json"))


def test_select_py_does_not_shadow_the_standard_module(tmp_path):
    # Loaded by path, since an interpreter that has `select` built in would never look at the file.
    code = (
        "import importlib.util as util, sys; sys.modules.pop('select', None); path = sys.path[:];"
        "spec = util.spec_from_file_location('select', 'select.py');"
        "sys.modules['select'] = module = util.module_from_spec(spec); spec.loader.exec_module(module);"
        "assert sys.modules['select'].select and sys.path == path"
    )
    for arguments in (
        ["-c", code],
        ["-c", "import select, subprocess, socket; select.select"],
        ["train.py", "--help"],
        ["-m", "pytest", "--version"],
        ["-m", "venv", "--without-pip", tmp_path / "venv"],
    ):
        process = run_python(*arguments, cwd=ROOT)
        assert process.returncode == 0, process.stderr
    assert "Selection needs" in run_python("select.py", cwd=ROOT).stderr


def test_version_is_the_installed_one(capsys):
    expected = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"lit-adapt {expected}\n"
    assert lit_adapt.__version__ == expected
