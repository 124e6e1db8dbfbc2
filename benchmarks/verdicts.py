"""The false-verdict rate and the power of the report's verdicts, on simulated classifiers.

    python benchmarks/verdicts.py [--trials 2000]

A run predicts a row correctly if a sum of normal variables is positive: the row's difficulty, an arm-by-row
effect, a seed effect and seed-by-row noise. The defaults imitate a measured task (RCT with 500 labels):
76% accuracy, and two seeds that differ in correctness on 10% of the rows. Three methods get the same runs:

- paired: release 0.1.0, which adds a t margin of the paired seed differences to the rows' margin.
- pooled: seed variance pooled over all four arms of a run, which was considered and rejected.
- current: `lit_adapt.report.statistics.compare_arms`.
"""

import argparse
from dataclasses import dataclass

import numpy as np
from scipy import special

from lit_adapt.metrics.scores import METRICS, compute_label_statistics
from lit_adapt.report.statistics import ArmRuns, compare_arms

ACCURACY = 0.76
ARM_BY_ROW_DEVIATION = 0.25
SEED_BY_ROW_DEVIATION = 0.3
LATENT_DEVIATION = float(np.linalg.norm([1, ARM_BY_ROW_DEVIATION, SEED_BY_ROW_DEVIATION]))
COLLAPSED_ACCURACY = 0.35
TEACHER_COUNT = 3
STUDENT_DEVIATION = 0.003
METHODS = ("paired", "pooled", "current")


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A run of four arms, of which the first is compared with the second. Deviations are in accuracy."""

    seed_count: int = 3
    row_count: int = 2000
    seed_deviations: tuple[float, ...] = (0.008,) * 4
    collapse_probabilities: tuple[float, ...] = (0,) * 4
    draw_deviation: float = 0
    """The standard deviation of a seed effect that all arms share, as with `task.shots`."""
    adaptation_ratio: float = 0
    """The variance of the first arm's shared adaptation, as a fraction of its seed variance."""
    teachers: str | None = None
    """The first arm's students inherit the mean seed effect of `separate` teachers, or of the `reference`."""


SCENARIOS = {
    "3 seeds, 2,000 rows": Scenario(),
    "2 seeds": Scenario(seed_count=2),
    "5 seeds": Scenario(seed_count=5),
    "300 rows": Scenario(row_count=300),
    "Seed deviation 0.3": Scenario(seed_deviations=(0.003,) * 4),
    "Seed deviation 2.0": Scenario(seed_deviations=(0.02,) * 4),
    "Deviations 2.4 and 0.6": Scenario(seed_deviations=(0.024, 0.006, 0.006, 0.006)),
    "15% of all seeds collapse": Scenario(collapse_probabilities=(0.15,) * 4),
    "30% collapse in other arms": Scenario(collapse_probabilities=(0, 0, 0.3, 0.3)),
    "Each seed draws its shots": Scenario(draw_deviation=0.02),
    "Teachers are the reference": Scenario(teachers="reference"),
    "Separate teachers, deviation 2.0": Scenario(teachers="separate", seed_deviations=(0.02, *(0.008,) * 3)),
    "Shared adaptation, ratio 0.25": Scenario(adaptation_ratio=0.25),
    "Shared adaptation, ratio 1": Scenario(adaptation_ratio=1),
}


def simulate_runs(
    rng: np.random.Generator, scenario: Scenario, gain: float
) -> tuple[np.ndarray, list[float]]:
    """Return whether each prediction is correct, shaped (arms, seeds, rows), and the teachers' scores.

    The first arm's expected accuracy exceeds the second's by `gain`.
    """
    deviations = np.array(scenario.seed_deviations)
    shape = len(deviations), scenario.seed_count
    accuracies = ACCURACY + rng.normal(0, deviations[:, None], shape)
    teacher_accuracies = ACCURACY + rng.normal(0, deviations[0], TEACHER_COUNT)
    if scenario.teachers:
        inherited = accuracies[1].mean() if scenario.teachers == "reference" else teacher_accuracies.mean()
        accuracies[0] = inherited + rng.normal(0, STUDENT_DEVIATION, scenario.seed_count)
    accuracies[0] += gain + rng.normal(0, deviations[0] * np.sqrt(scenario.adaptation_ratio))
    accuracies += rng.normal(0, scenario.draw_deviation, scenario.seed_count)
    accuracies[rng.random(shape) < np.array(scenario.collapse_probabilities)[:, None]] = COLLAPSED_ACCURACY
    row_effects = rng.normal(0, 1, scenario.row_count)

    def simulate_arm(arm_accuracies: np.ndarray) -> np.ndarray:
        latent = row_effects + rng.normal(0, ARM_BY_ROW_DEVIATION, scenario.row_count)
        latent = latent + rng.normal(0, SEED_BY_ROW_DEVIATION, (len(arm_accuracies), scenario.row_count))
        return latent + LATENT_DEVIATION * special.ndtri(arm_accuracies)[:, None] > 0

    teacher_scores = simulate_arm(teacher_accuracies).mean(axis=1) if scenario.teachers == "separate" else []
    return np.array(list(map(simulate_arm, accuracies))), list(teacher_scores)


