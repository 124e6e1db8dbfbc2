"""Successive halving, against scripted dev scores in the store. No stage runs here."""

import math
import random
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_adapt import UserError
from lit_adapt.config.loader import load_config
from lit_adapt.methods.pretraining.config import MLMStep
from lit_adapt.pipeline.graph import make_plan, plan_next_round
from lit_adapt.pipeline.sweep import list_seed_counts, select_continuing_trials

LEARNING_RATES = [index / 1000 for index in range(1, 10)]
SWEEP_OVERRIDE = f"steps.finetune.sweep={{lr: {LEARNING_RATES}}}"


def plan_overrides(*overrides):
    return make_plan(load_config(None, list(overrides)), download=False)


def finish_round(plan, get_dev_score):
    """Write a manifest for each unfinished stage of `plan`, except where `get_dev_score` returns None."""
    for stage in plan.list_unfinished_stages():
        dev_score = get_dev_score(stage) if stage.step == "finetune" else 0
        if dev_score is not None:
            plan.store.get_directory(stage).mkdir(parents=True)
            plan.store.write_manifest(stage, {"dev_score": dev_score})


def simulate_rounds(overrides, get_dev_score):
    """Return the plan of every round, the last of which has no open sweep."""
    plans = [plan_overrides(*overrides)]
    while plans[-1].list_open_sweeps():
        finish_round(plans[-1], get_dev_score)
        plans.append(plan_next_round(plans[-1]))
    return plans


def list_keys(plan, step):
    return [stage.key for stage in plan.stages if stage.step == step]


def get_statuses(plan, arm="base"):
    return [trial.status for trial in plan.sweeps[arm][0].trials]


def test_the_best_third_gets_more_seeds_and_the_best_mean_is_planned_as_a_plain_run(base_overrides):
    rng = random.Random(1)
    scores = {(lr, seed): 0.8 + rng.random() / 100 for lr in LEARNING_RATES for seed in range(3)}
    overrides = [*base_overrides, "arms=[base]", "seeds=[0,1,2]", "run_dir=null"]
    plans = simulate_rounds(
        [*overrides, SWEEP_OVERRIDE], lambda stage: scores[stage.training_settings.lr, stage.arguments.seed]
    )
    top_learning_rates = sorted(LEARNING_RATES, key=lambda lr: scores[lr, 0])[-3:]
    expected_lr = max(top_learning_rates, key=lambda lr: fmean(scores[lr, seed] for seed in range(3)))
    assert expected_lr != top_learning_rates[-1]  # the later seeds change the ranking

    assert [len(list_keys(plan, "finetune")) for plan in plans] == [9, 15, 15]
    assert [len(list_keys(plan, "evaluate")) for plan in plans] == [0, 0, 3]
    plain_plan = plan_overrides(*overrides, f"steps.finetune.lr={expected_lr}")
    assert list_keys(plans[-1], "evaluate") == list_keys(plain_plan, "evaluate")
    assert sorted(get_statuses(plans[-1])) == ["finished"] * 2 + ["selected"] + ["stopped"] * 6
    assert len({(plan.key, plan.run_dir) for plan in plans}) == 1
    assert plans[0].run_dir != plan_overrides(*overrides, "steps.finetune.sweep={lr: [0.001, 1]}").run_dir


def test_a_trial_ahead_by_the_margin_ends_the_sweep_after_one_seed(base_overrides):
    overrides = [*base_overrides, SWEEP_OVERRIDE, "arms=[base]", "seeds=[0,1,2]"]
    plans = simulate_rounds(overrides, lambda stage: 0.9 if stage.training_settings.lr == 0.004 else 0.3)
    assert [len(list_keys(plan, "finetune")) for plan in plans] == [9, 11]
    assert plans[-1].sweeps["base"][0].selected_trial.settings == {"lr": 0.004}


def test_an_error_metric_selects_the_lowest_score(base_overrides):
    for split in ("train", "dev", "test"):
        rows = (f'{{"text": "{split} row {index}", "label": {index / 7}}}\n' for index in range(20))
        Path(f"{split}.jsonl").write_text("".join(rows))
    overrides = [*base_overrides, SWEEP_OVERRIDE, "arms=[base]", "task.type=regression", "task.metric=rmse"]
    plans = simulate_rounds(overrides, lambda stage: 1 + abs(stage.training_settings.lr - 0.003))
    assert plans[-1].sweeps["base"][0].selected_trial.settings == {"lr": 0.003}


def test_the_sweeps_of_an_arm_are_decided_in_order_and_for_each_arm(base_overrides):
    def get_dev_score(stage):
        adaptations = [upstream for upstream in stage.upstream if upstream.step == "tapt"]
        if not adaptations:
            return 0.5 - stage.training_settings.lr
        return 0.5 + adaptations[0].training_settings.mask_rate + stage.training_settings.lr

    overrides = [
        *base_overrides,
        SWEEP_OVERRIDE,
        "steps.tapt.sweep={mask_rate: [0.1, 0.3, 0.2]}",
        "arms=[base,tapt]",
    ]
    plan = simulate_rounds(overrides, get_dev_score)[-1]
    selected_settings = {
        arm: [sweep.selected_trial.settings for sweep in sweeps] for arm, sweeps in plan.sweeps.items()
    }
    assert selected_settings == {"base": [{"lr": 0.001}], "tapt": [{"mask_rate": 0.3}, {"lr": 0.009}]}
    assert (len(list_keys(plan, "tapt")), len(list_keys(plan, "finetune"))) == (3, 9 + 3 + 9)


