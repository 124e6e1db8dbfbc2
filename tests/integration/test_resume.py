"""Interruption and resumption give the result of an uninterrupted run."""

import errno
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import lit_adapt
from lit_adapt import interrupts
from lit_adapt.cli import main
from lit_adapt.training.loggers.history import read_metrics
from lit_adapt.training.module import BaseModule

KILL_COUNT = int(os.environ.get("LIT_ADAPT_KILLS", 4))
# Several epochs of each stage, in several micro-batches, with dropout and validations.
TRAINING_OVERRIDES = [
    "arms=[dapt]",
    "trainer.micro_batch_tokens=120",
    "steps.dapt.batch_size=24",
    "steps.finetune.lr=2e-3",
    "steps.finetune.validate_every=4",
]
SHORT_OVERRIDES = [*TRAINING_OVERRIDES, "steps.dapt.max_steps=10", "steps.finetune.max_steps=14"]
PET_OVERRIDES = [
    "arms=[pet]",
    "task.shots=8",
    'steps.pet={patterns: ["{mask} {text}", "{text} {mask}"]}',
    "steps.pet.verbalizer={food: bread, space: moon, sport: goal}",
    "steps.pet={max_steps: 6, lr: 2e-3, alpha: 0.3, student: {max_steps: 4, lr: 2e-3}}",
]


def read_training_results(run_dir):
    """Return the summaries, weights and metrics in `run_dir`, without timings."""
    results = json.loads(Path(run_dir, "results.json").read_text())
    stages = [stage for stage in results["stages"] if "tokens" in stage]
    timing_keys = ("tokens_per_second", "train_seconds", "seconds")
    return [
        {key: value for key, value in stage.items() if key not in ("dir", "reused", *timing_keys)}
        | {"weights": Path(stage["dir"], "model", "model.safetensors").read_bytes()}
        | {
            "log": [
                {key: value for key, value in row.items() if key not in timing_keys}
                for row in read_metrics(Path(stage["dir"]))
            ]
        }
        for stage in stages
    ]


def run_uninterrupted_training(settings):
    lit_adapt.train(None, [*settings, "run_dir=uninterrupted", "cache_dir=uninterrupted-cache"])
    return read_training_results("uninterrupted")


def list_checkpoints(pattern="update-*.ckpt"):
    paths = set()
    with suppress(FileNotFoundError):
        paths.update(Path("runs/.cache/stages").glob(f"*/{pattern}"))
    return paths


def run_command(arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    os.setsid()  # so that a signal can reach its workers too, as a terminal's or SLURM's does
    torch.set_num_threads(1)
    sys.exit(main(arguments))


def start_process(arguments):
    # A server that has already imported torch starts each attempt in milliseconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "lit_adapt.methods.pretraining.stages",
            "lit_adapt.methods.classification.stages",
            "tests.support.factories",
            "pytest",
        ]
    )
    process = context.Process(target=run_command, args=(arguments,))
    process.start()
    while os.getpgid(process.pid) != process.pid:
        time.sleep(0.001)
    return process


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_killed_at_random_times_a_run_ends_on_identical_weights(base_overrides, signal_number, worker_count):
    max_steps_overrides = [
        f"steps.dapt.max_steps={4 * KILL_COUNT}",
        f"steps.finetune.max_steps={8 * KILL_COUNT}",
    ]
    settings = [
        *base_overrides,
        *TRAINING_OVERRIDES,
        *max_steps_overrides,
        "steps.finetune.patience=999",
        "steps.finetune.validate_every=7",
    ]
    expected = run_uninterrupted_training(settings)
    command = ["train", *settings, f"trainer.num_workers={worker_count}", "trainer.checkpoint_every=3"]
    rng = random.Random(f"{signal_number}{worker_count}")
    for attempt in range(KILL_COUNT):
        previous_checkpoints = list_checkpoints("*.ckpt")
        process = start_process(command)
        # The attempts cycle through: after a save, during a save, after a save, and during startup.
        pattern = ["update-*.ckpt", ".*.ckpt", "update-*.ckpt", None][attempt % 4]
        while pattern and process.is_alive() and not list_checkpoints(pattern) - previous_checkpoints:
            time.sleep(0.0005)
        time.sleep([rng.uniform(0, 0.1), 0, rng.uniform(0, 0.1), rng.uniform(0.02, 0.4)][attempt % 4])
        os.killpg(process.pid, signal_number)
        process.join(60)
        assert process.exitcode in (128 + signal_number, -signal_number)
    assert main(command) == 0
    assert read_training_results("run") == expected
    assert not list_checkpoints("*.ckpt")


@pytest.fixture
def signal_in_hook(monkeypatch):
    """A function that makes a module's hook send this process a signal, once."""

    def patch_hook(hook, module_name, update, signal_number=signal.SIGTERM):
        original_hook = getattr(BaseModule, hook)
        sent_signals = []

        def raise_signal_once(self, *arguments):
            if (type(self).__name__, self.global_step) == (module_name, update) and not sent_signals:
                sent_signals.append(signal.raise_signal(signal_number))
            return original_hook(self, *arguments)

        monkeypatch.setattr(BaseModule, hook, raise_signal_once)

    return patch_hook


