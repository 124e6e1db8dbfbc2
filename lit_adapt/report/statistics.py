"""Confidence intervals and verdicts for the difference between two arms.

An interval covers two independent sources of variance, whose margins add in squares (Banerjee's interval):

- Rows. The scored rows are resampled, identically for all runs.
- Seeds. Resampling two or three seeds would understate their variance, so this margin is Student's t,
  with Welch's degrees of freedom over the two arms.

Runs also disagree on single rows at random. This seed-by-row interaction inflates both estimates, so it is
subtracted from the first. It is known precisely, and therefore serves as a lower bound on the second.

Seed variance is not pooled over all arms of a run. With unequal variances that makes too many false
verdicts, and one collapsed seed in a third arm would hide every gain. benchmarks/verdicts.py measures both.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lit_adapt.metrics.scores import Metric
from lit_adapt.report.records import Comparison, Resolution, ScoreSummary, Verdict

SHARED_ADAPTATION_VARIANCE_RATIO = 0.25
"""The variance assumed for an adaptation that ran once, as a fraction of its learner's seed variance."""

_RESAMPLE_COUNT = 1000
_RESAMPLE_CHUNK_SIZE = 100
_QUANTILE = 0.975  # a two-sided 95% interval
_POWER_FACTOR = (1.96 + 0.84) / 1.96  # the difference that is detected with 80% power, in margins
_MIN_RELEVANT_DIFFERENCE = 0.01
_MAX_PROJECTED_SEEDS = 50
_PROJECTED_ROW_FACTORS = (1, 1.5, 2, 3, 4, 5, 7, 10, 15, 20, 30, 50, 100)


@dataclass(frozen=True)
class ArmRuns:
    """An arm's runs on the scored rows, and the training that they share. Keys identify stages."""

    statistics: Mapping[int, np.ndarray]
    """Per-example statistics, by seed."""
    is_deterministic: bool = False
    """Whether its result is independent of the seed, so that it has one run."""
    learner_keys: frozenset[str] = frozenset()
    adaptation_keys: frozenset[str] = frozenset()
    """The adaptation stages that ran once for all seeds."""
    teacher_scores: Mapping[str, float] = field(default_factory=dict)
    """The scores of the teachers that several seeds share, by key."""


@dataclass(frozen=True)
class _SeedVariance:
    """The variance between the scores of `seed_count` independent runs."""

    observed: float
    interaction: float
    """The part that is due to seed-by-row interaction, and a lower bound on the variance."""
    seed_count: int
    has_shared_adaptation: bool = False

    @property
    def main_effect(self) -> float:
        """The part that more rows would not reduce."""
        return max(self.observed - self.interaction, 0)


@dataclass(frozen=True)
class _VarianceModel:
    """The variance components of a difference between two arms' mean scores."""

    row_variance: float
    row_count: int
    seed_variances: list[_SeedVariance]
    is_bounded: bool
    """Whether one row changes a score by about 1 / `row_count` at most, unlike in an error metric."""

    def compute_margin(self, seed_factor: Any = 1.0, row_factor: Any = 1.0) -> Any:
        """Return the interval's half-width, with seeds and rows scaled by `seed_factor` and `row_factor`.

        The factors may be arrays. With more seeds, a shared adaptation counts as repeated for each seed.
        """
        from scipy import special  # slow to import, and a one-arm run never needs it

        row_count = self.row_count * row_factor
        row_quantile = special.stdtrit(np.maximum(row_count - 1, 1), _QUANTILE)
        row_margin = row_quantile * np.sqrt(self.row_variance / row_factor)
        if self.is_bounded:
            # The rule of three: resampling cannot show a disagreement that no row exhibits.
            row_margin = np.maximum(row_margin, 3 / row_count)
        variance = welch_denominator = np.zeros_like(row_margin)
        for source in self.seed_variances:
            seed_count = source.seed_count * seed_factor
            source_variance = (source.main_effect + source.interaction / row_factor) / seed_count
            if source.has_shared_adaptation:
                adaptation_count = np.where(seed_factor > 1, seed_count, 1)
                source_variance = (
                    source_variance + SHARED_ADAPTATION_VARIANCE_RATIO * source.main_effect / adaptation_count
                )
            variance = variance + source_variance
            welch_denominator = welch_denominator + source_variance**2 / (seed_count - 1)
        if not np.all(variance):
            return row_margin + np.zeros_like(variance)
        seed_margin = special.stdtrit(variance**2 / welch_denominator, _QUANTILE) * np.sqrt(variance)
        return np.hypot(row_margin, seed_margin)


