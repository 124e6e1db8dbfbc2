"""Snapshots during adaptation, and their dev scores."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForMaskedLM

import lit_adapt
from lit_adapt.training.module import BaseModule

SNAPSHOT_OVERRIDES = ["arms=[dapt]", "steps.dapt={max_steps: 6, snapshots: 2, lr: 1e-2}"]


def get_stage(results, name):
    return next(entry for entry in results["stages"] if entry["name"] == name)


def read_weights(results, subdirectory="model"):
    return Path(get_stage(results, "dapt")["dir"], subdirectory, "model.safetensors").read_bytes()


@pytest.mark.plots
@pytest.mark.slow
def test_each_curve_point_equals_a_separate_fine_tuning_of_its_snapshot(base_overrides):
    results = lit_adapt.train(None, [*base_overrides, *SNAPSHOT_OVERRIDES, "seeds=[0,1]"])
    (curve,) = results["snapshots"]
    adaptation = get_stage(results, "dapt")
    assert [entry["update"] for entry in adaptation["snapshots"]] == [2, 4]
    assert 0 == curve["tokens"][0] < curve["tokens"][1] < curve["tokens"][2] < adaptation["tokens"]
    assert curve["dev_scores"][3] == results["arms"]["dapt"]["dev_scores"]
    assert [entry["name"] for entry in results["stages"] if entry["step"] == "evaluate"] == [
        "evaluate dapt+finetune/seed-0",
        "evaluate dapt+finetune/seed-1",
    ]
    assert "against the number of adaptation tokens" in Path("run/report.html").read_text()
    assert len(Path("run/tables/snapshots.csv").read_text().splitlines()) == 5

    separate_overrides = [
        f"steps.from.model={adaptation['dir']}/snapshots/2",
        "arms=[base,from,dapt]",
        "steps.dapt.snapshots=0",
    ]
    separate_results = lit_adapt.train(
        None, [*base_overrides, *SNAPSHOT_OVERRIDES, *separate_overrides, "run_dir=separate"]
    )
    assert separate_results["arms"]["base"]["dev_scores"] == curve["dev_scores"][0][:1]
    actual = get_stage(results, "dapt@67%+finetune/seed-0")
    expected = get_stage(separate_results, "from+finetune/seed-0")
    assert actual["dir"] != expected["dir"]
    assert actual["validations"] == expected["validations"]
    assert read_weights(separate_results) == read_weights(results)


@pytest.mark.parametrize("extra_overrides", [[], ["steps.dapt.lora_rank=2"]])
def test_a_snapshot_is_the_plain_model_of_that_update_and_survives_a_crash(
    base_overrides, monkeypatch, extra_overrides
):
    original_training_step = BaseModule.training_step
    state = {}
    tokens = torch.tensor([[0, 9, 10, 11, 2]])

    def crash_once(module, *arguments):
        if module.global_step == 3 and not state:
            state["crashed"] = True
            raise RuntimeError("crash")
        return original_training_step(module, *arguments)

    settings = [
        *base_overrides,
        *SNAPSHOT_OVERRIDES,
        *extra_overrides,
        "trainer.checkpoint_every=1",
        "arms=[base,dapt]",
    ]
    uninterrupted = lit_adapt.train(None, [*settings, "cache_dir=uninterrupted"])
    monkeypatch.setattr(BaseModule, "training_step", crash_once)
    assert lit_adapt.train(None, settings)["failures"]
    resumed = lit_adapt.train(None, settings)
    assert resumed["snapshots"] == uninterrupted["snapshots"]
    subdirectories = ("snapshots/1", "snapshots/2", "model")
    assert [read_weights(resumed, name) for name in subdirectories] == [
        read_weights(uninterrupted, name) for name in subdirectories
    ]

    paths = [Path("model"), *(Path(get_stage(uninterrupted, "dapt")["dir"], name) for name in subdirectories)]
    assert len({frozenset(load_file(path / "model.safetensors")) for path in paths}) == 1
    assert (
        len({AutoModelForMaskedLM.from_pretrained(path)(tokens).logits.sum().item() for path in paths}) == 4
    )


def test_a_time_limit_spaces_the_snapshots_by_elapsed_time(base_overrides):
    time_limit_override = "steps.dapt={max_steps: 1000000, max_time: 0.5s}"
    adaptation = get_stage(
        lit_adapt.train(None, [*base_overrides, *SNAPSHOT_OVERRIDES, time_limit_override]), "dapt"
    )
    first_update, second_update = (entry["update"] for entry in adaptation["snapshots"])
    assert first_update <= second_update <= adaptation["updates"] < 1000000


@pytest.mark.slow
def test_a_repeated_step_has_two_curves(base_overrides):
    results = lit_adapt.train(
        None, [*base_overrides, "arms=[dapt+dapt]", "steps.dapt={max_steps: 2, snapshots: 1}"]
    )
    first_curve, second_curve = results["snapshots"]
    assert (first_curve["step"], second_curve["step"]) == ("dapt 1", "dapt 2")
    assert [len(point) for point in first_curve["dev_scores"] + second_curve["dev_scores"]] == [1] * 6


def test_snapshots_need_dev_scores(project_directory, run_cli):
    status, _, error = run_cli("plan", "model=model", "domain.files=domain.txt", *SNAPSHOT_OVERRIDES)
    assert status == 2
    assert "steps.dapt.snapshots compares dev scores" in error
