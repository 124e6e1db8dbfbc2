"""The runs, stages, checkpoints and models that release 0.1.0 wrote still load without data loss."""

import json
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from .scenarios import INTERRUPTED_SCENARIOS, INTERRUPTED_UPDATE, STORED_SCENARIOS
from .workspace import (
    LOSS_TOLERANCE,
    predict_test_inputs,
    read_pins,
    run_command,
    train_scenario,
)

pytestmark = pytest.mark.usefixtures("released_workspace")


def add_tolerance(value):
    """Return the JSON `value` with a tolerance on each float, at any depth."""
    if isinstance(value, dict):
        return {key: add_tolerance(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(add_tolerance, value))
    # A span's confidence is rounded to four decimals.
    return pytest.approx(value, rel=LOSS_TOLERANCE, abs=2e-4) if isinstance(value, float) else value


def read_results(scenario):
    return json.loads(Path("runs", scenario, "results.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("scenario", STORED_SCENARIOS)
def test_models_predict_what_the_release_predicted(scenario):
    expected = read_pins("predictions")[scenario]

    actual = {arm: predict_test_inputs(scenario, arm) for arm in expected}

    assert actual == add_tolerance(expected)


@pytest.mark.parametrize("scenario", STORED_SCENARIOS)
def test_status_and_report_open_a_run(scenario):
    results = read_results(scenario)
    stage_count = len(results["stages"])
    for name in ("report.md", "report.html"):
        Path("runs", scenario, name).unlink()

    status_output = run_command("status", f"runs/{scenario}")
    report_output = run_command("report", f"runs/{scenario}")

    assert f"{stage_count} of {stage_count} finished" in status_output
    for arm in results["arms"]:
        assert arm in report_output
        assert arm in Path("runs", scenario, "report.md").read_text(encoding="utf-8")
        assert arm in Path("runs", scenario, "report.html").read_text(encoding="utf-8")


def test_a_moved_run_finds_its_stages(released_workspace, monkeypatch):
    stage_count = len(read_results("classification")["stages"])
    monkeypatch.chdir(released_workspace.rename(released_workspace.with_name("moved")))

    assert f"{stage_count} of {stage_count} finished" in run_command("status", "runs/classification")


def test_pruning_keeps_the_stages_of_runs():
    stage_directories = {path for path in Path("cache/stages").iterdir() if path.is_dir()}

    run_command("cache", "cache_dir=cache", "--prune")

    assert stage_directories
    assert all(path.is_dir() for path in stage_directories)


@pytest.mark.parametrize("scenario", STORED_SCENARIOS)
def test_train_reuses_every_stage_whose_key_is_unchanged(scenario):
    released_results = read_results(scenario)
    changes = read_pins("changed_scenario_keys").get(scenario, {"obsolete": {}, "added": []})
    expected_keys = read_pins("scenario_keys")[scenario].keys() - changes["obsolete"].keys()

    results = train_scenario(scenario)

    reused_keys = {stage["dir"].rpartition("-")[2] for stage in results["stages"] if stage["reused"]}
    assert reused_keys == expected_keys
    assert len(results["stages"]) == len(expected_keys) + len(changes["added"])
    if not changes["obsolete"]:
        for name, arm in released_results["arms"].items():
            assert results["arms"][name]["scores"] == add_tolerance(arm["scores"])
            assert results["arms"][name]["dev_scores"] == add_tolerance(arm["dev_scores"])
            assert predict_test_inputs(scenario, name) == add_tolerance(
                read_pins("predictions")[scenario][name]
            )


def test_calibration_reruns_only_evaluations_and_keeps_the_scores():
    released_results = read_results("classification")

    results = train_scenario("classification", calibrate=True)

    assert {stage["step"] for stage in results["stages"] if not stage["reused"]} == {"evaluate"}
    for name, arm in released_results["arms"].items():
        assert results["arms"][name]["scores"] == add_tolerance(arm["scores"])


@pytest.mark.parametrize("scenario", INTERRUPTED_SCENARIOS)
def test_a_checkpoint_resumes_with_its_callback_state(scenario):
    """The token count, the validation history and the best weights all precede the checkpoint."""
    expected = read_pins("uninterrupted_summaries")[scenario]
    assert expected.get("best_update", 0) < INTERRUPTED_UPDATE
    assert "interrupted" in run_command("status", f"runs/{scenario}").replace(scenario, "")
    updates = []

    with register_optimizer_step_post_hook(lambda *_: updates.append(None)):
        results = train_scenario(scenario, "cache_dir=cache", f"run_dir=runs/{scenario}")

    assert len(updates) == expected["updates"] - INTERRUPTED_UPDATE
    (summary,) = (stage for stage in results["stages"] if "updates" in stage)
    if "outputs" in expected:
        summary["outputs"] = predict_test_inputs(scenario, "base")
    assert {field: summary[field] for field in expected} == add_tolerance(expected)
