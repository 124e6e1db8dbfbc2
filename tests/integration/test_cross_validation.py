"""Complete runs with `task.folds`."""

import json
from pathlib import Path

import pytest
from sklearn.metrics import accuracy_score

import lit_adapt
from lit_adapt.config.runs import load_runs
from lit_adapt.pipeline.runs import plan_runs
from tests.support.factories import make_rows, make_texts, read_jsonl, write_jsonl

TRAIN_ROWS = make_rows(33, 1)


@pytest.fixture
def fold_overrides(base_overrides):
    write_jsonl(Path("train.jsonl"), TRAIN_ROWS)
    return [*base_overrides, "task.dev=null", "task.test=null", "task.folds=3", "task.metric=accuracy"]


def make_plan(overrides):
    return plan_runs(load_runs(None, overrides), download=False).plans[""]


def test_scores_are_out_of_fold_and_the_export_is_refitted_on_all_rows(fold_overrides, run_cli):
    # Rows that share a word differ in their label, so only a model that trained on a row can predict it.
    rows = [{"text": f"word{index} pair{index // 2}", "label": "xyz"[index % 3]} for index in range(33)]
    write_jsonl(Path("train.jsonl"), rows)
    status, stdout, _ = run_cli("train", *fold_overrides, "arms=[tfidf]")
    results = json.loads(Path("run/results.json").read_text())
    arm = results["arms"]["tfidf"]
    predictions = read_jsonl(arm["predictions"][0])
    texts = [row["text"] for row in rows]
    labels = [row["label"] for row in rows]

    assert (status, results["split"], results["task"]["folds"]) == (0, "dev", 3)
    assert [(row["text"], row["label"]) for row in predictions] == list(zip(texts, labels, strict=True))
    assert (
        arm["scores"]
        == arm["dev_scores"]
        == [accuracy_score(labels, [row["prediction"] for row in predictions])]
    )
    assert arm["mean"] < 0.4 < accuracy_score(labels, lit_adapt.load(arm["model"]).predict(texts))
    assert "accuracy on held-out folds" in stdout
    assert "also in train" not in stdout
    assert "F1 by label" in Path("run/error-analysis.html").read_text()


def test_no_fold_adapts_to_its_held_out_text_and_folds_share_one_dapt(fold_overrides):
    train_texts = [row["text"] for row in TRAIN_ROWS]
    test_text = read_jsonl("test.jsonl")[0]["text"]
    Path("domain.txt").write_text("\n".join([*make_texts(50, 4), *train_texts, test_text]))
    plan = make_plan([*fold_overrides, "task.test=test.jsonl", "arms=[dapt+tapt]"])
    (chain,) = plan.arms["dapt+tapt"]
    held_out_texts = []
    for evaluation in chain.cross_validation.upstream:
        fold_texts = {text for (text,) in evaluation.arguments.split.texts}
        learner = evaluation.arguments.model.stage
        tapt = learner.arguments.model.stage
        dapt = tapt.arguments.model.stage
        tapt_texts, dapt_texts = (
            set(stage.arguments.tokens.stage.arguments.corpus) for stage in (tapt, dapt)
        )
        assert learner.arguments.dev is None
        assert {text for (text,) in learner.arguments.train.texts} == set(train_texts) - fold_texts
        assert (len(tapt_texts) > 15, len(dapt_texts) > 40) == (True, True)
        assert not (tapt_texts | dapt_texts) & {*fold_texts, test_text}
        held_out_texts += fold_texts
    assert sorted(held_out_texts) == sorted(train_texts)
    assert [sum(stage.step == step for stage in plan.stages) for step in ("dapt", "tapt")] == [1, 4]


@pytest.mark.parametrize(("refit", "learner_count", "row_count"), [("true", 4, 33), ("false", 3, 22)])
def test_without_refit_the_first_folds_model_is_exported(fold_overrides, refit, learner_count, row_count):
    plan = make_plan([*fold_overrides, "task.test=test.jsonl", "arms=[tapt]", f"task.refit={refit}"])
    assert sum(stage.kind == "finetune" for stage in plan.stages) == learner_count
    assert len(plan.arms["tapt"][0].model_stage.arguments.train) == row_count


def test_out_of_fold_scores_select_the_trial_and_the_arm_and_test_only_reports(fold_overrides):
    sweep = ["steps.tfidf.sweep={c: [[1e-12], [10]]}", "steps.weak={like: tfidf, c: [1e-12], sweep: null}"]
    write_jsonl(Path("train.jsonl"), [*TRAIN_ROWS, *make_rows(30, 7)[::3]])
    results = lit_adapt.train(None, [*fold_overrides, *sweep, "task.test=test.jsonl", "arms=[weak,tfidf]"])
    arm = results["arms"]["tfidf"]
    assert (results["split"], results["best"], arm["sweep"]["selected"]) == ("test", "tfidf", {"c": [10]})
    assert arm["dev_scores"] == arm["sweep"]["trials"][1]["dev_scores"]
    exported_predictions = lit_adapt.load(arm["model"]).predict(make_texts(60, 3))
    assert [row["prediction"] for row in read_jsonl(arm["predictions"][0])] == exported_predictions
    # The unselected trial is the arm `weak`, which is refitted anyway.
    assert sum("tokens" in stage for stage in results["stages"]) == 2 * 3 + 2


def test_self_training_is_cross_validated_with_its_teachers(fold_overrides):
    student_override = "steps.self_train={max_steps: 2, final_steps: 0, teacher_seeds: 2}"
    overrides = [
        "task.folds=2",
        "seeds=[0,1]",
        "task.unlabelled=domain.txt",
        "arms=[base,self_train]",
        student_override,
    ]
    results = lit_adapt.train(None, [*fold_overrides, *overrides])
    arm = results["arms"]["self_train"]
    assert (results["failures"], arm["shared_variance"]) == ([], ["teachers"])
    assert arm["self_training"]["exported"] == ["student", "student"]
    assert 0 <= arm["self_training"]["ensemble_score"] <= 1
    assert "Self-training: accuracy on held-out folds" in Path("run/report.md").read_text()


def test_a_multi_label_task_may_have_a_label_with_one_row(fold_overrides):
    rows = [row | {"label": [row["label"], *["rare"] * (index == 0)]} for index, row in enumerate(TRAIN_ROWS)]
    write_jsonl(Path("train.jsonl"), rows)
    results = lit_adapt.train(None, [*fold_overrides, "task.type=multilabel", "arms=[tfidf]"])
    assert (results["failures"], len(read_jsonl(results["arms"]["tfidf"]["predictions"][0]))) == ([], 33)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("task.folds=1", "folds must be at least 2"),
        ("task.folds=34", "only 33 different texts"),
        ("task.dev=dev.jsonl", "dev must be unset with task.folds"),
        ("task.shots=2", "shots must be unset with task.folds"),
        ("steps.tapt.snapshots=1", "snapshots needs a dev split"),
    ],
)
def test_settings_that_conflict_with_folds_name_the_cause(fold_overrides, run_cli, setting, message):
    overrides = [override for override in fold_overrides if override.split("=")[0] != setting.split("=")[0]]
    status, _, stderr = run_cli("plan", *overrides, setting)
    assert (status, message in stderr) == (2, True)
