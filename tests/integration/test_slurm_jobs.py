"""End-to-end runs on a real two-node SLURM cluster."""

import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

import lit_adapt
from lit_adapt.launch.run_record import get_owner_tag
from lit_adapt.launch.slurm import scheduler
from lit_adapt.launch.status import get_run_status
from tests.conftest import ROOT
from tests.integration.test_ranks import assert_same_training
from tests.integration.test_resume import PET_OVERRIDES, list_checkpoints, read_training_results
from tests.launch.test_slurm import SPECIAL_CHARACTER_NAME, get_stage_states, needs_slurm
from tests.support import processes
from tests.support.factories import make_model, read_jsonl

pytestmark = needs_slurm


wait_until = partial(processes.wait_until, poll_interval=0.2)  # most conditions query the controller


def find_training_stage(run_dir="run"):
    statuses = get_run_status(Path(run_dir))
    return next((status for status in statuses if status.state == "running" and status.progress), None)


def list_project_workers():
    """Return the worker processes of the job that runs in this test's directory."""
    return [
        process
        for process in psutil.process_iter(["cwd", "cmdline"])
        if process.info["cwd"] == str(Path.cwd())
        and "lit_adapt.launch.stage_worker" in process.info["cmdline"]
    ]


def has_pending_signal(process):
    return int(re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1], 16) != 0