def test_a_nested_learner_is_swept_first_and_shares_its_trials_with_its_own_arm(base_overrides, monkeypatch):
    monkeypatch.setattr(MLMStep, "list_nested_learners", lambda _: ("finetune",))
    plan = plan_overrides(
        *base_overrides, SWEEP_OVERRIDE, "steps.tapt.sweep={lr: [1e-4, 1e-3]}", "arms=[base,tapt]"
    )
    assert [(sweep.step, sweep.round_number) for sweep in plan.sweeps["tapt"]] == [
        ("finetune", 1),
        ("tapt", 0),
    ]
    assert (len(list_keys(plan, "finetune")), list_keys(plan, "tapt")) == (9, [])


def test_a_failed_trial_is_eliminated_and_a_new_command_retries_it(base_overrides):
    overrides = [*base_overrides, "steps.finetune.sweep={lr: [0.1, 0.2, 0.3]}", "arms=[base]", "seeds=[0,1]"]
    scores = {0.1: 0.5, 0.2: 0.51, 0.3: None}
    plan = simulate_rounds(overrides, lambda stage: scores[stage.training_settings.lr])[-1]
    assert get_statuses(plan) == ["stopped", "selected", "failed"]
    assert [stage.name for stage in plan.list_unfinished_stages() if stage.step == "finetune"] == [
        "finetune/seed-1"
    ]
    retried_stages = plan_overrides(*overrides).list_unfinished_stages()
    assert [stage.name for stage in retried_stages] == ["finetune/seed-0 [lr=0.3]"]


def test_no_settings_are_selected_if_every_trial_fails(base_overrides):
    plan = simulate_rounds([*base_overrides, SWEEP_OVERRIDE, "arms=[base]", "seeds=[0,1]"], lambda _: None)[
        -1
    ]
    assert set(get_statuses(plan)) == {"failed"}
    assert len(list_keys(plan, "finetune")) == 9


def test_stage_names_contain_no_text_of_the_user(base_overrides):
    sweep = "steps.finetune.sweep={class_weights: [{food: 2}, {food: 3}]}"
    plan = plan_overrides(*base_overrides, sweep, "arms=[base]")
    assert [stage.name for stage in plan.stages] == ["finetune/seed-0 [trial 1]", "finetune/seed-0 [trial 2]"]


@pytest.mark.parametrize("overrides", [["task.dev_fraction=0"], ["task.train=null", "task.test=null"]])
def test_a_sweep_without_dev_rows_is_a_user_error(base_overrides, overrides):
    sweep = "steps.dapt.sweep={lr: [1e-4, 1e-3]}"
    with pytest.raises(UserError, match=r"steps\.dapt\.sweep chooses on dev rows.*task\.dev=FILE"):
        plan_overrides(*base_overrides, "task.dev=null", *overrides, "arms=[dapt]", sweep)


def test_the_error_for_a_sweep_with_shots_does_not_suggest_a_dev_fraction(base_overrides):
    with pytest.raises(UserError, match=r"Set task\.dev=FILE, or set steps\.finetune\.sweep=null"):
        plan_overrides(*base_overrides, SWEEP_OVERRIDE, "arms=[base]", "task.dev=null", "task.shots=4")


def test_a_file_in_a_later_sweep_is_validated_in_the_first_round(base_overrides):
    overrides = [
        "arms=[tapt+not_dapt]",
        "steps.tapt.sweep={lr: [1e-4, 1e-3]}",
        "steps.not_dapt.files=domain.txt",
    ]
    with pytest.raises(UserError, match=r"missing\.txt"):
        plan_overrides(*base_overrides, *overrides, "steps.not_dapt.sweep={files: [domain.txt, missing.txt]}")


@given(st.lists(st.floats(0, 1) | st.just(math.nan), min_size=1, max_size=40), st.integers(1, 10_000))
def test_the_best_trial_always_survives_and_survivors_have_the_highest_scores(scores, dev_row_count):
    continuing_indices = select_continuing_trials(dict(enumerate(scores)), dev_row_count, is_fraction=True)
    comparable_scores = [-1 if math.isnan(score) else score for score in scores]
    assert continuing_indices[0] == comparable_scores.index(max(comparable_scores))
    assert [comparable_scores[index] for index in continuing_indices] == sorted(comparable_scores)[::-1][
        : len(continuing_indices)
    ]
    assert len(continuing_indices) <= math.ceil(len(scores) / 3)


def test_rounds_end_with_all_seeds():
    assert list(map(list_seed_counts, (1, 2, 3, 5, 10))) == [[1], [1, 2], [1, 3], [1, 5], [1, 3, 10]]