@pytest.mark.parametrize(
    ("hook", "module", "update", "saved_update"),
    [
        ("training_step", "MLMAdaptModule", 2, 3),
        ("training_step", "MLMAdaptModule", 7, 8),  # the end of an epoch
        ("training_step", "ClsFinetuneModule", 3, 4),  # just before a validation
        ("validation_step", "ClsFinetuneModule", 8, 8),
        ("training_step", "ClsFinetuneModule", 12, 13),  # one update is left
    ],
)
def test_a_signal_saves_at_the_next_update_boundary(
    base_overrides, run_cli, signal_in_hook, hook, module, update, saved_update
):
    expected = run_uninterrupted_training([*base_overrides, *SHORT_OVERRIDES])
    signal_in_hook(hook, module, update)
    assert run_cli("train", *base_overrides, *SHORT_OVERRIDES)[0] == 128 + signal.SIGTERM
    (path,) = list_checkpoints()
    assert torch.load(path, weights_only=True)["global_step"] == saved_update
    assert not (path.parent / "manifest.json").exists()
    assert "interrupted" in run_cli("status", "run")[1]
    assert f"Resuming from update {saved_update}." in run_cli("train", *base_overrides, *SHORT_OVERRIDES)[2]
    assert read_training_results("run") == expected


def test_an_interrupted_member_resumes_and_gives_the_same_student(base_overrides, run_cli, signal_in_hook):
    lit_adapt.train(
        None, [*base_overrides, *PET_OVERRIDES, "run_dir=uninterrupted", "cache_dir=uninterrupted-cache"]
    )
    signal_in_hook("training_step", "PETModule", 2)
    assert run_cli("train", *base_overrides, *PET_OVERRIDES)[0] == 128 + signal.SIGTERM
    assert "Resuming from update 3." in run_cli("train", *base_overrides, *PET_OVERRIDES)[2]
    expected_weights, resumed_weights = (
        Path(run, "models/pet/model.safetensors").read_bytes() for run in ("uninterrupted", "run")
    )
    assert resumed_weights == expected_weights


def test_a_signal_after_the_last_update_lets_the_stage_finish(base_overrides, run_cli, signal_in_hook):
    signal_in_hook("training_step", "MLMAdaptModule", 9)
    assert run_cli("train", *base_overrides, *SHORT_OVERRIDES)[0] == 128 + signal.SIGTERM
    assert "dapt cached" in " ".join(run_cli("plan", *base_overrides, *SHORT_OVERRIDES)[1].split()).replace(
        "tokenize dapt", ""
    )


def test_best_weights_and_patience_survive_a_resume(base_overrides, run_cli, signal_in_hook):
    settings = [
        *base_overrides,
        *SHORT_OVERRIDES,
        "steps.finetune.lr=0.05",
        "steps.finetune.max_steps=80",
        "steps.finetune.patience=2",
    ]
    expected = run_uninterrupted_training(settings)
    best_update = expected[-1]["best_update"]
    last_update = expected[-1]["updates"]
    assert last_update == best_update + 8 < 80
    signal_in_hook("training_step", "ClsFinetuneModule", best_update + 5)
    assert [run_cli("train", *settings)[0] for _ in range(2)] == [128 + signal.SIGTERM, 0]
    assert read_training_results("run") == expected


def test_a_truncated_checkpoint_is_skipped(base_overrides, run_cli, signal_in_hook):
    expected = run_uninterrupted_training([*base_overrides, *SHORT_OVERRIDES])
    signal_in_hook("training_step", "MLMAdaptModule", 6)
    run_cli("train", *base_overrides, *SHORT_OVERRIDES, "trainer.checkpoint_every=2")
    assert sorted(path.name for path in list_checkpoints()) == [
        "update-000000006.ckpt",
        "update-000000007.ckpt",
    ]
    os.truncate(max(list_checkpoints()), 5000)
    assert "Resuming from update 6." in run_cli("train", *base_overrides, *SHORT_OVERRIDES)[2]
    assert read_training_results("run") == expected


def test_checkpoints_are_also_saved_by_elapsed_time(base_overrides, run_cli, monkeypatch):
    save_calls = []
    save = torch.save
    monkeypatch.setattr(torch, "save", lambda content, file: save_calls.append(save(content, file)))
    run_cli("train", *base_overrides, "arms=[base]", "trainer.checkpoint_minutes=1e-9")
    assert len(save_calls) == 2  # between three updates


