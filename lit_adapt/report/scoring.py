"""Computes arms' scores and verdicts from their per-example statistics."""

from collections.abc import Mapping

import numpy as np

from lit_adapt.datasets.folds import select_fold
from lit_adapt.datasets.split import Split
from lit_adapt.datasets.task import Task
from lit_adapt.metrics.scores import METRICS, count_entities
from lit_adapt.report.records import ArmResult, Comparison, EntityTypeScores
from lit_adapt.report.statistics import ArmRuns, compare_arms, compute_mean, summarize_scores


def find_overlapping_rows(task: Task, split: Split) -> np.ndarray:
    """Return, for each row of `split`, whether its text is in a split that trained or selected the model."""
    is_overlapping = find_training_overlaps(task, split)
    if task.dev and split is not task.dev:
        is_overlapping |= np.array(split.find_overlaps(task.dev), bool)
    return is_overlapping


def find_training_overlaps(task: Task, split: Split) -> np.ndarray:
    """Return, for each row of `split`, whether the model that predicts it was trained on its text."""
    if not (task.folds and split is task.dev):
        return np.array(split.find_overlaps(task.train), bool)
    is_overlapping = np.zeros(len(split), bool)
    for fold_index, row_indices in enumerate(task.folds):
        fold_task = select_fold(task, fold_index)
        is_overlapping[row_indices] = fold_task.scored_split.find_overlaps(fold_task.train)
    return is_overlapping


def score_arms(task: Task, metric_name: str, arms: Mapping[str, ArmRuns]) -> dict[str, ArmResult]:
    """Score each of `arms` on the scored split of `task`, and compare it with the first in `metric_name`."""
    metrics = METRICS[task.scored_split.type]
    metric = metrics[metric_name]
    is_held_out = ~find_overlapping_rows(task, task.scored_split)
    reference_name, reference = next(iter(arms.items()))
    results = {}
    for name, arm in arms.items():
        runs = list(arm.statistics.values())
        comparison: Comparison = {"delta": None, "interval": None, "verdict": None}
        if name != reference_name:
            comparison = compare_arms(metric, arm, reference, is_paired=bool(task.shots))
        arm_result: ArmResult = {
            **summarize_scores(list(map(metric, runs))),
            "means": {
                key: compute_mean(list(map(compute_metric, runs))) for key, compute_metric in metrics.items()
            },
            **comparison,
        }
        if is_held_out.any() and not is_held_out.all():
            arm_result["without_repeats"] = summarize_scores([metric(run[is_held_out]) for run in runs])
        if task.scored_split.type == "ner" and runs:
            arm_result["types"] = _score_entity_types(
                task.labels, np.stack(list(map(count_entities, runs)), axis=1)
            )
        results[name] = arm_result
    return results


def _score_entity_types(entity_types: list[str], counts: np.ndarray) -> dict[str, EntityTypeScores]:
    """Return the scores of `entity_types` averaged over seeds, from `counts` shaped (3, seeds, types)."""
    correct, gold, predicted = counts
    precision, recall, f1 = (
        (correct / denominator.clip(min=0.5)).mean(axis=0).tolist()
        for denominator in (predicted, gold, (gold + predicted) / 2)
    )
    return {
        name: {
            "gold": int(gold[0, index]),
            "precision": precision[index],
            "recall": recall[index],
            "f1": f1[index],
        }
        for index, name in enumerate(entity_types)
    }