def compute_margins(scenario: Scenario, is_correct: np.ndarray, teacher_scores: list[float]) -> list[float]:
    """Return the half-width of the 95% interval of each of `METHODS`."""
    arm_count, seed_count, row_count = is_correct.shape
    scores = is_correct.mean(axis=2)
    row_differences = is_correct[0].mean(axis=0) - is_correct[1].mean(axis=0)
    row_variance = row_differences.var(ddof=1) / row_count  # what the bootstrap estimates for accuracy

    paired_error = (scores[0] - scores[1]).std(ddof=1) / np.sqrt(seed_count)
    row_margin = max(1.96 * np.sqrt(row_variance), 3 / row_count)
    paired_margin = np.hypot(row_margin, special.stdtrit(seed_count - 1, 0.975) * paired_error)

    interaction = is_correct[:2].var(axis=1, ddof=1).mean() / row_count
    pooled_variance = 2 * max(scores.var(axis=1, ddof=1).mean(), interaction) / seed_count
    pooled_margin = np.hypot(
        1.96 * np.sqrt(max(row_variance - 2 * interaction / seed_count, 0)),
        special.stdtrit(arm_count * (seed_count - 1), 0.975) * np.sqrt(pooled_variance),
    )

    gold = np.ones(row_count, np.int8)
    arm_statistics, reference_statistics = (
        {seed: compute_label_statistics(gold, run) for seed, run in enumerate(runs)}
        for runs in is_correct[:2]
    )
    arm = ArmRuns(
        arm_statistics,
        adaptation_keys=frozenset(["adaptation"] if scenario.adaptation_ratio else []),
        teacher_scores={f"teacher {index}": score for index, score in enumerate(teacher_scores)},
    )
    metric = METRICS["classification"]["accuracy"]
    comparison = compare_arms(
        metric, arm, ArmRuns(reference_statistics), is_paired=scenario.draw_deviation > 0
    )
    return [paired_margin, pooled_margin, comparison["interval"][1] - comparison["delta"]]


def simulate_verdicts(scenario: Scenario, gain: float, trial_count: int) -> np.ndarray:
    """Return 1 for better, -1 for worse and 0 for unclear, shaped (trials, methods)."""
    rng = np.random.default_rng(0)
    verdicts = np.zeros((trial_count, len(METHODS)), int)
    for trial in range(trial_count):
        is_correct, teacher_scores = simulate_runs(rng, scenario, gain)
        delta = is_correct[0].mean() - is_correct[1].mean()
        margins = compute_margins(scenario, is_correct, teacher_scores)
        verdicts[trial] = np.sign(delta) * (abs(delta) > np.array(margins))
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--trials", type=int, default=2000, help="with no difference; a quarter as many with a gain"
    )
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS), metavar="NAME")
    arguments = parser.parse_args()
    trial_count = arguments.trials
    header = ["Scenario", *(f"{name}: unclear" for name in METHODS), *(f"{name}: found" for name in METHODS)]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name in arguments.scenarios:
        scenario = SCENARIOS[name]
        unclear_rates = (simulate_verdicts(scenario, 0, trial_count) == 0).mean(axis=0)
        detection_rates = (simulate_verdicts(scenario, 0.02, trial_count // 4) == 1).mean(axis=0)
        cells = [*(f"{rate:.1%}" for rate in unclear_rates), *(f"{rate:.0%}" for rate in detection_rates)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
