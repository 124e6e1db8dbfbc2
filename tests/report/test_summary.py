"""The sentences that open a report, and the notes on unclear verdicts."""

import copy
import json
from pathlib import Path

import pytest

import lit_adapt
from lit_adapt.report.notes import build_notes
from lit_adapt.report.page import render_report_html
from lit_adapt.report.summary import build_summary, format_headline
from tests.support.factories import make_rows, write_jsonl

LINEAR_ARM_OVERRIDES = ["steps.weak={like: tfidf, c: [1e-12]}", "arms=[weak,tfidf]"]


@pytest.fixture
def results(base_overrides):
    write_jsonl(Path("train.jsonl"), [*make_rows(90, 1), *make_rows(30, 7)[::3]])
    return copy.deepcopy(
        dict(lit_adapt.train(None, [*base_overrides, *LINEAR_ARM_OVERRIDES, "task.metric=accuracy"]))
    )


@pytest.mark.parametrize(
    ("verdicts", "sentence"),
    [
        (["better", "unclear"], "a scores better than base; b is not significantly different from it."),
        (["worse", "worse"], "a and b score worse than base."),
        (["unclear", None], "a is not significantly different from base."),
    ],
)
def test_the_verdicts_are_one_sentence(verdicts, sentence):
    arms = {
        name: {"verdict": verdict}
        for name, verdict in zip(["base", "a", "b"], [None, *verdicts], strict=True)
    }
    assert format_headline({"metric": "accuracy", "arms": arms, "debug": False}) == sentence


def test_the_title_has_the_best_arm_its_gain_and_its_cost_and_then_the_collapsed_seeds(results):
    results["arms"]["weak"] |= {"seconds": 12, "collapsed": [0]}
    results["arms"]["tfidf"] |= {"seconds": 150, "delta": 0.667, "interval": [0.55, 0.79]}
    assert build_summary(results)[:2] == [
        "tfidf is best on dev. It scores 100.0 accuracy on test, +66.7 against weak (95% CI +55.0 to +79.0), "
        "and took 2.5 min instead of 12 s.",
        "Some seeds collapsed to a constant prediction: 1 of 1 in weak.",
    ]


def test_an_unclear_verdict_states_the_excluded_gain_and_the_required_sample_sizes(results):
    resolution = {"difference": 0.012, "seeds": 14, "rows": 9000, "both": None}
    results["arms"]["tfidf"] |= {"interval": [-0.011, 0.035], "verdict": "unclear", "resolution": resolution}
    assert build_notes(results)[0] == (
        "tfidf: a gain above 3.5 is ruled out. Detecting a difference of 1.2 would take about 14 seeds or "
        "9,000 scored rows."
    )


def test_the_shared_page_shows_swept_numbers_but_not_swept_paths(results):
    settings = {
        "lr": 0.0003,
        "schedule": "cosine",
        "c": [1, 10],
        "teacher_labels": "secret/a.csv",
        "label": "secret",
    }
    trial = {"step": "tfidf", "settings": settings, "seeds": [0], "dev_scores": [0.876], "dev_mean": 0.876}
    trials = [trial | {"status": "selected", "seconds": 1}]
    results["arms"]["tfidf"]["sweep"] = {"selected": settings, "trials": trials}
    page = render_report_html(results)
    assert (page.count("lr=0.0003, schedule=cosine, c=[1, 10]"), "87.6" in page, "secret" in page) == (
        2,
        True,
        False,
    )


def test_no_best_arm_is_reported_for_a_too_small_dev_split(base_overrides, run_cli):
    write_jsonl(Path("train.jsonl"), make_rows(32, 1))
    status, stdout, _ = run_cli("train", *base_overrides, *LINEAR_ARM_OVERRIDES, "task.dev=null")
    assert status == 0
    for text in (stdout, Path("run/report.md").read_text(), Path("run/report.html").read_text()):
        assert "too few to choose among arms" in text
        assert "best on dev" not in text.lower()


def test_a_run_without_labelled_rows_exports_its_model_and_reports_no_scores(base_overrides, run_cli):
    prompt = {"patterns": ["{text} {mask}"], "verbalizer": {"food": "soup", "space": "moon"}}
    overrides = [override for override in base_overrides if not override.startswith("task.")]
    overrides += [
        "task.labels=[food,space]",
        "task.unlabelled=domain.txt",
        f"steps.zero_shot={json.dumps(prompt)}",
    ]
    status, stdout, _ = run_cli("train", *overrides, "arms=[zero_shot]")
    assert (status, Path("run/predictions").exists()) == (0, False)
    assert lit_adapt.load("run/models/zero_shot").labels == ["food", "space"]
    for text in (stdout, Path("run/report.md").read_text(), Path("run/report.html").read_text()):
        assert "Nothing was scored" in text