def summarize_scores(scores: list[float]) -> ScoreSummary:
    """Return `scores` with their mean and sample standard deviation, which is None for a single score."""
    return {
        "scores": scores,
        "mean": compute_mean(scores),
        "std": float(np.std(scores, ddof=1)) if len(scores) > 1 else None,
    }


def compute_mean(scores: Sequence[float | None]) -> float | None:
    """Return the mean of `scores`, or None if there are none or any is missing."""
    return float(np.mean(np.array(scores))) if scores and None not in scores else None


def resample_scores(metric: Metric, runs: Sequence[np.ndarray]) -> np.ndarray:
    """Return the scores of `runs`, which are per-example statistics, shaped (runs, 1 + resamples).

    Column 0 is the score on the original rows. Each other column is the score on one bootstrap resample.
    """
    # Rows with the same statistics are interchangeable, so only their counts are resampled.
    rows = np.ascontiguousarray(np.hstack(runs))
    row_bytes = rows.view(f"V{rows[0].nbytes}")  # sorts many times faster than `np.unique(axis=0)`
    _, indices, counts = np.unique(row_bytes, return_index=True, return_counts=True)
    distinct_runs = np.hsplit(rows[indices], len(runs))

    def compute_scores(weights: np.ndarray) -> np.ndarray:
        return np.array([metric.compute_batch(run, weights) for run in distinct_runs])

    rng = np.random.default_rng(0)
    row_count = counts.sum()
    chunks = [compute_scores(counts[None])]
    for start in range(0, _RESAMPLE_COUNT, _RESAMPLE_CHUNK_SIZE):
        chunk_size = min(_RESAMPLE_CHUNK_SIZE, _RESAMPLE_COUNT - start)
        chunks.append(compute_scores(rng.multinomial(row_count, counts / row_count, chunk_size)))
    return np.hstack(chunks)


def compare_arms(metric: Metric, arm: ArmRuns, reference: ArmRuns, *, is_paired: bool = False) -> Comparison:
    """Return the mean difference of `arm` from `reference` in `metric`, its 95% interval and the verdict.

    Only the seeds that both arms finished count, and without any there is no verdict. With `is_paired`, a
    seed also determines the training rows, which correlates the arms' scores, so the seed variance is that
    of the paired differences.
    """
    arm_runs = _select_runs(arm, reference)
    reference_runs = _select_runs(reference, arm)
    if not (arm_runs and reference_runs):
        return {"delta": None, "interval": None, "verdict": None}
    scores, reference_scores = np.split(resample_scores(metric, arm_runs + reference_runs), [len(arm_runs)])
    if is_paired and len(scores) == len(reference_scores):
        seed_variances = _estimate_paired_variances(scores - reference_scores, arm, reference)
    else:
        seed_variances = _estimate_seed_variances(scores, arm, reference)
        seed_variances += _estimate_seed_variances(reference_scores, reference, arm)
    differences = scores.mean(axis=0) - reference_scores.mean(axis=0)
    interaction = sum(source.interaction / source.seed_count for source in seed_variances)
    row_variance = max(float(differences[1:].var(ddof=1)) - interaction, 0)
    if len(seed_variances) == 1:
        # The lower bound protects Welch's approximation. One source has an exact t distribution.
        (source,) = seed_variances
        seed_variances = [replace(source, interaction=min(source.interaction, source.observed))]
    model = _VarianceModel(row_variance, len(arm_runs[0]), seed_variances, metric.higher_is_better)

    # With one seed, an arm's effect is confounded with that seed's.
    has_enough_seeds = bool(seed_variances) or (arm.is_deterministic and reference.is_deterministic)
    delta = float(differences[0])
    margin = float(model.compute_margin())
    verdict: Verdict = "unclear"
    if has_enough_seeds and abs(delta) > margin:
        verdict = "better" if metric.get_signed_score(delta) > 0 else "worse"
    max_difference = 1.0 if metric.is_fraction else np.inf
    interval = np.clip([delta - margin, delta + margin], -max_difference, max_difference).tolist()
    comparison: Comparison = {"delta": delta, "interval": interval, "verdict": verdict}
    if has_enough_seeds and verdict == "unclear":
        unit = 1 if metric.higher_is_better else float(reference_scores[:, 0].mean())
        difference = max(abs(delta), _MIN_RELEVANT_DIFFERENCE * unit)
        comparison["resolution"] = _find_resolution(
            model, difference, max(len(scores), len(reference_scores))
        )
    return comparison


