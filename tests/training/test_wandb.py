"""What the real W&B client writes offline."""

import json
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import lit_adapt
from lit_adapt.methods.classification.config import FinetuneStep
from lit_adapt.training.loggers.history import read_metrics
from lit_adapt.training.loggers.run_config import format_model_name, select_loggable_values
from lit_adapt.training.module import BaseModule
from tests.integration.test_resume import PET_OVERRIDES
from tests.support.factories import TOPIC_WORDS

wandb = pytest.importorskip("wandb")
Record = pytest.importorskip("wandb.proto.wandb_internal_pb2").Record

_BLOCK_SIZE = 32_768
_HEADER = struct.Struct("<IHB")


def read_records(path):
    content = path.read_bytes()
    offset = 7
    record_bytes = b""
    while offset < len(content):
        if (remaining_byte_count := _BLOCK_SIZE - offset % _BLOCK_SIZE) < _HEADER.size:
            offset += remaining_byte_count
            continue
        _, length, chunk_type = _HEADER.unpack_from(content, offset)
        record_bytes += content[offset + _HEADER.size : (offset := offset + _HEADER.size + length)]
        if chunk_type in (1, 4):  # a full record, or its last chunk
            yield Record.FromString(record_bytes)
            record_bytes = b""


def read_runs():
    """Return each offline segment's run record, config and history, oldest first."""
    runs = []
    for path in sorted(
        Path("run/wandb").glob("offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime
    ):
        records = list(read_records(path))
        run = next(record.run for record in records if record.HasField("run"))
        history = [
            {
                item.key or ".".join(item.nested_key): json.loads(item.value_json)
                for item in record.history.item
            }
            for record in records
            if record.HasField("history")
        ]
        runs.append((run, {item.key: json.loads(item.value_json) for item in run.config.update}, history))
    return runs


@pytest.fixture
def settings(base_overrides):
    yield [*base_overrides, "wandb.project=demo", "steps.finetune.max_steps=25"]
    wandb.teardown()


def test_a_model_directory_is_logged_without_its_path(settings):
    directory = Path("private-client/encoder")
    shutil.copytree("model", directory)
    lit_adapt.train(None, [*settings, "arms=[base]", f"model={directory.resolve()}"])
    assert read_runs()[0][1]["base_model"] == format_model_name(str(directory)) == "encoder"
    assert not any(b"private-client" in path.read_bytes() for path in Path("run/wandb").rglob("*.wandb"))
    assert format_model_name("FacebookAI/roberta-base") == "FacebookAI/roberta-base"


@pytest.mark.slow
def test_each_member_has_a_run(settings):
    lit_adapt.train(None, [*settings, *PET_OVERRIDES])
    run_names = {
        run.display_name for run, _, history in read_runs() if any("loss" in str(row) for row in history)
    }
    assert run_names == {"pet/seed-0 member 1", "pet/seed-0 member 2", "pet/seed-0"}


def test_each_stage_and_seed_has_a_run_and_the_comparison_a_table(settings):
    settings += ["arms=[dapt,tfidf]", "seeds=[0,1]"]
    results = lit_adapt.train(None, settings)
    lit_adapt.train(None, settings)  # cached, so it logs nothing more
    runs = read_runs()
    assert [(run.display_name, run.job_type) for run, _, _ in runs] == [
        ("dapt", "dapt"),
        ("dapt+finetune/seed-0", "finetune"),
        ("dapt+finetune/seed-1", "finetune"),
        ("tfidf", "tfidf"),
        ("comparison", "comparison"),
    ]
    assert {(run.project, run.run_group) for run, _, _ in runs} == {("demo", "run")}
    assert len({run.run_id for run, _, _ in runs}) == 5
    _, config, history = runs[2]
    assert (config["seed"], config["settings"]["lr"]) == (1, 1e-4)
    assert {"train_loss", "lr", "tokens_per_second", "val_macro_f1", "dev_score"} <= set().union(*history)
    assert runs[0][2][-1]["loss_after"] == results["stages"][1]["loss_after"]
    (table,) = (
        json.loads(path.read_text()) for path in Path("run/wandb").glob("offline-run-*/files/**/*.table.json")
    )
    assert [row[:3] for row in table["data"]] == [
        [name, len(arm["seeds"]), arm["mean"]] for name, arm in results["arms"].items()
    ]

    files = [
        path
        for path in Path("run/wandb").glob("offline-run-*/**/*")
        if path.is_file() and "logs" not in path.parts
    ]
    logged_bytes = b"".join(path.read_bytes() for path in files)
    assert not [
        word for word in ("sport", "train.jsonl", *TOPIC_WORDS["space"][3:]) if word.encode() in logged_bytes
    ]
    assert not [path for path in files if path.suffix in (".safetensors", ".ckpt")]


def test_the_id_and_step_axis_survive_an_interruption(settings, run_cli, monkeypatch):
    original_training_step = BaseModule.training_step

    def raise_signal_in_step(self, *arguments):
        if self.global_step == 14:
            signal.raise_signal(signal.SIGTERM)
        return original_training_step(self, *arguments)

    monkeypatch.setattr(BaseModule, "training_step", raise_signal_in_step)
    assert [run_cli("train", *settings, "arms=[base]")[0] for _ in range(2)] == [128 + signal.SIGTERM, 0]
    first_run, second_run, _ = read_runs()
    assert first_run[0].run_id == second_run[0].run_id
    assert second_run[0].resume  # so that `wandb sync` appends it to the first
    steps = [
        [row["trainer/global_step"] for row in run[2] if "train_loss" in row]
        for run in (first_run, second_run)
    ]
    assert steps == [[1, 10], [20, 25]]


@pytest.mark.parametrize("failing_function", ["wandb.init", "wandb.Run.log"])
def test_a_wandb_failure_does_not_stop_training(settings, run_cli, monkeypatch, failing_function):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(failing_function, raise_connection_error)
    status, _, error = run_cli("train", *settings, "arms=[base]")
    (directory,) = Path("runs/.cache/stages").glob("finetune-*/")
    assert status == 0
    assert "metrics go to disk only: no route" in error
    assert [row["update"] for row in read_metrics(directory) if "train_loss" in row] == [1, 10, 20, 25]


def test_with_no_login_training_logs_offline_and_submit_fails(settings, run_cli, monkeypatch):
    monkeypatch.setattr(wandb, "login", lambda **_: False)
    settings += ["wandb.mode=online", "arms=[tfidf]"]
    status, _, error = run_cli("submit", *settings)
    assert (status, "wandb login" in error) == (2, True)
    assert "W&B is logging offline" in run_cli("train", *settings)[2]
    assert len(read_runs()) == 2


@pytest.mark.parametrize(("command", "run_count"), [("offline", 2), ("disabled", 0)])
@pytest.mark.slow
def test_the_mode_in_wandbs_settings_is_respected(settings, run_cli, monkeypatch, command, run_count):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(Path("wandb-config").resolve()))
    Path("wandb").mkdir()
    subprocess.run([sys.executable, "-m", "wandb", command], check=True)
    wandb.teardown()  # discards the loaded settings
    logins = []
    init = wandb.init
    monkeypatch.setattr(wandb, "login", lambda **_: logins.append(True))
    monkeypatch.setattr(
        wandb, "init", lambda **options: init(**options) if options["mode"] == command else None
    )
    status, _, error = run_cli("train", *settings, "arms=[tfidf]")
    assert (status, logins, len(read_runs())) == (0, [], run_count)
    assert "W&B failed" not in error


