"""Settings, recipes and arms."""

import re

import pytest

from lit_adapt import UserError
from lit_adapt.config.loader import load_config, to_yaml
from lit_adapt.pipeline.steps import parse_arm


def test_precedence_is_overrides_then_recipe_then_extended_recipe(tmp_path):
    (tmp_path / "parent.yaml").write_text("extends: quickstart\nseeds: [7]\nsteps.finetune.lr: 2e-5\n")
    (tmp_path / "child.yaml").write_text(
        "extends: parent.yaml\nsteps:\n  finetune: {lr: 5e-5, patience: 9}\n"
    )
    config = load_config(tmp_path / "child.yaml", ["steps.finetune.patience=1"])
    finetune = config.steps["finetune"]
    assert (config.seeds, finetune.batch_size, finetune.lr, finetune.patience) == ([7], 12, 5e-5, 1)


def test_dictionaries_are_equivalent_to_key_value_strings(tmp_path):
    strings = [f"task.train={tmp_path}", "seeds=[1,2]", "steps.tapt.per_seed=true", "task.text=[0,1]"]
    mapping = {"task": {"train": tmp_path, "text": [0, 1]}, "seeds": (1, 2), "steps.tapt.per_seed": True}
    assert load_config(None, mapping) == load_config(None, strings)


@pytest.mark.parametrize("value", ["01", "no", "1e3", "*.txt", "${oc.env:HOME}", "a\\${b", "a=b, c: #d"])
def test_string_values_are_neither_converted_nor_interpolated(tmp_path, value):
    config = load_config(None, [f"task.label={value}", f"domain.files={value}"])
    assert (config.task.label, config.domain.files) == (value, [value])
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "saved.yaml") == config


def test_copies_and_controls_follow_the_settings_of_their_original(tmp_path):
    config = load_config(None, ["steps.dapt.lr=3e-4", "steps.long.like=dapt", "steps.long.epochs=9"])
    assert [config.steps[name].lr for name in ("long", "not_dapt", "tapt")] == [3e-4, 3e-4, 1e-4]
    assert [config.steps[name].epochs for name in ("long", "dapt")] == [9, None]
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "saved.yaml") == config


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("task.trian=a", "Did you mean task.train?"),
        ("steps.finetune.lrr=1", "Did you mean steps.finetune.lr?"),
        ("steps.finetun.lr=1", "Did you mean finetune?"),
        ("steps.dapt.lr=fast", "steps.dapt.lr cannot be 'fast'"),
        ("steps.dapt.lr=nan", "steps.dapt.lr must be above 0"),
        ("steps.dapt.epochs=1.5", "steps.dapt.epochs cannot be"),
        ("steps.dapt.max_time=soon", "steps.dapt.max_time must be a time"),
        ("steps.dapt.lr=???", "steps.dapt.lr cannot be"),
        ("steps.a.like=a", "loop"),
        ("steps.dapt=3", "group of settings"),
        ("seeds=[1,1]", "seeds must be"),
        ("seeds=[[1]]", "seeds cannot be"),
        ("model=[a,b]", "model cannot be"),
        ("arms=[base", "not valid YAML"),
        ("task.metric=f1", "one of macro_f1"),
        ("trainer.precision=bf16-true", "trainer.precision must be one of"),
    ],
)
def test_an_invalid_setting_is_named_in_the_error(setting, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(None, [setting])


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("1.5h", 5400), ("01:30:00", 5400), ("2:00:00:05", 172805)]
)
def test_max_time_is_parsed_to_seconds(text, seconds):
    assert load_config(None, [f"steps.dapt.max_time={text}"]).steps["dapt"].max_seconds == seconds


def test_arms_end_in_a_learner_only_with_a_task():
    with_task = load_config(None, ["task.train=a"])
    without_task = load_config()
    assert parse_arm("base", with_task) == ["finetune"]
    assert parse_arm("dapt+tapt", with_task) == ["dapt", "tapt", "finetune"]
    assert parse_arm("tfidf", with_task) == ["tfidf"]
    assert parse_arm("dapt", without_task) == ["dapt"]
    for arm, message in [
        ("dapt+tfidf", "first"),
        ("dapt+from", "first"),
        ("finetune+dapt", "last"),
        ("dapt+", "unknown"),
    ]:
        with pytest.raises(UserError, match=message):
            parse_arm(arm, with_task)