def _select_runs(arm: ArmRuns, other_arm: ArmRuns) -> list[np.ndarray]:
    """Return the statistics of the runs of `arm` that are compared with `other_arm`, ordered by seed."""
    is_any_deterministic = arm.is_deterministic or other_arm.is_deterministic
    seeds = [seed for seed in sorted(arm.statistics) if is_any_deterministic or seed in other_arm.statistics]
    return [arm.statistics[seed] for seed in seeds]


def _estimate_seed_variances(scores: np.ndarray, arm: ArmRuns, other_arm: ArmRuns) -> list[_SeedVariance]:
    """Return the sources of seed variance that `arm` adds to its difference from `other_arm`.

    `scores` are shaped (runs, 1 + resamples). Training that both arms share cancels in the difference.
    """
    if len(scores) < 2:
        return []
    centered = scores[:, 1:] - scores[:, 1:].mean(axis=1, keepdims=True)
    interaction = float(centered.var(axis=0, ddof=1).mean())
    sources = [_SeedVariance(float(scores[:, 0].var(ddof=1)), interaction, len(scores))]
    # The variance between students omits that of their shared teachers, and they may inherit all of it.
    # If the teachers are the runs of `other_arm`, it is counted there, and any inherited part would cancel.
    is_counted = arm.teacher_scores.keys() <= other_arm.learner_keys | other_arm.teacher_scores.keys()
    if len(arm.teacher_scores) > 1 and not is_counted:
        teacher_scores = np.array(list(arm.teacher_scores.values()))
        sources.append(_SeedVariance(float(teacher_scores.var(ddof=1)), interaction, len(teacher_scores)))
    if not arm.adaptation_keys <= other_arm.adaptation_keys:
        # The last source is the first learner after the adaptation.
        sources[-1] = replace(sources[-1], has_shared_adaptation=True)
    return sources


def _estimate_paired_variances(
    differences: np.ndarray, arm: ArmRuns, reference: ArmRuns
) -> list[_SeedVariance]:
    """Return the sources of seed variance of the paired `differences`, with either arm's shared training."""
    if len(differences) < 2:
        return []
    source, *teacher_sources = _estimate_seed_variances(differences, arm, reference)
    reference_source, *reference_teacher_sources = _estimate_seed_variances(differences, reference, arm)
    has_shared_adaptation = source.has_shared_adaptation or reference_source.has_shared_adaptation
    return [
        replace(source, has_shared_adaptation=has_shared_adaptation),
        *teacher_sources,
        *reference_teacher_sources,
    ]


def _find_resolution(model: _VarianceModel, difference: float, seed_count: int) -> Resolution:
    """Return the minimum seed and row counts with which `model` detects `difference` with 80% power."""
    seed_counts = np.arange(seed_count, max(seed_count, _MAX_PROJECTED_SEEDS) + 1)
    row_factors = np.array(_PROJECTED_ROW_FACTORS)
    margins = model.compute_margin(seed_counts[:, None] / seed_count, row_factors)
    is_sufficient = np.broadcast_to(
        _POWER_FACTOR * margins <= difference, (len(seed_counts), len(row_factors))
    )
    row_counts = np.ceil(model.row_count * row_factors).astype(int)
    resolution: Resolution = {"difference": difference, "seeds": None, "rows": None, "both": None}
    if is_sufficient[:, 0].any():
        resolution["seeds"] = int(seed_counts[is_sufficient[:, 0].argmax()])
    if is_sufficient[0].any():
        resolution["rows"] = int(row_counts[is_sufficient[0].argmax()])
    if is_sufficient.any() and not (resolution["seeds"] or resolution["rows"]):
        costs = np.where(is_sufficient, np.outer(seed_counts, row_factors), np.inf)
        seed_index, row_index = np.unravel_index(costs.argmin(), costs.shape)
        resolution["both"] = [int(seed_counts[seed_index]), int(row_counts[row_index])]
    return resolution
