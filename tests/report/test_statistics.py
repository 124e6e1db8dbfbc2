"""Confidence intervals and verdicts."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import lit_adapt
from benchmarks.verdicts import SCENARIOS, Scenario, simulate_runs, simulate_verdicts
from lit_adapt.metrics.scores import METRICS, compute_label_statistics
from lit_adapt.report import statistics
from lit_adapt.report.statistics import ArmRuns, compare_arms, summarize_scores
from tests.support.factories import make_rows, write_jsonl

ACCURACY = METRICS["classification"]["accuracy"]
MEAN_F1 = METRICS["qa"]["f1"]


def make_arm(gold, predictions_by_seed, **fields):
    return ArmRuns(
        {seed: compute_label_statistics(gold, predicted) for seed, predicted in predictions_by_seed.items()},
        **fields,
    )


def get_margin(comparison):
    return comparison["interval"][1] - comparison["delta"]


def make_constant_arm(scores, **fields):
    """Return an arm whose seeds have the F1 `scores` on every row, so that rows add no variance."""
    return ArmRuns({seed: np.full((30_000, 1), score) for seed, score in enumerate(scores)}, **fields)


def simulate_accuracy_arms(seed, scenario, gain):
    is_correct, _ = simulate_runs(np.random.default_rng(seed), scenario, gain)
    return [make_arm(np.ones(scenario.row_count, int), dict(enumerate(runs))) for runs in is_correct[:2]]


def test_standard_deviation_has_bessels_correction_and_is_undefined_for_one_seed():
    assert summarize_scores([0.8, 0.9]) == {
        "scores": [0.8, 0.9],
        "mean": pytest.approx(0.85),
        "std": pytest.approx(0.0707, abs=5e-5),
    }
    assert summarize_scores([0.8])["std"] is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["2 seeds", "Deviations 2.4 and 0.6", "Separate teachers, deviation 2.0"])
def test_no_true_difference_is_unclear_at_least_93_percent_of_the_time(monkeypatch, name):
    monkeypatch.setattr(statistics, "_RESAMPLE_COUNT", 100)  # faster, and no less strict
    verdicts = simulate_verdicts(replace(SCENARIOS[name], row_count=1000), 0, 400)
    assert (verdicts[:, -1] == 0).mean() >= 0.93


@pytest.mark.slow
def test_macro_f1_with_a_rare_class_keeps_the_false_verdict_rate(monkeypatch):
    monkeypatch.setattr(statistics, "_RESAMPLE_COUNT", 60)
    rng = np.random.default_rng(0)
    verdicts = []
    for _ in range(300):
        gold = rng.choice(4, 100, p=[0.5, 0.3, 0.15, 0.05])
        is_correct, _ = simulate_runs(rng, Scenario(row_count=100), 0)
        predicted = np.where(is_correct, gold, (gold + rng.integers(1, 4, is_correct.shape)) % 4)
        arms = (make_arm(gold, dict(enumerate(runs))) for runs in predicted[:2])
        verdicts.append(compare_arms(METRICS["classification"]["macro_f1"], *arms)["verdict"])
    assert verdicts.count("unclear") >= 0.93 * len(verdicts)


@pytest.mark.parametrize(("gain", "verdict"), [(0.07, "better"), (-0.07, "worse")])
def test_a_large_true_difference_is_detected(gain, verdict):
    comparisons = (
        compare_arms(ACCURACY, *simulate_accuracy_arms(seed, Scenario(), gain)) for seed in range(20)
    )
    assert sum(comparison["verdict"] == verdict for comparison in comparisons) >= 19


def test_interval_is_the_paired_t_interval_over_rows_when_seeds_agree():
    is_correct, _ = simulate_runs(np.random.default_rng(1), Scenario(seed_count=1, row_count=800), 0)
    arm_correct, reference_correct = is_correct[:2, 0].astype(int)
    expected = stats.ttest_rel(arm_correct, reference_correct).confidence_interval()
    arms = (
        make_arm(np.ones(800, int), dict.fromkeys([0, 1], run)) for run in (arm_correct, reference_correct)
    )
    assert compare_arms(ACCURACY, *arms)["interval"] == pytest.approx(list(expected), abs=0.003)


@pytest.mark.parametrize("is_paired", [False, True])
def test_interval_is_the_t_interval_over_seeds_when_rows_agree(is_paired):
    scores, reference_scores = [0.71, 0.80, 0.74], [0.70, 0.72, 0.69]
    run_t_test = stats.ttest_rel if is_paired else lambda *samples: stats.ttest_ind(*samples, equal_var=False)
    arms = map(make_constant_arm, (scores, reference_scores))
    comparison = compare_arms(MEAN_F1, *arms, is_paired=is_paired)
    expected = run_t_test(scores, reference_scores).confidence_interval()
    assert comparison["interval"] == pytest.approx(list(expected), abs=1e-5)


def test_shared_teachers_add_their_variance_unless_they_are_the_reference():
    teacher_scores = {"a": 0.70, "b": 0.76, "c": 0.73}
    students = make_constant_arm([0.78] * 3, teacher_scores=teacher_scores)
    reference = make_constant_arm([0.75] * 3)
    expected = stats.ttest_1samp(list(teacher_scores.values()), 0).confidence_interval()
    assert get_margin(compare_arms(MEAN_F1, students, reference)) == pytest.approx(np.ptp(expected) / 2, 1e-4)
    teachers = make_constant_arm(teacher_scores.values(), learner_keys=frozenset(teacher_scores))
    assert get_margin(compare_arms(MEAN_F1, students, teachers)) == pytest.approx(np.ptp(expected) / 2, 1e-4)


def test_a_shared_adaptation_widens_the_interval_unless_the_reference_has_it_too():
    arm = make_constant_arm([0.70, 0.76, 0.73], adaptation_keys=frozenset(["dapt"]))
    reference = make_constant_arm([0.75] * 3)
    shared_comparison = compare_arms(MEAN_F1, arm, replace(reference, adaptation_keys=arm.adaptation_keys))
    assert get_margin(shared_comparison) == pytest.approx(stats.t.ppf(0.975, 2) * 0.03 * np.sqrt(1 / 3), 1e-4)
    unshared_comparison = compare_arms(MEAN_F1, arm, reference)
    assert get_margin(unshared_comparison) == pytest.approx(
        stats.t.ppf(0.975, 2) * 0.03 * np.sqrt(1 / 3 + 1 / 4), 1e-4
    )


@pytest.mark.parametrize("is_paired", [False, True])
def test_a_shared_adaptation_counts_in_either_arm(is_paired):
    adapted = make_constant_arm([0.70, 0.76, 0.73], adaptation_keys=frozenset(["dapt"]))
    base = make_constant_arm([0.75] * 3)
    expected = stats.t.ppf(0.975, 2) * 0.03 * np.sqrt(1 / 3 + 1 / 4)
    for arms in ((adapted, base), (base, adapted)):
        assert get_margin(compare_arms(MEAN_F1, *arms, is_paired=is_paired)) == pytest.approx(expected, 1e-4)


def test_the_recommended_seed_count_is_that_of_a_power_analysis():
    comparison = compare_arms(MEAN_F1, *map(make_constant_arm, ([0.72, 0.74, 0.76], [0.70, 0.72, 0.74])))
    # A two-sample t-test needs 17 per group to detect one standard deviation with 80% power.
    assert comparison["resolution"] == {
        "difference": pytest.approx(0.02),
        "seeds": 17,
        "rows": None,
        "both": None,
    }


def test_the_recommended_row_count_detects_the_difference():
    scenario = Scenario(seed_count=1, row_count=200, seed_deviations=(0, 0), collapse_probabilities=(0, 0))

    def compare_deterministic_arms(seed, row_count, gain):
        arms = simulate_accuracy_arms(seed, replace(scenario, row_count=row_count), gain)
        return compare_arms(ACCURACY, *(replace(arm, is_deterministic=True) for arm in arms))

    resolution = compare_deterministic_arms(0, 200, 0.03)["resolution"]
    assert resolution["seeds"] is None
    verdicts = [
        compare_deterministic_arms(seed, resolution["rows"], resolution["difference"])["verdict"]
        for seed in range(60)
    ]
    assert 0.7 < verdicts.count("better") / len(verdicts) < 0.99


def test_seeds_are_matched_by_value_and_one_common_seed_gives_no_verdict():
    gold = np.arange(100) % 2
    arm = make_arm(gold, {1: gold, 2: 1 - gold})
    comparison = compare_arms(ACCURACY, arm, make_arm(gold, {0: gold, 1: 1 - gold}))
    assert (comparison["delta"], comparison["verdict"]) == (1.0, "unclear")
    assert "resolution" not in comparison


def test_two_rows_give_no_verdict():
    gold = np.arange(2)
    arms = (make_arm(gold, dict.fromkeys([0, 1], predicted)) for predicted in (gold, 1 - gold))
    assert compare_arms(ACCURACY, *arms)["verdict"] == "unclear"


def test_a_smaller_error_is_better_and_its_interval_is_in_the_labels_units(monkeypatch):
    monkeypatch.setattr(statistics, "_RESAMPLE_COUNT", 100)
    rng = np.random.default_rng(0)
    gold = rng.normal(0, 100, 400)
    arms = (
        make_arm(gold, {seed: gold + rng.normal(0, deviation, 400) for seed in range(3)})
        for deviation in (10, 50)
    )
    comparison = compare_arms(METRICS["regression"]["mae"], *arms)
    assert comparison["verdict"] == "better"
    assert comparison["interval"][0] < -40 * (2 / np.pi) ** 0.5 < comparison["interval"][1] < -20


def test_a_deterministic_arm_is_one_run_that_is_reused_for_every_seed(base_overrides):
    overrides = [*base_overrides, "seeds=[3,4]", "steps.weak={like: tfidf, c: [1e-12]}"]
    write_jsonl(Path("train.jsonl"), [*make_rows(90, 1), *make_rows(30, 7)[::3]])
    linear_arm, base, weak_arm = lit_adapt.train(None, [*overrides, "arms=[tfidf,base,weak]"])[
        "arms"
    ].values()
    assert (linear_arm["seeds"], linear_arm["std"], linear_arm["deterministic"]) == ([3], None, True)
    assert len(linear_arm["scores"]) == len(linear_arm["predictions"]) == 1
    assert (base["seeds"], base["deterministic"]) == ([3, 4], False)
    assert base["delta"] == pytest.approx(base["mean"] - linear_arm["mean"])
    assert (base["verdict"], weak_arm["verdict"]) == ("worse", "worse")
    few_shot_results = lit_adapt.train(None, [*overrides, "arms=[tfidf]", "task.shots=2"])
    assert few_shot_results["arms"]["tfidf"]["seeds"] == [3, 4]
