"""Stages on worker processes against the same stages run sequentially."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

import lit_adapt
from lit_adapt.errors import TrainingError
from lit_adapt.launch.workers import Worker
from tests.support.processes import is_alive, wait_until

# Dropout is on. With one thread per stage, results are identical bit for bit.
COMPARISON_OVERRIDES = ["arms=[base,tapt]", "seeds=[0,1]", "steps.finetune.lr=2e-3"]
PARALLEL_OVERRIDES = ["trainer.parallel_stages=2", "trainer.checkpoint_every=3"]
STAGE_ROOT = Path("runs/.cache/stages")


def read_outputs(run_dir):
    """Return each stage's name, score and the bytes of its weights and predictions."""
    results = json.loads(Path(run_dir, "results.json").read_text())
    return [
        (stage["name"], stage.get("dev_score"), [path.read_bytes() for path in paths])
        for stage in results["stages"]
        if (
            paths := [
                *Path(stage["dir"]).glob("model/*.safetensors"),
                *Path(stage["dir"]).glob("pred*.jsonl"),
            ]
        )
    ]


def train_sequentially(overrides):
    lit_adapt.train(None, [*overrides, "run_dir=sequential", "cache_dir=sequential-cache"])
    return read_outputs("sequential")


def count_checkpointed_stages():
    return len({path.parent for path in STAGE_ROOT.glob("finetune-*/update-*.ckpt")})


@pytest.fixture
def start_command():
    """Return a function that starts `train`, and returns it and its workers once two stages are training."""
    processes = []

    def start_training(overrides):
        with Path("log").open("w") as log:
            process = psutil.Popen(
                [sys.executable, "-m", "lit_adapt", "train", *overrides],
                stderr=log,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
        processes.append(process)
        wait_until(lambda: process.poll() is not None or count_checkpointed_stages() == 2)
        workers = process.children()
        processes.extend(workers)
        assert len(workers) == 2
        return process, workers

    yield start_training
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_a_script_without_a_main_guard_gets_the_sequential_results(base_overrides):
    overrides = [
        *base_overrides,
        *COMPARISON_OVERRIDES,
        "arms=[base,tapt,tfidf]",
        "steps.finetune.max_steps=6",
    ]
    expected = train_sequentially(overrides)
    Path("script.py").write_text(
        "import sys, lit_adapt\nprint('started')\n"
        f"lit_adapt.train(None, {[*overrides, *PARALLEL_OVERRIDES]})\n"
        "assert 'transformers' not in sys.modules\n"
    )
    script_process = subprocess.run(
        [sys.executable, "script.py"],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        check=True,
    )
    assert script_process.stdout == "started\n"
    assert len(expected) == 10
    assert read_outputs("run") == expected
    # A worker's progress bar, prefixed with its stage's name.
    assert "\ntapt+finetune/seed-1: train: 100%" in script_process.stderr
    assert not list(STAGE_ROOT.glob("pending-*"))


def test_ctrl_c_checkpoints_every_running_stage_and_the_resumed_run_is_identical(
    base_overrides, run_cli, start_command
):
    overrides = [*base_overrides, *COMPARISON_OVERRIDES, "arms=[base]", "steps.finetune.max_steps=80"]
    expected = train_sequentially(overrides)
    process, workers = start_command([*overrides, *PARALLEL_OVERRIDES])
    process.send_signal(signal.SIGINT)
    assert process.wait(120) == 128 + signal.SIGINT
    assert not any(worker.is_running() for worker in workers)
    assert "Traceback" not in Path("log").read_text()
    exit_status, _, error = run_cli("train", *overrides)
    assert (exit_status, error.count("Resuming from update")) == (0, 2)
    assert read_outputs("run") == expected


def test_a_killed_worker_fails_only_its_stage_and_a_killed_command_leaves_no_worker(
    base_overrides, start_command
):
    long_training_overrides = [
        "arms=[base]",
        "steps.finetune.max_steps=1000000",
        "steps.finetune.patience=1000000",
    ]
    process, (killed_worker, surviving_worker) = start_command(
        [*base_overrides, *PARALLEL_OVERRIDES, *long_training_overrides, "seeds=[0,1,2]"]
    )
    killed_worker.kill()
    wait_until(lambda: count_checkpointed_stages() == 3)
    (failure_path,) = STAGE_ROOT.glob("*/failure.txt")
    assert "memory ran out. Lower trainer.parallel_stages" in failure_path.read_text()

    workers = process.children()
    assert (len(workers), surviving_worker in workers) == (2, True)
    process.kill()
    process.wait()
    wait_until(lambda: not any(map(is_alive, workers)), timeout=30)


def test_a_failed_model_check_on_a_worker_is_a_user_error_and_leaves_no_worker(base_overrides):
    expected = psutil.Process().children()
    with pytest.raises(lit_adapt.UserError, match=r"^tapt: .*max_length"):
        lit_adapt.train(
            None, [*base_overrides, *COMPARISON_OVERRIDES, *PARALLEL_OVERRIDES, "steps.tapt.max_length=999"]
        )
    assert psutil.Process().children() == expected
    assert not Path("run").exists()


def test_a_dead_worker_is_detected_while_its_child_holds_the_connection(tmp_path):
    pid_path = tmp_path / "pid"
    code = f"""import os, pathlib, time
if pid := os.fork():
    pathlib.Path({str(pid_path)!r}).write_text(str(pid))
else:
    time.sleep(60)
os._exit(3)"""
    with closing(Worker([], {})) as worker, pytest.raises(TrainingError, match="exited with status 3"):
        worker._call_function((exec, (code, {}), False), "stage", threading.Event())
    child = psutil.Process(int(pid_path.read_text()))
    assert child.status() != psutil.STATUS_ZOMBIE
    child.kill()


@pytest.mark.gpu
def test_workers_that_share_a_gpu_give_the_sequential_scores(base_overrides):
    overrides = [
        *base_overrides,
        *COMPARISON_OVERRIDES,
        "trainer.accelerator=cuda",
        "trainer.precision=32-true",
    ]
    expected = lit_adapt.train(None, [*overrides, "run_dir=sequential", "cache_dir=sequential-cache"])
    results = lit_adapt.train(None, [*overrides, *PARALLEL_OVERRIDES])
    assert results["failures"] == []
    for name, arm in expected["arms"].items():
        assert results["arms"][name]["scores"] == pytest.approx(arm["scores"], abs=0.02)
