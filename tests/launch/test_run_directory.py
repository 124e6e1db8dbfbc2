"""A run directory is used by one command at a time, loses no file, and can be moved."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

import lit_adapt
from lit_adapt.errors import describe_storage_error
from lit_adapt.launch import ownership, train_command
from lit_adapt.launch.status import StageStatus
from lit_adapt.methods.classification import stages as classification_stages
from lit_adapt.storage.transaction import open_transaction
from tests.support.factories import make_rows, read_jsonl, write_jsonl
from tests.support.processes import run_until_killed


@pytest.fixture
def linear_overrides(base_overrides):
    """Settings with the fast linear arms `tfidf` and `second`."""
    return [*base_overrides, "steps.second.like=tfidf", "steps.second.c=[0.5]", "arms=[tfidf,second]"]


def read_outputs(directory="run"):
    """Return the content of each file in `directory`, except its record and its state directory."""
    paths = (path.relative_to(directory) for path in Path(directory).rglob("*") if path.is_file())
    return {
        str(path): Path(directory, path).read_bytes()
        for path in paths
        if path.parts[0] not in (".lit-adapt", "run-status.json")
    }


def list_stage_names():
    return sorted(path.name for path in Path("runs/.cache/stages").iterdir() if path.is_dir())


def write_other_task():
    rows = [row | {"label": row["label"].upper()} for row in make_rows(60, 9)]
    write_jsonl(Path("other.jsonl"), rows)
    return ["task.train=other.jsonl", "task.dev=null", "task.test=null"]


def test_a_failed_stage_does_not_remove_the_export_of_the_same_settings(base_overrides, run_cli, monkeypatch):
    def fail_to_save(*_, **__):
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))

    overrides = [*base_overrides, "arms=[tfidf,base]"]
    lit_adapt.train(None, overrides)
    previous_outputs = read_outputs()
    run_cli("cache", "--prune", "--all")
    monkeypatch.setattr(classification_stages, "run_finetuning", fail_to_save)
    exit_status, output, error = run_cli("train", *overrides)
    assert (exit_status, "Failed: finetune/seed-0" in output, "keeps its earlier results" in error) == (
        1,
        True,
        True,
    )
    assert read_outputs() == previous_outputs

    assert "models/base" in run_cli("train", *overrides, "steps.finetune.lr=1e-3")[2]
    (weights_path,) = Path("run/previous").glob("*/models/base/model.safetensors")
    assert weights_path.read_bytes() == previous_outputs["models/base/model.safetensors"]
    assert not Path("run/models/base").exists()


def test_added_and_edited_files_are_kept(linear_overrides, run_cli):
    lit_adapt.train(None, linear_overrides)
    added_names = [
        "models/tfidf/NOTES.txt",
        "models/tfidf/.git/HEAD",
        "tables/own.csv",
        "predictions/tfidf/seed-9.jsonl",
    ]
    archived_names = ["models/tfidf/README.md", "report.md", "models/strong/weights.bin"]
    for name in (*added_names, *archived_names):
        Path("run", name).parent.mkdir(exist_ok=True)
        Path("run", name).write_text(name)
    lit_adapt.train(None, linear_overrides)
    assert Path("run/models/tfidf/README.md").read_text() == "models/tfidf/README.md"

    new_overrides = ["task.metric=accuracy", "steps.strong.like=tfidf", "arms=[tfidf,second,strong]"]
    exit_status, _, error = run_cli("train", *linear_overrides, *new_overrides)
    assert (exit_status, "models/strong" in error, "models/tfidf/README.md" in error) == (0, True, True)
    assert [Path("run", name).read_text() for name in added_names] == added_names
    assert sorted(read_outputs("run/previous").values()) == sorted(map(str.encode, archived_names))
    assert lit_adapt.load("run/models/strong").predict(["moon orbit"]) == ["space"]


def test_another_tasks_results_are_archived_completely_and_logged(linear_overrides, run_cli):
    lit_adapt.train(None, linear_overrides)
    previous_outputs = read_outputs()
    exit_status, _, error = run_cli("train", *linear_overrides, *write_other_task(), "arms=[tfidf]")
    (archive_directory,) = Path("run/previous").iterdir()
    assert (exit_status, "models/second" in error, archive_directory.name in error) == (0, True, True)
    assert read_outputs(archive_directory) == previous_outputs
    assert [path.name for path in Path("run").glob("[mp]*ls/*")] == ["tfidf"]
    assert run_cli("report", archive_directory)[0] == 0


def test_an_export_that_is_the_runs_input_is_retained(base_overrides):
    lit_adapt.train(None, ["model=model", "domain.files=domain.txt", "steps.dapt.max_steps=1", "run_dir=run"])
    previous_outputs = read_outputs("run/models/dapt")
    lit_adapt.train(None, [*base_overrides, "model=run/models/dapt", "arms=[base]"])
    assert read_outputs("run/models/dapt") == previous_outputs


def test_a_moved_project_keeps_its_runs_and_updates_their_paths(
    linear_overrides, project_directory, run_cli, monkeypatch, tmp_path_factory
):
    lit_adapt.train(None, [*linear_overrides, "run_dir=results/one"])
    stage_names = list_stage_names()
    moved_directory = tmp_path_factory.mktemp("moved") / "project"
    monkeypatch.chdir(project_directory.rename(moved_directory))
    assert "Removed 0" in run_cli("cache", "--prune")[1]
    assert "4 of 4 finished" in run_cli("status", "results/one")[1]

    Path("archive/2020").mkdir(parents=True)
    run_dir = Path("results/one").rename("archive/2020/renamed")
    run_cli("cache", "--prune")
    assert list_stage_names() == stage_names
    assert "4 of 4 finished" in run_cli("status", run_dir)[1]
    assert f"saved in {moved_directory / run_dir}/models/" in run_cli("report", run_dir)[1]
    assert not any(str(project_directory).encode() in content for content in read_outputs(run_dir).values())
    results = json.loads((run_dir / "results.json").read_text())
    assert all(
        Path(path).exists() for arm in results["arms"].values() for path in arm["models"] + arm["predictions"]
    )

    results = lit_adapt.train(run_dir / "config.yaml")
    assert (results["run_dir"], all(stage["reused"] for stage in results["stages"])) == (
        str(moved_directory / run_dir),
        True,
    )
    assert not Path("results/one").exists()
    assert not (run_dir / "previous").exists()


def test_pruning_distinguishes_a_moved_run_from_a_deleted_one(linear_overrides, run_cli, tmp_path_factory):
    lit_adapt.train(None, linear_overrides)
    stage_names = list_stage_names()
    archive_directory = tmp_path_factory.mktemp("archive")
    Path("run").rename(archive_directory / "first")
    lit_adapt.train(None, [*linear_overrides, "arms=[tfidf]"])  # another run at the old path
    assert "run (moved)" in run_cli("cache", "--prune")[1]
    assert list_stage_names() == stage_names

    shutil.rmtree(archive_directory)
    run_cli("cache", "--prune")
    assert len(list_stage_names()) == len(stage_names) // 2
    shutil.rmtree("run")
    assert "run no longer exists" in run_cli("cache", "--prune")[2]
    assert list_stage_names() == []


def test_a_copy_does_not_replace_models_through_a_shared_link(linear_overrides, project_directory, run_cli):
    lit_adapt.train(None, linear_overrides)
    Path("run/models").symlink_to(Path("run/models").rename(project_directory / "storage"))
    assert run_cli("train", *linear_overrides, "steps.second.c=[0.2]")[0] == 0
    previous_outputs = read_outputs("storage")
    shutil.copytree("run", "copy", symlinks=True)
    exit_status, _, error = run_cli("train", "copy/config.yaml", "steps.second.c=[0.1]")
    assert (exit_status, "copy/models links to" in error, read_outputs("storage")) == (
        2,
        True,
        previous_outputs,
    )

    shutil.rmtree("run")
    assert run_cli("train", "copy/config.yaml")[0] == 0
    shutil.rmtree("storage")
    exit_status, _, error = run_cli("train", "copy/config.yaml")
    assert (exit_status, "storage, which does not exist" in error) == (2, True)


def test_a_model_adapted_on_another_corpus_is_archived(project_directory):
    overrides = ["model=model", "domain.files=domain.txt", "steps.dapt.max_steps=1", "run_dir=run"]
    lit_adapt.train(None, [*overrides, "steps.dapt.lr=1e-3"])
    lit_adapt.train(None, overrides)
    assert not Path("run/previous").exists()
    previous_outputs = read_outputs()
    Path("domain.txt").write_text(Path("domain.txt").read_text().replace("o", "a"))
    lit_adapt.train(None, overrides)
    (archive_directory,) = Path("run/previous").iterdir()
    assert read_outputs(archive_directory) == previous_outputs


def test_identical_archived_weights_are_stored_once(tmp_path):
    contents = [bytes([byte_value]) * 2**20 for byte_value in (1, 2, 1, 3)]
    for content in contents:
        with open_transaction(tmp_path) as transaction:
            transaction.archive(["weights"])
            (transaction.staging_directory / "weights").write_bytes(content)
            transaction.commit(["weights"])
    paths = sorted(tmp_path.glob("previous/*/weights"))
    assert [path.read_bytes() for path in paths] == contents[:3]
    assert len({path.stat().st_ino for path in paths}) == 2


def test_unchanged_results_reuse_their_report_unless_it_is_missing(linear_overrides, monkeypatch):
    for _ in range(2):  # the second marks its stages as reused
        lit_adapt.train(None, linear_overrides)
    previous_outputs = read_outputs()
    plotted_results = []
    monkeypatch.setattr(
        "lit_adapt.report.page.draw_plots", lambda results: plotted_results.append(results) or {}
    )
    lit_adapt.train(None, linear_overrides)
    assert (len(plotted_results), read_outputs()) == (0, previous_outputs)
    Path("run/tables/comparison.csv").unlink()
    lit_adapt.train(None, linear_overrides)
    assert (len(plotted_results), read_outputs()) == (1, previous_outputs)


def test_an_edited_run_dir_in_the_saved_settings_is_used(linear_overrides):
    lit_adapt.train(None, linear_overrides)
    path = Path("run/config.yaml")
    path.write_text(path.read_text().replace("run_dir: run\n", "run_dir: other\n"))
    assert lit_adapt.train(path)["run_dir"] == str(Path("other").resolve())


@pytest.mark.slow
def test_a_second_command_waits_and_each_prints_its_own_results(linear_overrides, run_cli, monkeypatch):
    command = [
        sys.executable,
        "-m",
        "lit_adapt",
        "train",
        *linear_overrides,
        *write_other_task(),
        "task.metric=accuracy",
    ]
    write_run = train_command.write_run
    train = lit_adapt.api.train
    second_command = {}

    def write_while_second_waits(*arguments):
        second_command["process"] = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        assert "Waiting for another command" in second_command["process"].stderr.readline()
        return write_run(*arguments)

    def train_until_second_ends(*arguments):
        results = train(*arguments)
        second_command["output"] = second_command["process"].communicate()[0]
        return results

    monkeypatch.setattr(train_command, "write_run", write_while_second_waits)
    monkeypatch.setattr(lit_adapt.api, "train", train_until_second_ends)
    exit_status, output, _ = run_cli("train", *linear_overrides)
    assert (exit_status, second_command["process"].returncode) == (0, 0)
    assert "macro_f1 on test" in output
    assert "accuracy on dev" in second_command["output"]
    assert len(list(Path("run/previous").glob("*/results.json"))) == 1


def test_train_and_submit_reject_each_others_directory(linear_overrides, run_cli, monkeypatch):
    lit_adapt.train(None, linear_overrides)
    with FileLock("run/.lit-adapt/owner.lock"):
        exit_status, _, error = run_cli("submit", *linear_overrides)
        assert (exit_status, "`lit-adapt train` is using" in error) == (2, True)
        assert "Removed 0" in run_cli("cache", "--prune", "--all")[1]
    record = json.loads(Path("run/run-status.json").read_text())
    Path("run/run-status.json").write_text(json.dumps(record | {"report": {"job": "7", "log": ""}}))
    monkeypatch.setattr(
        ownership, "get_run_status", lambda _: [StageStatus("report", "queued", "", "7", "", "")]
    )
    exit_status, _, error = run_cli("train", *linear_overrides, "task.metric=accuracy")
    assert (exit_status, "lit-adapt cancel" in error) == (2, True)


def test_a_full_disk_during_export_leaves_the_old_results_and_is_reported(
    linear_overrides, run_cli, monkeypatch
):
    def write_partial_copy(_, target):
        Path(target).write_text("part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    lit_adapt.train(None, linear_overrides)
    previous_outputs = read_outputs()
    monkeypatch.setattr(shutil, "copyfile", write_partial_copy)
    exit_status, _, error = run_cli("train", *linear_overrides, *write_other_task())
    assert (exit_status, "The disk is full" in error) == (2, True)
    assert read_outputs() == previous_outputs
    assert not Path("run/.lit-adapt/scratch").exists()
    assert "The disk is full" in describe_storage_error(OSError("11004 requested and 6112 written"))
    assert describe_storage_error(FileNotFoundError(errno.ENOENT, "No such file")) is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.slow
def test_a_kill_at_random_points_leaves_the_run_in_the_old_or_the_new_state(
    linear_overrides, run_cli, monkeypatch
):
    def restore_old_run():
        shutil.rmtree("run")
        shutil.copytree("old", "run")

    def read_state():
        outputs = read_outputs()
        assert {b"notes", b"edited"} <= set(outputs.values())
        assert previous_outputs["models/second/README.md"] in outputs.values()
        return {name: content for name, content in outputs.items() if not name.startswith("previous")}

    new_overrides = [*linear_overrides, "arms=[tfidf]", "task.test=null", "steps.tfidf.c=[0.1]"]
    lit_adapt.train(None, [*new_overrides, "run_dir=cached"])
    lit_adapt.train(None, linear_overrides)
    Path("run/models/tfidf/NOTES.txt").write_text("notes")
    Path("run/models/tfidf/README.md").write_text("edited")
    previous_outputs = read_outputs()
    shutil.copytree("run", "old")
    arguments = []
    with monkeypatch.context() as patch:
        patch.setattr(
            train_command, "write_run", lambda *call_arguments: arguments.extend(call_arguments) or {}
        )
        lit_adapt.train(None, new_overrides)
    train_command.write_run(*arguments)
    states = [previous_outputs, read_state()]
    observed_states = set()
    rng = random.Random(0)
    call_index = 0
    was_killed = True
    while was_killed:
        restore_old_run()
        call_index += rng.randint(1, 40)
        was_killed = run_until_killed(lambda: train_command.write_run(*arguments), call_index)
        assert run_cli("status", "run")[0] == 0
        observed_states.add(states.index(read_state()))
        assert not Path("run/.lit-adapt/scratch").exists()
    assert observed_states == {0, 1}


def test_a_fully_cached_run_succeeds_with_a_read_only_cache(linear_overrides, run_cli, monkeypatch):
    def deny_cache_access(function):
        def call_unless_writing(path, *arguments, **options):
            is_write = function.__name__ == "open" and arguments[0] not in ("r", "rb", os.O_RDONLY)
            if is_write and ".cache" in str(path):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return function(path, *arguments, **options)

        return call_unless_writing

    lit_adapt.train(None, linear_overrides)
    monkeypatch.setattr("io.open", deny_cache_access(open))
    with pytest.raises(OSError, match="Read-only"):
        Path("runs/.cache/probe").write_text("")
    exit_status, output, _ = run_cli("train", *linear_overrides, "run_dir=second")
    assert (exit_status, "macro_f1 on test" in output) == (0, True)


@pytest.mark.parametrize("is_pruned", [False, True])
@pytest.mark.parametrize("first_command", ["report", "train"])
def test_a_run_without_a_manifest_is_readable_and_retains_its_files(
    linear_overrides, run_cli, is_pruned, first_command
):
    lit_adapt.train(None, linear_overrides)
    shutil.rmtree("run/.lit-adapt")
    Path("run/error-analysis.html").unlink()
    record, results = (
        json.loads(Path("run", name).read_text()) for name in ("run-status.json", "results.json")
    )
    del record["run_dir"], results["run_dir_setting"]
    for key in ("repeats_of_dev", "seen_rows", "more_tests_seen", "train_digest"):
        del results["task"][key]
    for arm in results["arms"].values():
        del arm["deterministic"]
    Path("run/run-status.json").write_text(json.dumps(record))
    Path("run/results.json").write_text(json.dumps(results))
    for name in ("models/tfidf/NOTES.txt", "models/tfidf/README.md", "report.md"):
        Path("run", name).write_text(name)
    previous_outputs = read_outputs()
    Path("run").rename("renamed")

    assert "Removed 0" in run_cli("cache", "--prune")[1]
    assert "4 of 4 finished" in run_cli("status", "renamed")[1]
    if is_pruned:
        run_cli("cache", "--prune", "--all")
    if first_command == "report":
        assert run_cli("report", "renamed")[0] == 0
    assert run_cli("train", "renamed/config.yaml", "arms=[tfidf]", "steps.tfidf.c=[0.1]")[0] == 0
    # A table that `report` regenerates byte for byte is known to be unedited, and may then be replaced.
    expected = {content for name, content in previous_outputs.items() if not name.startswith("tables")}
    assert expected <= set(read_outputs("renamed").values())
    assert Path("renamed/models/tfidf/NOTES.txt").exists()
    assert [path.name for path in Path("renamed").glob("[mp]*[ln]s/*")] == ["tfidf", "tfidf"]


@pytest.mark.parametrize("command", ["predict", "select"])
def test_an_output_replaces_only_an_unedited_earlier_output(linear_overrides, run_cli, command):
    def write_output(name, *options):
        if command == "predict":
            return run_cli("predict", "run/models/tfidf", "test.jsonl", "-o", name, *options)
        overrides = ["task.train=test.jsonl", "domain.files=domain.txt", "method=bm25", "k=1"]
        return run_cli("select", *overrides, f"out={name}", *options)

    lit_adapt.train(None, linear_overrides)
    assert [write_output("out.jsonl")[0] for _ in range(2)] == [0, 0]
    write_jsonl(Path("out.jsonl"), read_jsonl("out.jsonl")[1:])
    for name in ("train.jsonl", "out.jsonl"):
        previous_content = Path(name).read_bytes()
        exit_status, _, error = write_output(name)
        assert (exit_status, "--overwrite" in error, Path(name).read_bytes()) == (2, True, previous_content)
        assert write_output(name, "--overwrite")[0] == 0
        assert Path(name).read_bytes() != previous_content


def test_domains_shares_a_directory_with_a_run_and_a_users_files(linear_overrides, run_cli):
    lit_adapt.train(None, linear_overrides)
    Path("run/overlap.svg").write_text("own overlap")
    Path("run/loss.svg").write_text("own loss")
    previous_outputs = read_outputs()
    assert run_cli("domains", "a=train.jsonl", "b=domain.txt", "model=[]", "run_dir=run")[0] == 0
    assert set(previous_outputs.values()) <= set(read_outputs().values())
    lit_adapt.train(None, linear_overrides)
    assert Path("run/domains.json").exists()
    assert list(read_outputs("run/previous").values()) == [b"own overlap"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "domain.files=a.txt", "domain.files=b.txt"],
        ["plan", "task.train=a.csv", "task.train=b.csv"],
        ["train", "seeds=0", "seeds=1"],
        ["select", "domain.exclude=a.txt", "domain.exclude=b.txt"],
        ["domains", "a=domain.txt", "model=a", "model=b"],
    ],
)
def test_a_key_that_brace_expansion_repeats_is_rejected(project_directory, run_cli, arguments):
    exit_status, _, error = run_cli(*arguments)
    assert (exit_status, f"{arguments[-1].partition('=')[0]} is repeated" in error) == (2, True)
