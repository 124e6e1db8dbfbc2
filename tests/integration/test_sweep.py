"""Whole runs with a sweep, against separate runs with each trial's plain settings."""

import json
import signal
from pathlib import Path
from statistics import fmean

import pytest

import lit_adapt
from lit_adapt import interrupts
from lit_adapt.launch import local
from tests.support.factories import read_jsonl, write_jsonl

LEARNING_RATES = [1e-7, 1e-6, 3e-3, 1e-2]
SWEEP = f"steps.finetune.sweep={{lr: {LEARNING_RATES}}}"
TWO_ROUND_SWEEP = "steps.finetune.sweep={weight_decay: [0.1, 0.2, 0.3, 0.4]}"


@pytest.fixture
def overrides(base_overrides):
    return [*base_overrides, "arms=[base]", "seeds=[0,1]", "steps.finetune.max_steps=20"]


def list_executed_stages(results):
    return [stage["name"] for stage in results["stages"] if not stage["reused"]]


def read_weights(run_dir):
    return Path(run_dir, "models/base/model.safetensors").read_bytes()


def test_the_selected_trial_is_the_best_plain_run_and_only_it_is_scored_on_test(overrides, run_cli):
    plain_arms = {}
    for lr in LEARNING_RATES:
        plain_overrides = [f"steps.finetune.lr={lr}", f"run_dir=plain-{lr}", "cache_dir=plain-cache"]
        plain_arms[lr] = lit_adapt.train(None, [*overrides, *plain_overrides])["arms"]["base"]
    best_lr = max(plain_arms, key=lambda lr: fmean(plain_arms[lr]["dev_scores"]))
    assert "sweep of finetune in base" in run_cli("plan", *overrides, SWEEP)[1]

    results = lit_adapt.train(None, [*overrides, SWEEP])
    arm = results["arms"]["base"]
    assert arm["sweep"]["selected"] == {"lr": best_lr} != {"lr": LEARNING_RATES[0]}
    assert (arm["scores"], read_weights("run")) == (
        plain_arms[best_lr]["scores"],
        read_weights(f"plain-{best_lr}"),
    )
    for lr, trial in zip(LEARNING_RATES, arm["sweep"]["trials"], strict=True):
        assert trial["dev_scores"] == plain_arms[lr]["dev_scores"][: len(trial["seeds"])]
    assert (arm["sweep"]["trials"][0]["status"], arm["sweep"]["trials"][0]["seeds"]) == ("stopped", [0])
    assert len(list(Path("runs/.cache/stages").glob("evaluate-*/"))) == 2
    assert len(list_executed_stages(results)) == len(results["stages"])
    assert arm["seconds"] == pytest.approx(sum(stage["seconds"] for stage in results["stages"]))

    assert "Removed 0" in run_cli("cache", "--prune")[1]
    assert list_executed_stages(lit_adapt.train("run/config.yaml")) == []
    assert list_executed_stages(lit_adapt.train(None, [*overrides, f"steps.finetune.lr={best_lr}"])) == []
    # No trial depends on the test split, so other test labels only repeat the evaluation.
    write_jsonl(Path("test.jsonl"), [row | {"label": "food"} for row in read_jsonl("test.jsonl")])
    results = lit_adapt.train(None, [*overrides, SWEEP])
    assert list_executed_stages(results) == ["evaluate finetune/seed-0", "evaluate finetune/seed-1"]
    assert results["arms"]["base"]["sweep"] == arm["sweep"]


def test_an_interrupted_sweep_resumes_in_the_same_default_run_dir(overrides, run_cli, monkeypatch):
    overrides += [TWO_ROUND_SWEEP, "steps.finetune.max_steps=3"]
    expected = lit_adapt.train(None, [*overrides, "run_dir=expected", "cache_dir=expected-cache"])
    execute_stage = local.execute_stage

    def interrupt_in_second_round(plan, stage):
        if stage.arguments.seed == 1:
            raise interrupts.Interrupted(signal.SIGTERM)
        return execute_stage(plan, stage)

    with monkeypatch.context() as patch:
        patch.setattr(local, "execute_stage", interrupt_in_second_round)
        assert run_cli("train", *overrides, "run_dir=null")[0] == 128 + signal.SIGTERM
    (record_path,) = Path("runs").glob("*/run-status.json")
    assert "round 2: 2 of 4 trials" in run_cli("status", record_path.parent)[1]
    results = lit_adapt.train(None, [*overrides, "run_dir=null"])
    assert Path(results["run_dir"]) == record_path.parent.resolve()
    assert not any("seed-0 [" in name for name in list_executed_stages(results))
    assert read_weights(results["run_dir"]) == read_weights("expected")
    assert results["arms"]["base"]["scores"] == expected["arms"]["base"]["scores"]
    assert "open" not in run_cli("status", record_path.parent)[1]


def test_a_diverged_trial_is_reported_and_does_not_prevent_selection(overrides, run_cli):
    overrides += ["steps.finetune.max_steps=3", "arms=[base,tfidf]"]
    exit_status, _, error = run_cli("train", *overrides, "steps.finetune.sweep={lr: [1e30, 1e-3]}")
    results = json.loads(Path("run/results.json").read_text())
    assert (exit_status, error.count("[lr=1e+30] failed")) == (1, 1)
    assert [failure["stage"] for failure in results["failures"]] == ["finetune/seed-0 [lr=1e+30]"]
    assert [trial["status"] for trial in results["arms"]["base"]["sweep"]["trials"]] == ["failed", "selected"]
    assert results["arms"]["base"]["seeds"] == [0, 1]

    results = lit_adapt.train(None, [*overrides, "steps.finetune.sweep={lr: [1e30, 1e29]}"])
    assert (results["best"], results["arms"]["base"]["sweep"]["selected"]) == ("tfidf", {})


def test_a_debug_run_limits_the_updates_of_every_trial(overrides):
    results = lit_adapt.train(
        None, [*overrides, "steps.finetune.sweep={max_steps: [500, 900]}", "debug=true"]
    )
    assert max(stage.get("updates", 0) for stage in results["stages"]) == 2


def test_several_runs_sweep_on_one_worker_pool_with_the_sequential_results(overrides, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    Path("recipe.yaml").write_text("runs: {first: {seeds: [0, 1]}, second: {seeds: [1, 2]}}\n")
    overrides = [override for override in overrides if not override.startswith("seeds=")]
    overrides += [TWO_ROUND_SWEEP, "steps.finetune.max_steps=3"]
    lit_adapt.train("recipe.yaml", [*overrides, "run_dir=expected", "cache_dir=expected-cache"])
    started_workers = []
    start_worker = local.Worker._start_process
    monkeypatch.setattr(
        local.Worker, "_start_process", lambda worker: started_workers.append(start_worker(worker))
    )
    monkeypatch.setattr(local, "execute_stage", lambda *_: pytest.fail("A stage ran in the parent process."))
    results = lit_adapt.train("recipe.yaml", [*overrides, "trainer.parallel_stages=2"])
    assert (len(started_workers), results["failures"]) == (2, [])
    for name in ("first", "second"):
        assert read_weights(f"run/{name}") == read_weights(f"expected/{name}")


def test_ddp_ranks_plan_a_later_round_after_a_failed_trial(overrides):
    ddp_overrides = ["trainer.devices=2", "trainer.strategy=ddp", "steps.finetune.max_steps=3"]
    results = lit_adapt.train(None, [*overrides, *ddp_overrides, "steps.finetune.sweep={lr: [1e30, 1e-3]}"])
    assert (len(results["failures"]), results["arms"]["base"]["seeds"]) == (1, [0, 1])
