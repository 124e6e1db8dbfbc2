"""Which stages `self_train` plans, and which of them it shares."""

from pathlib import Path

import pytest

from lit_adapt import UserError
from lit_adapt.config.loader import load_config
from lit_adapt.pipeline.graph import make_plan
from tests.support.factories import make_rows, read_jsonl, write_jsonl


@pytest.fixture
def plan_run(base_overrides):
    defaults = [*base_overrides, "task.unlabelled=domain.txt", "arms=[self_train]"]
    return lambda *overrides: make_plan(load_config(None, [*defaults, *overrides]), download=False)


def find_stages(plan, kind):
    return [stage for stage in plan.stages if stage.kind == kind]


def get_keys(plan, kind):
    return {stage.key for stage in find_stages(plan, kind)}


def list_teacher_keys(plan):
    """Return the keys of each student's teachers."""
    labellers = [stage.arguments.pseudo_labels.stage for stage in find_stages(plan, "student")]
    return [{teacher.stage.key for teacher in stage.arguments.teachers} for stage in labellers]


@pytest.mark.parametrize(("arm", "baseline"), [("self_train", "base"), ("tapt+self_train", "tapt")])
def test_teachers_are_the_baselines_own_stages(plan_run, arm, baseline):
    expected = get_keys(plan_run(f"arms=[{baseline}]", "seeds=[0,1,2]"), "finetune")
    plan = plan_run(f"arms=[{arm}]", "seeds=[0,1,2]")
    assert list_teacher_keys(plan) == [expected] * 3
    assert list_teacher_keys(plan_run(f"arms=[{arm}]", "seeds=[1]")) == [expected]
    for chain in plan.arms[arm]:
        assert chain.model_stage.arguments.teacher.stage.arguments.seed == chain.seed
    # The student starts from the adapted weights, not from a teacher's.
    models = {
        stage.arguments.model.identity for stage in plan.stages if stage.kind in ("finetune", "student")
    }
    assert len(models) == 1


@pytest.mark.parametrize(
    ("override", "prefix"),
    [
        ("steps.self_train.share_teachers=false", ""),
        ("task.shots=4", ""),
        ("steps.tapt.per_seed=true", "tapt+"),
    ],
)
def test_unshared_teachers_are_disjoint_and_have_their_seeds_rows_and_model(plan_run, override, prefix):
    plan = plan_run(override, "seeds=[0,1]", f"arms=[{prefix}finetune,{prefix}self_train]")
    first_keys, second_keys = list_teacher_keys(plan)
    assert (len(first_keys), len(second_keys), first_keys & second_keys) == (3, 3, set())
    for chain, keys in zip(plan.arms[f"{prefix}finetune"], (first_keys, second_keys), strict=True):
        assert chain.model_stage.key in keys
        for arguments in (plan.get_stage(key).arguments for key in keys):
            assert arguments.train.identity == chain.model_stage.arguments.train.identity
            assert arguments.model.identity == chain.model_stage.arguments.model.identity
    assert len({stage.name for stage in find_stages(plan, "finetune")}) == 6


def test_each_teacher_step_has_the_same_total_weight(plan_run):
    (stage,) = find_stages(plan_run("steps.self_train.teachers=[finetune,tfidf]"), "pseudo_label")
    assert stage.arguments.teacher_weights == pytest.approx([1 / 3, 1 / 3, 1 / 3, 1])


def test_student_settings_rerun_neither_teachers_nor_pseudo_labels(plan_run):
    original_plan = plan_run()
    changed_plan = plan_run("steps.self_train={lr: 1e-3, drop_rate: 0.1, temperature: 1}")
    assert get_keys(original_plan, "pseudo_label") == get_keys(changed_plan, "pseudo_label")
    assert get_keys(original_plan, "student") != get_keys(changed_plan, "student")
    longer_plan = plan_run("steps.self_train={final_steps: 7, rounds: 2}")
    assert get_keys(original_plan, "student") < get_keys(longer_plan, "student")


def test_only_evaluation_stages_depend_on_the_test_split(plan_run):
    original_plan = plan_run()
    write_jsonl(Path("test.jsonl"), [row | {"label": "food"} for row in read_jsonl("test.jsonl")])
    changed_kinds = {
        stage.kind
        for stage in plan_run().stages
        if stage.key not in {original_stage.key for original_stage in original_plan.stages}
    }
    assert changed_kinds == {"evaluate", "evaluate_ensemble"}


def test_the_student_inherits_the_input_settings_of_finetune(plan_run):
    plan = plan_run(
        "steps.finetune={max_length: 16, long_texts: windows, lora_rank: 2, class_weights: balanced}"
    )
    for stage in (*find_stages(plan, "student"), *find_stages(plan, "student_finetune")):
        settings = stage.arguments.settings
        assert (settings.max_length, settings.long_texts, settings.lora_rank) == (16, "windows", 2)
    assert not find_stages(plan, "student")[0].arguments.settings.balance


def test_text_comes_from_unlabelled_files_then_remaining_rows_then_a_selection(plan_run):
    def get_source(*overrides):
        (stage,) = find_stages(plan_run(*overrides), "student_sample")
        return stage.arguments.source

    assert get_source("task.shots=4").num_texts == 200
    assert get_source("task.shots=4", "task.unlabelled=null").num_texts == 90
    assert get_source("task.unlabelled=null").stage.name == "select for selected"
    assert get_source("task.unlabelled=null", "arms=[knn+self_train]").stage.name == "select for knn"


def test_teacher_labels_exclude_every_row_with_evaluation_text(plan_run):
    rows = make_rows(20, 7)
    test_row = max(read_jsonl("test.jsonl"), key=lambda row: len(row["text"]))
    overlapping_rows = [
        read_jsonl("dev.jsonl")[0],
        test_row | {"text": test_row["text"].upper() + "!"},
        test_row | {"text": f"{rows[0]['text']}. {test_row['text']}"},
    ]
    write_jsonl(Path("llm.jsonl"), overlapping_rows + rows)
    plan = plan_run("steps.self_train.teacher_labels=llm.jsonl")
    labels = find_stages(plan, "student")[0].arguments.pseudo_labels
    assert labels.rows == [(row["text"],) for row in rows]
    assert [plan.task.labels[index] for index in labels.predictions.argmax(axis=1)] == [
        row["label"] for row in rows
    ]
    assert not find_stages(plan, "pseudo_label")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.unlabelled=null", "domain.files=null"], "needs unlabelled text"),
        (["task.shots=0"], "needs labelled rows"),
        (["steps.self_train.teachers=[tapt]"], "tapt is not a learner"),
        (["steps.self_train.teachers=[self_train]"], "self_train is not a learner that can teach"),
        (["steps.self_train.teachers=[fintune]"], "Did you mean finetune"),
        (["steps.self_train.teachers=[]"], "teachers must be a list"),
        (["steps.self_train.teacher_labels=missing.csv"], "missing.csv"),
        (["steps.self_train.teacher_labels=test.jsonl"], "dev, test or domain.exclude"),
        (["steps.self_train.loss=focal"], "for soft labels"),
    ],
)
def test_invalid_settings_are_rejected_when_planning(plan_run, overrides, message):
    with pytest.raises(UserError, match=message):
        plan_run(*overrides)


def test_snapshots_repeat_self_training_from_each_snapshot(plan_run):
    (branches,) = plan_run("arms=[tapt+self_train]", "steps.tapt.snapshots=1").branches
    assert [stage.kind for stage in branches.learners] == ["self_train"] * 3
    assert len({stage.key for stage in branches.learners}) == 3