@pytest.fixture
def cluster(project_directory, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield
    tags = set(map(get_owner_tag, project_directory.iterdir()))  # another test file may have jobs too
    scheduler.cancel_jobs([job.id for job in scheduler.list_user_jobs().values() if job.comment in tags])


def test_a_job_that_reaches_its_time_limit_requeues_and_finishes_with_the_same_results(
    base_overrides, run_cli, cluster
):
    overrides = [*base_overrides, "arms=[base]", "seeds=[0,1]", "steps.finetune.max_steps=100"]
    lit_adapt.train(None, [*overrides, "run_dir=reference", "cache_dir=reference-cache"])
    overrides += [f"run_dir={SPECIAL_CHARACTER_NAME}", "trainer.parallel_stages=2", "slurm.cpus_per_task=2"]
    first_output = run_cli("submit", *overrides)[1]
    second_output = run_cli("submit", *overrides)[1]
    assert (first_output.count(": job "), second_output.count(": job ")) == (2, 0)

    # The stages are paused, so that the limit is reached however fast this machine is.
    running_stage = wait_until(lambda: find_training_stage(SPECIAL_CHARACTER_NAME))
    workers = list_project_workers()
    assert len(workers) == 2
    for worker in workers:
        worker.suspend()
    # The limit is now within slurm.warning_seconds, so the controller sends the warning at its next check.
    subprocess.run(["scontrol", "update", f"JobId={running_stage.job}", "TimeLimit=5"], check=True)
    wait_until(lambda: all(has_pending_signal(worker) for worker in workers))
    for worker in workers:
        worker.resume()
    wait_until(lambda: scheduler.list_user_jobs()[running_stage.job].state == "PENDING")
    subprocess.run(["scontrol", "update", f"JobId={running_stage.job}", "TimeLimit=60"], check=True)

    assert run_cli("submit", *overrides, "--wait")[0] == 0
    log = Path(running_stage.log).read_text()
    assert log.count("was requeued") == 1
    assert f"{running_stage.name}: Resuming from update" in log
    assert read_training_results(SPECIAL_CHARACTER_NAME) == read_training_results("reference")
    assert set(get_stage_states(SPECIAL_CHARACTER_NAME).values()) == {"finished"}
    assert "nothing is submitted" in run_cli("submit", *overrides)[1]
    assert not Path("hacked").exists()


def test_two_nodes_give_the_result_of_one_process(base_overrides, run_cli, cluster, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    make_model("roberta").save_pretrained("model")  # without dropout
    overrides = [*base_overrides, "arms=[base]"]
    expected = lit_adapt.train(None, [*overrides, "run_dir=reference", "cache_dir=reference-cache"])
    assert run_cli("submit", *overrides, "trainer.num_nodes=2", "slurm.partition=pair", "--wait")[0] == 0
    assert_same_training(json.loads(Path("run/results.json").read_text()), expected)
    job_description = subprocess.check_output(
        ["scontrol", "show", "job", get_run_status(Path("run"))[0].job], text=True
    )
    assert "NumNodes=2 " in job_description


def test_a_selection_and_pet_run_as_jobs_with_the_same_results(base_overrides, run_cli, cluster):
    overrides = [
        *base_overrides,
        *PET_OVERRIDES,
        "arms=[knn+pet]",
        "steps.knn.max_steps=2",
        "steps.vampire.max_steps=20",
    ]
    lit_adapt.train(None, [*overrides, "run_dir=reference", "cache_dir=reference-cache"])
    assert run_cli("submit", *overrides, "--wait")[0] == 0
    expected_rows, actual_rows = (
        read_jsonl(f"{run}/predictions/knn+pet/seed-0.jsonl") for run in ("reference", "run")
    )
    assert [row["confidence"] for row in actual_rows] == pytest.approx(
        [row["confidence"] for row in expected_rows], abs=1e-3
    )


def test_a_sweep_runs_in_rounds_of_jobs_with_the_local_results(base_overrides, run_cli, cluster):
    sweep = "steps.finetune.sweep={weight_decay: [0.1, 0.2]}"
    overrides = [*base_overrides, "arms=[base]", "seeds=[0,1]", sweep]
    expected = lit_adapt.train(None, [*overrides, "run_dir=reference", "cache_dir=reference-cache"])["arms"][
        "base"
    ]
    assert run_cli("submit", *overrides, "--wait")[0] == 0
    arm = json.loads(Path("run/results.json").read_text())["arms"]["base"]
    assert (arm["sweep"]["selected"], arm["scores"]) == (expected["sweep"]["selected"], expected["scores"])
    assert len({status.job for status in get_run_status(Path("run"))}) == 3  # two rounds and the report


def test_a_failing_stage_stops_only_its_dependants_and_submitting_again_completes(
    base_overrides, run_cli, cluster
):
    overrides = [*base_overrides, "arms=[tfidf,dapt]"]
    run_cli(
        "train",
        *base_overrides,
        "arms=[dapt]",
        "task.train=null",
        "task.dev=null",
        "task.test=null",
        "run_dir=earlier",
    )
    (weights_path,) = Path("runs/.cache/stages").glob("adapt-*/model/model.safetensors")
    weights_path.rename("unreachable")

    exit_status, output, _ = run_cli("submit", *overrides, "--wait")
    assert exit_status == 1
    assert "dapt+finetune/seed-0, failed: Cannot load" in output
    unfinished_states = {name: state for name, state in get_stage_states().items() if state != "finished"}
    assert unfinished_states == {"dapt+finetune/seed-0": "failed", "evaluate dapt+finetune/seed-0": "blocked"}
    assert json.loads(Path("run/results.json").read_text())["best"] == "tfidf"

    Path("unreachable").rename(weights_path)
    exit_status, output, _ = run_cli("submit", *overrides, "--wait")
    assert (exit_status, output.count(": job ")) == (0, 2)
    assert json.loads(Path("run/results.json").read_text())["failures"] == []


def test_cancelling_one_allocation_writes_a_checkpoint_and_does_not_requeue(base_overrides, run_cli, cluster):
    run_cli(
        "submit",
        *base_overrides,
        "arms=[dapt]",
        "slurm.one_job=true",
        "trainer.devices=2",
        "trainer.strategy=ddp",
        "steps.dapt.max_steps=100000",
    )
    wait_until(find_training_stage)
    assert run_cli("cancel", "run")[1] == "Cancelled 1 jobs.\n"
    wait_until(lambda: get_stage_states()["dapt"] == "cancelled")
    assert len(list_checkpoints()) == 1
    assert get_stage_states()["tokenize dapt"] == "finished"


def test_the_plain_sbatch_example_runs_with_each_task_bound_to_one_gpu(base_overrides, cluster, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # what each task sees with --gpus-per-task=1
    Path(".venv").symlink_to(sys.prefix)
    script = (ROOT / "slurm" / "single_node.sbatch").read_text().replace("#SBATCH --gres=gpu:4\n", "")
    Path("job.sbatch").write_text(script)
    make_model("roberta").save_pretrained("model")
    overrides = [*base_overrides, "arms=[base]", "trainer.strategy=ddp"]
    subprocess.run(
        ["sbatch", "--wait", "--ntasks-per-node=2", "--cpus-per-task=1", "job.sbatch", *overrides], check=True
    )
    assert "devices: 2" in Path("run/config.yaml").read_text()
    expected = lit_adapt.train(None, [*overrides, "run_dir=reference", "cache_dir=reference-cache"])
    assert_same_training(json.loads(Path("run/results.json").read_text()), expected)
