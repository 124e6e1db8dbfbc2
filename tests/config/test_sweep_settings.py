"""Expansion, validation and layering of `steps.NAME.sweep`."""

from pathlib import Path

import pytest

from lit_adapt import UserError
from lit_adapt.config.loader import load_config, to_yaml
from lit_adapt.config.sweep import apply_trial


def load_trials(*overrides, step="finetune", recipe=None):
    return load_config(recipe, list(overrides)).steps[step].sweep


@pytest.fixture
def recipe_path(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("steps:\n  finetune:\n    sweep: {lr: [1e-5, 1e-4], epochs: [2, 4]}\n    lr: 5e-5\n")
    return path


def test_a_grid_expands_to_typed_trials_without_duplicates():
    assert load_trials("steps.finetune.sweep={lr: [3e-5, 1e-4, 0.0001], epochs: [2, null]}") == [
        {"lr": 3e-5, "epochs": 2},
        {"lr": 3e-5, "epochs": None},
        {"lr": 1e-4, "epochs": 2},
        {"lr": 1e-4, "epochs": None},
    ]


def test_every_notation_gives_the_same_trials():
    expected = [{"student.lr": 1e-5}, {"student.lr": 1e-4}]
    for overrides in (
        ["steps.pet.sweep={student.lr: [1e-5, 1e-4]}"],
        ["steps.pet.sweep={student: {lr: [1e-5, 1e-4]}}"],
        ["steps.pet.sweep.student.lr=[1e-5, 1e-4]"],
        ["steps.pet.sweep=[{student.lr: 1e-5}, {student: {lr: 1e-4}}]"],
        {"steps.pet.sweep": {"student.lr": (1e-5, 1e-4)}},
    ):
        assert load_config(None, overrides).steps["pet"].sweep == expected


@pytest.mark.parametrize(
    ("step", "fixed_overrides", "key", "value"),
    [
        ("tapt", [], "lora_rank", "4"),  # implies another learning rate
        ("tapt", ["steps.tapt.lr=2e-4"], "lora_rank", "4"),
        ("tapt", ["steps.tapt.lora_rank=4"], "lora_rank", "null"),
        ("pet", ["steps.pet.student.epochs=2"], "student.lr", "1e-3"),
        ("finetune", [], "class_weights", "{a.b: 2}"),
    ],
)
def test_a_trial_equals_the_plain_setting_also_after_saving(tmp_path, step, fixed_overrides, key, value):
    expected = load_config(None, [*fixed_overrides, f"steps.{step}.{key}={value}"]).steps[step]
    config = load_config(None, [*fixed_overrides, f"steps.{step}.sweep={{{key}: [{value}]}}"])
    (trial,) = config.steps[step].sweep
    assert apply_trial(config.steps[step], trial) == expected
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "saved.yaml") == config


def test_a_later_layer_replaces_a_sweep_or_fixes_one_of_its_keys(recipe_path):
    assert len(load_trials(recipe=recipe_path)) == 4
    assert load_trials("steps.finetune.sweep={warmup: [0]}", recipe=recipe_path) == [{"warmup": 0}]
    assert load_trials("steps.finetune.sweep=null", recipe=recipe_path) is None
    assert load_trials("steps.finetune.lr=2e-5", recipe=recipe_path) == [{"epochs": 2}, {"epochs": 4}]
    assert load_trials("steps.finetune.lr=2e-5", "steps.finetune.epochs=1", recipe=recipe_path) is None
    Path(recipe_path).write_text(to_yaml(load_config(recipe_path)))
    assert load_trials("steps.finetune.lr=2e-5", recipe=recipe_path) == [{"epochs": 2}, {"epochs": 4}]


def test_copies_and_controls_get_the_same_tuning():
    sweep = "steps.dapt.sweep={lr: [1e-5, 1e-4]}"
    expected = [{"lr": 1e-5}, {"lr": 1e-4}]
    assert load_trials(sweep, step="not_dapt") == expected
    assert load_trials(sweep, "steps.copy.like=dapt", step="copy") == expected
    assert load_trials(sweep, "steps.copy.like=dapt", "steps.copy.lr=1e-3", step="copy") is None
    selection_sweep = "steps.knn.sweep={k: [1, 2]}"
    assert load_trials(selection_sweep, "arms=[knn]", step="knn") == [{"k": 1}, {"k": 2}]
    assert load_trials("steps.knn.sweep={lr: [1e-5, 1e-4]}", "arms=[knn,random]", step="random") == expected
    with pytest.raises(UserError, match="random is the control for knn"):
        load_trials(selection_sweep, "arms=[knn,random]")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("steps.finetune.sweep={lrr: [1e-4]}", r"Did you mean steps\.finetune\.lr"),
        ("steps.finetune.sweep={lr: [1e-4, -1]}", r"steps\.finetune\.sweep: .*lr must be above 0"),
        ("steps.finetune.sweep={lr: [fast]}", "cannot be 'fast'"),
        ("steps.finetune.sweep={lr: []}", "empty list"),
        ("steps.finetune.sweep=[1e-4, 1e-5]", "Give a grid"),
        ("steps.finetune.sweep=lr", "Give a grid"),
        ("steps.finetune.sweep={like: [tapt]}", "cannot vary like"),
        ("steps.finetune.sweep=[{lr.low: 1}]", "cannot be"),
        ("steps.pet.sweep={student: [1]}", "cannot vary student"),
        ("steps.pet.student.sweep={lr: [1e-4]}", r"steps\.pet\.sweep=\{student\.lr"),
        (f"steps.finetune.sweep={{epochs: {[*range(1, 31)]}, patience: {[*range(1, 31)]}}}", "900 trials"),
    ],
)
def test_an_invalid_sweep_is_a_user_error(override, message):
    with pytest.raises(UserError, match=message):
        load_trials(override)


def test_settings_in_several_layers_keep_an_inherited_sweep(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("steps: {dapt: {sweep: {lr: [1e-5, 1e-4]}}, not_dapt: {epochs: 2}, copy: {like: dapt}}")
    for step in ("not_dapt", "copy"):
        assert load_trials(f"steps.{step}.epochs=3", step=step, recipe=path) == [{"lr": 1e-5}, {"lr": 1e-4}]
    (tmp_path / "parent.yaml").write_text("extends: best\nsteps.finetune.epochs: 2")
    path.write_text("extends: parent.yaml\nsteps.finetune.patience: 9")
    expected = load_trials(recipe="best")
    assert expected
    assert load_trials(recipe=path) == expected


def test_a_task_type_section_replaces_the_sweep_of_the_extended_section(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("extends: best\nby_task_type.classification.steps.self_train.sweep.temperature: [1, 2]")
    assert load_trials(step="self_train", recipe=path) == [{"temperature": 1}, {"temperature": 2}]