@pytest.mark.parametrize("error_code", [errno.ENOSPC, errno.EACCES])
def test_a_failed_save_keeps_the_previous_checkpoint_and_reports_it(
    base_overrides, run_cli, monkeypatch, error_code
):
    expected = run_uninterrupted_training([*base_overrides, *SHORT_OVERRIDES])
    save = torch.save

    class FullDiskFile:
        def __init__(self, file):
            self.file = file
            self.flush = file.flush

        def write(self, data):
            if self.file.tell() > 20_000:
                raise OSError(error_code, os.strerror(error_code))
            return self.file.write(data)

    with monkeypatch.context() as patch:
        patch.setattr(
            torch,
            "save",
            lambda state, file: save(state, FullDiskFile(file) if state["global_step"] > 3 else file),
        )
        status, _, error = run_cli("train", *base_overrides, *SHORT_OVERRIDES, "trainer.checkpoint_every=3")
    assert status == 1
    assert f"{os.strerror(error_code)}). The previous checkpoint, update-000000003.ckpt, is kept" in error
    assert [path.name for path in list_checkpoints("*.ckpt")] == ["update-000000003.ckpt"]
    assert "Resuming from update 3." in run_cli("train", *base_overrides, *SHORT_OVERRIDES)[2]
    assert read_training_results("run") == expected


def test_two_runs_on_one_cache_do_each_stage_once(base_overrides):
    expected = run_uninterrupted_training([*base_overrides, *SHORT_OVERRIDES])
    processes = [
        start_process(["train", *base_overrides, *SHORT_OVERRIDES, f"run_dir={name}"]) for name in "ab"
    ]
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0, 0]
    assert read_training_results("a") == read_training_results("b") == expected
    stages = (json.loads(Path(name, "results.json").read_text())["stages"] for name in "ab")
    assert [
        first_stage["reused"] + second_stage["reused"]
        for first_stage, second_stage in zip(*stages, strict=True)
    ] == [1] * 4


def test_changed_settings_start_a_new_stage_and_plan_names_the_change(base_overrides, run_cli):
    run_cli("train", *base_overrides, "arms=[base]")
    assert (
        "lr 0.0001 -> 0.001" in run_cli("plan", *base_overrides, "arms=[base]", "steps.finetune.lr=1e-3")[1]
    )
    run_cli("train", *base_overrides, "arms=[base]", "steps.finetune.lr=1e-3")
    assert len(list(Path("runs/.cache/stages").glob("finetune-*/manifest.json"))) == 2


@pytest.mark.parametrize(
    ("signals", "requeue_count"),
    [(["SIGUSR1", "SIGUSR1"], 1), (["SIGTERM"], 0), (["SIGUSR1", "SIGTERM"], 0), (["SIGTERM", "SIGUSR1"], 0)],
)
def test_the_time_limit_signal_requeues_once_and_never_after_a_cancellation(
    base_overrides, run_cli, signal_in_hook, monkeypatch, signals, requeue_count
):
    calls = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(
        "lit_adapt.launch.slurm.scheduler._run_command", lambda *command: calls.append(command)
    )
    for name in signals:
        signal_in_hook("training_step", "ClsFinetuneModule", 1, signal.Signals[name])
    assert run_cli("train", *base_overrides, "arms=[base]")[0] > 128
    assert calls == [("scontrol", "requeue", "7")] * requeue_count
    assert len(list_checkpoints()) == 1


def test_a_stage_that_makes_no_progress_stops_requeueing(base_overrides, run_cli, monkeypatch):
    monkeypatch.setattr(
        "lit_adapt.methods.linear.stages.run_tfidf",
        lambda *_, **__: signal.raise_signal(interrupts.TIME_LIMIT_SIGNAL),
    )
    attempts = [run_cli("train", *base_overrides, "arms=[tfidf,base]") for _ in range(3)]
    assert [status for status, _, _ in attempts] == [128 + interrupts.TIME_LIMIT_SIGNAL] * 2 + [1]
    assert "Increase slurm.time" in attempts[-1][2]


def test_debug_runs_every_stage_briefly_and_leaves_the_cache_and_results_unchanged(base_overrides):
    settings = [
        *base_overrides,
        "arms=[base,dapt+tapt,tfidf]",
        "steps.dapt.max_steps=100000",
        "seeds=[0,1]",
        "trainer.devices=4",
    ]
    lit_adapt.train(None, [*base_overrides, "arms=[tfidf]"])
    expected_mtimes = {
        path: path.stat().st_mtime_ns for path in [*Path("runs").rglob("*"), Path("run/results.json")]
    }
    for _ in range(2):
        results = lit_adapt.train(None, [*settings, "debug=true"])
        assert [stage["updates"] for stage in results["stages"] if "updates" in stage] == [2] * 4
        assert not any(stage["reused"] for stage in results["stages"])
    assert results["corpora"]["dapt"]["texts"] == 64
    assert "debug run" in Path("run/debug/report.md").read_text()
    assert {
        path: path.stat().st_mtime_ns for path in [*Path("runs").rglob("*"), Path("run/results.json")]
    } == expected_mtimes


def test_a_debug_runs_models_are_removed_by_the_next_run(base_overrides):
    lit_adapt.train(None, [*base_overrides, "arms=[base]", "debug=true"])
    assert Path("run/models/base").is_dir()
    lit_adapt.train(None, [*base_overrides, "arms=[tfidf]"])
    assert [path.name for path in Path("run").glob("[mp]*s/*")] == ["tfidf", "tfidf"]