@pytest.mark.parametrize(
    ("setting", "message"), [("wandb.project=team/demo", "wandb.entity"), (f"wandb.group={'g' * 129}", "128")]
)
def test_a_name_that_is_invalid_in_wandb_is_rejected_before_training(
    base_overrides, run_cli, setting, message
):
    status, _, error = run_cli("train", *base_overrides, setting)
    assert (status, message in error) == (2, True)


def test_a_long_run_dir_gives_a_group_within_the_limit(settings):
    lit_adapt.train(None, [*settings, "arms=[tfidf]", f"run_dir={'r' * 200}"])
    Path("r" * 200).rename("run")
    (group,) = {run.run_group for run, _, _ in read_runs()}
    assert len(group) == 128


def test_only_numbers_and_option_names_are_logged():
    step = FinetuneStep(lr=0.5, class_weights={"secret": 2.0})
    arguments = {"seed": 1, "metric": "accuracy", "strengths": [0.1], "settings": step}
    config = select_loggable_values(arguments | {"new": "secret", "list": ["secret"], "map": {"secret": 1}})
    assert "secret" not in json.dumps(config)
    assert list(config) == list(arguments)
    assert (config["settings"]["lr"], config["settings"]["schedule"]) == (0.5, "linear")


def test_without_wandb_training_continues_and_submit_names_the_package(base_overrides, run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    settings = [*base_overrides, "arms=[tfidf]", "wandb.project=demo"]
    for command, expected_status in (("submit", 2), ("train", 0)):
        status, _, error = run_cli(command, *settings)
        assert (status, "pip install wandb" in error) == (expected_status, True)


@pytest.mark.slow
def test_workers_with_data_loader_processes_log_their_own_runs(settings):
    parallel_overrides = ["trainer.parallel_stages=2", "trainer.num_workers=1", "steps.finetune.max_steps=3"]
    assert (
        lit_adapt.train(None, [*settings, *parallel_overrides, "arms=[base]", "seeds=[0,1]"])["failures"]
        == []
    )
    names = [run.display_name for run, _, history in read_runs() if "train_loss" in str(history)]
    assert sorted(names) == ["finetune/seed-0", "finetune/seed-1"]
