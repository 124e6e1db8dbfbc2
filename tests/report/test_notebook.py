"""The results that `lit_adapt.train` returns, in a notebook and as a DataFrame."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import lit_adapt

ARM_OVERRIDES = ["steps.weak={like: tfidf, c: [1e-12]}", "arms=[tfidf,weak]"]


def test_results_are_the_documented_dictionary_and_convert_to_a_dataframe(base_overrides):
    results = lit_adapt.train(None, [*base_overrides, *ARM_OVERRIDES])
    assert isinstance(results, dict)
    assert json.loads(json.dumps(results)) == results == json.loads(Path("run/results.json").read_text())

    frame = results.to_dataframe()
    weak_arm = results["arms"]["weak"]
    assert list(frame.index) == ["tfidf", "weak"]
    assert frame.loc["weak", ["mean", "delta", "low", "high", "verdict", "dev_mean"]].tolist() == [
        weak_arm["mean"],
        weak_arm["delta"],
        *weak_arm["interval"],
        weak_arm["verdict"],
        *weak_arm["dev_scores"],
    ]
    assert frame["delta"].isna().tolist() == [True, False]
    assert f">{100 * weak_arm['mean']:.1f}</td>" in results._repr_html_()


def test_notebook_html_escapes_user_text(base_overrides):
    results = lit_adapt.train(None, [*base_overrides, "arms=[tfidf]", "published.tfidf=<img src=x>"])
    assert "&lt;img src=x&gt;" in results._repr_html_()


def test_several_runs_are_indexed_by_run_and_arm(base_overrides):
    runs = ["runs.first.task.metric=accuracy", "runs.second.task.metric=macro_f1"]
    results = lit_adapt.train(None, [*base_overrides, "arms=[tfidf]", *runs])
    assert list(results.to_dataframe().index) == [("first", "tfidf"), ("second", "tfidf")]
    assert "2 of 2 runs have results" in results._repr_html_()
    assert "accuracy on test" in results["runs"]["first"]._repr_html_()


@pytest.mark.slow
def test_importing_the_results_class_does_not_import_pandas():
    code = "import sys, lit_adapt.report.notebook; sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
