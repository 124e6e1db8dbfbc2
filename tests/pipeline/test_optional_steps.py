"""Optional steps, recipe sections by task type, and the recipes `best` and `best_gpu` that use them."""

import json
import shutil
from pathlib import Path

import pytest

import lit_adapt
from lit_adapt.config.loader import load_config
from lit_adapt.errors import UserError
from lit_adapt.pipeline.graph import make_plan

UNLABELLED_OVERRIDE = "task.unlabelled=domain.txt"
DATA_OVERRIDES = ["model=model", "task.train=train.jsonl", "task.dev=dev.jsonl", "task.test=test.jsonl"]


def list_planned_arms(recipe, *overrides):
    return list(make_plan(load_config(recipe, [*DATA_OVERRIDES, *overrides]), download=False).arms)


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        ("best", [], ["base"]),
        ("best", [UNLABELLED_OVERRIDE], ["base", "self_train"]),
        ("best", ["domain.files=domain.txt"], ["base", "self_train"]),
        ("best_gpu", [], ["base", "tapt"]),
        ("best_gpu", [UNLABELLED_OVERRIDE], ["base", "self_train", "tapt+self_train"]),
        ("best", [UNLABELLED_OVERRIDE, "task.dev=null", "task.test=null"], ["base", "self_train"]),
        (
            "best",
            [UNLABELLED_OVERRIDE, "task.dev=null", "task.test=null", "task.folds=2"],
            ["base", "self_train"],
        ),
        ("best", ["task.shots=4"], ["base", "self_train"]),
        (None, ["arms=['knn?','selected?','random?','not_dapt?','transfer?','pet?','ipet?']"], ["base"]),
        (None, ["arms=['pet?','mrc?']", UNLABELLED_OVERRIDE], ["pet", "base"]),
        (None, ["arms=['dapt?+curated?+tapt']", UNLABELLED_OVERRIDE], ["curated+tapt"]),
    ],
)
def test_an_optional_step_is_planned_only_if_the_run_has_its_data(
    project_directory, recipe, overrides, expected
):
    assert list_planned_arms(recipe, *overrides) == expected


def test_an_optional_step_is_omitted_for_a_model_with_no_language_model_head(project_directory):
    config_path = Path("model/config.json")
    config_path.write_text(
        json.dumps(json.loads(config_path.read_text()) | {"architectures": ["RobertaModel"]})
    )
    assert list_planned_arms("best_gpu", UNLABELLED_OVERRIDE) == ["base", "self_train"]


def test_an_optional_step_checks_the_model_that_its_chain_starts_from(project_directory):
    config_path = shutil.copytree("model", Path("headless")) / "config.json"
    config_path.write_text(
        json.dumps(json.loads(config_path.read_text()) | {"architectures": ["RobertaModel"]})
    )
    arms = list_planned_arms(None, "arms=['tapt?','from+tapt?']", "steps.from.model=headless")
    assert arms == ["tapt", "from"]


def test_an_unknown_optional_step_is_an_error(project_directory):
    with pytest.raises(UserError, match=r"unknown step 'tpat'\. Did you mean tapt"):
        list_planned_arms(None, "arms=[base,'tpat?']")


def test_a_section_applies_to_its_task_type_and_is_overridden_by_plain_settings(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("seeds: [7]\nby_task_type: {regression: {seeds: [1], model: other}}")
    regression_config = load_config(recipe, ["task.type=regression"])
    assert (regression_config.seeds, regression_config.model) == ([7], "other")
    assert load_config(recipe).model != "other"
    recipe.write_text("by_task_type: {regresion: {model: other}}")
    with pytest.raises(UserError, match="Did you mean regression"):
        load_config(recipe)


@pytest.mark.slow
def test_best_tunes_both_arms_and_its_saved_settings_repeat_the_run(project_directory):
    length_overrides = [
        "steps.finetune.max_steps=2",
        "steps.self_train={max_steps: 2, final_steps: 1, teacher_seeds: 1}",
    ]
    results = lit_adapt.train(
        "best",
        [*DATA_OVERRIDES, UNLABELLED_OVERRIDE, *length_overrides, "seeds=[0]", "trainer.parallel_stages=1"],
    )
    assert not results["failures"]
    assert "mask_rate" in results["arms"]["base"]["sweep"]["selected"]
    assert "self_train.drop_rate" in results["arms"]["self_train"]["sweep"]["selected"]
    assert results["arms"]["self_train"]["steps"][0]["size"] == "2 updates, batch 32"  # the student's
    saved_config = load_config(Path(results["run_dir"], "config.yaml"))
    assert not make_plan(saved_config, download=False).list_unfinished_stages()
