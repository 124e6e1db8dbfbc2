"""Builds a run's results from its plan and its finished stages."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from statistics import fmean
from typing import Any, cast

import numpy as np

from lit_adapt.config.loader import get_builtin_name
from lit_adapt.datasets.task import Task
from lit_adapt.formats.spans.records import find_nested_spans
from lit_adapt.launch.local import StageResult
from lit_adapt.launch.self_training_results import collect_shared_teacher_scores, describe_self_training
from lit_adapt.launch.sweep_results import describe_sweeps
from lit_adapt.metrics.scores import METRICS
from lit_adapt.pipeline.chain import Chain
from lit_adapt.pipeline.graph import Plan
from lit_adapt.pipeline.learners import LearnerArguments
from lit_adapt.pipeline.stage import (
    KEY_LENGTH,
    MODEL_DIRECTORY,
    STATISTICS_FILE,
    Stage,
    TrainingArguments,
    compute_digest,
    sort_topologically,
)
from lit_adapt.registry import get_steps
from lit_adapt.report.records import (
    RESULTS_FORMAT,
    ArmResult,
    Calibration,
    CorpusRecord,
    Failure,
    Results,
    SnapshotCurve,
    StageRecord,
    StepRecord,
    TaskRecord,
)
from lit_adapt.report.scoring import find_overlapping_rows, find_training_overlaps, score_arms
from lit_adapt.report.statistics import ArmRuns, compute_mean
from lit_adapt.training.loggers.history import read_loss_curve

_VERSIONED_PACKAGES = ("lit-adapt", "torch", "lightning", "transformers")


@dataclass(frozen=True)
class ExecutedPlan:
    """A plan with the result of each of its stages, by key."""

    plan: Plan
    stage_results: Mapping[str, StageResult]

    @cached_property
    def failures(self) -> list[Failure]:
        errors = ((stage, self.stage_results[stage.key].error) for stage in self.plan.stages)
        return [{"stage": stage.name, "error": error} for stage, error in errors if error]

    @cached_property
    def finished_chains(self) -> dict[str, list[Chain]]:
        """Each arm's distinct chains whose required stages finished."""
        return {
            arm: [
                chain
                for chain in _get_distinct_chains(chains)
                if all(map(self.is_finished, chain.required_stages))
            ]
            for arm, chains in self.plan.arms.items()
        }

    def is_finished(self, stage: Stage | None) -> bool:
        """Return whether `stage` succeeded or was reused."""
        return stage is not None and self.stage_results[stage.key].summary is not None

    def get_summary(self, stage: Stage | None) -> dict[str, Any]:
        """Return the summary of `stage`, which is empty unless it finished."""
        return (stage and self.stage_results[stage.key].summary) or {}

    def read_statistics(self, evaluation: Stage | None) -> np.ndarray:
        """Return the per-example statistics that the finished stage `evaluation` wrote."""
        return np.load(self.plan.store.get_directory(cast(Stage, evaluation)) / STATISTICS_FILE)

    def describe_stage(self, stage: Stage) -> StageRecord:
        """Return the record of the finished `stage`."""
        directory = self.plan.store.get_directory(stage)
        identity = {"name": stage.name, "step": stage.step, "reused": self.stage_results[stage.key].reused}
        files = {"dir": str(directory), "curve": read_loss_curve(directory)}
        return cast(StageRecord, identity | self.get_summary(stage) | files)


def build_results(execution: ExecutedPlan) -> Results:
    """Return the content of `results.json` for `execution`."""
    plan = execution.plan
    results: Results = {
        "format": RESULTS_FORMAT,
        "metric": None,
        "split": None,
        "best": None,
        "arms": {arm: _describe_models(execution, arm) for arm in plan.arms},
        "corpora": {step: _describe_corpora(plan, step) for step in plan.corpora},
        "stages": list(map(execution.describe_stage, filter(execution.is_finished, plan.stages))),
        "failures": execution.failures,
        "key": plan.key,
        "debug": plan.config.debug,
        "run_dir": str(plan.run_dir),
        "run_dir_setting": plan.config.run_dir,
        "versions": {package: version(package) for package in _VERSIONED_PACKAGES},
    }
    task = plan.task
    if task:
        results["task"] = _describe_task(plan, task)
    if task and task.scored_split:
        runs = {arm: _collect_runs(execution, arm) for arm in plan.arms}
        for arm, scores in score_arms(task, plan.config.task.metric, runs).items():
            details = _describe_evaluations(execution, task, arm, runs[arm])
            results["arms"][arm] = scores | details | results["arms"][arm]
        has_held_out_test = task.test and results["task"]["repeats_of_dev"] < len(task.test)
        results["metric"] = plan.config.task.metric
        results["split"] = "test" if has_held_out_test else "dev"
        results["best"] = _select_best_arm(plan, results["arms"])
        results["snapshots"] = _build_snapshot_curves(execution)
    return results


def get_predictions_name(arm: str, seed: int) -> str:
    """Return the path of the exported predictions of `arm` and `seed`, relative to the run directory."""
    return f"predictions/{arm}/seed-{seed}.jsonl"


def _is_deterministic(chains: list[Chain]) -> bool:
    """Return whether an arm's scored `chains` are the same run for every seed."""
    keys = {chain.evaluation and chain.evaluation.key for chain in chains}
    return len(keys) == 1 and None not in keys and (len(chains) > 1 or not chains[0].is_seeded)


def _get_distinct_chains(chains: list[Chain]) -> list[Chain]:
    return chains[:1] if _is_deterministic(chains) else chains


def _describe_models(execution: ExecutedPlan, arm: str) -> ArmResult:
    """Return the seeds and models of `arm`. It exports the seed that is best on dev, or else the first."""
    plan = execution.plan
    chains = execution.finished_chains[arm]
    directories = [
        plan.store.get_directory(cast(Stage, chain.model_stage)) / MODEL_DIRECTORY for chain in chains
    ]
    dev_scores = [execution.get_summary(chain.dev_stage).get("dev_score") for chain in chains]
    arm_result: ArmResult = {
        "seeds": [chain.seed for chain in chains],
        "models": list(map(str, directories)),
        "model": None,
    }
    if chains:
        best_index = 0 if None in dev_scores else dev_scores.index(max(dev_scores, key=plan.get_signed_score))
        arm_result["model"] = str(plan.run_dir / "models" / arm)
        arm_result["seed"] = chains[best_index].seed
        arm_result["base_model"] = _get_base_model_name(cast(Stage, chains[0].model_stage))
        arm_result["steps"] = _describe_steps(plan, chains[0])
    if plan.task and plan.task.scored_split:
        arm_result["dev_scores"] = dev_scores
    return arm_result


def _get_base_model_name(stage: Stage) -> str | None:
    """Return the hub name or the absolute path of the pretrained model from which `stage` descends."""
    model = stage.base_model
    return str(model.directory or model.name) if model else None


def _describe_steps(plan: Plan, chain: Chain) -> list[StepRecord]:
    definitions = get_steps(plan.config.task.type)
    stages = sort_topologically([chain.model_stage])
    # A step is described by the training stage with the most texts, such as a student.
    sizes = {
        stage.step: stage.size_description
        for stage in sorted(stages, key=lambda stage: (stage.resource == "ranks", stage.text_count or 0))
    }
    return [
        {
            "name": step,
            "description": definitions[get_builtin_name(step, plan.config.steps)].description,
            "size": sizes.get(step, ""),
        }
        for step in chain.steps
    ]


def _collect_runs(execution: ExecutedPlan, arm: str) -> ArmRuns:
    """Return the statistics of the finished seeds of `arm`, and the training that those seeds share."""
    chains = execution.finished_chains[arm]
    stages = sort_topologically(chain.evaluation for chain in chains)
    keys_by_seed = [{stage.key for stage in sort_topologically([chain.evaluation])} for chain in chains]
    return ArmRuns(
        statistics={chain.seed: execution.read_statistics(chain.evaluation) for chain in chains},
        is_deterministic=_is_deterministic(execution.plan.arms[arm]),
        learner_keys=frozenset(
            stage.key for stage in stages if isinstance(stage.arguments, LearnerArguments)
        ),
        adaptation_keys=frozenset(
            stage.key
            for stage in stages
            if _is_adaptation(stage) and len(chains) > 1 and all(stage.key in keys for keys in keys_by_seed)
        ),
        teacher_scores=collect_shared_teacher_scores(chains, execution.get_summary),
    )


def _is_adaptation(stage: Stage) -> bool:
    """Return whether `stage` is stochastic training that precedes a learner."""
    return isinstance(stage.arguments, TrainingArguments) and not isinstance(
        stage.arguments, LearnerArguments
    )


def _describe_evaluations(execution: ExecutedPlan, task: Task, arm: str, runs: ArmRuns) -> ArmResult:
    """Return the prediction files, diagnostics, cost and further test scores of `arm`."""
    plan = execution.plan
    chains = execution.finished_chains[arm]
    required_stages = [stage for chain in chains for stage in chain.required_stages]
    arm_result: ArmResult = {
        "deterministic": runs.is_deterministic,
        "predictions": [str(plan.run_dir / get_predictions_name(arm, chain.seed)) for chain in chains],
        "collapsed": [chain.seed for chain in chains if execution.get_summary(chain.evaluation)["collapsed"]],
        "seconds": _sum_seconds(execution, required_stages),
        "shared_variance": [],
    }
    if sweeps := plan.sweeps.get(arm):
        arm_result["sweep"] = describe_sweeps(sweeps, execution.get_summary)
        trial_stages = [stage for sweep in sweeps for stage in sweep.list_stages()]
        arm_result["seconds"] = _sum_seconds(execution, [*trial_stages, *required_stages])
    if runs.adaptation_keys:
        arm_result["shared_variance"].append("adaptation")
    if runs.teacher_scores:
        arm_result["shared_variance"].append("teachers")
    calibrations = [execution.get_summary(chain.evaluation).get("calibration") for chain in chains]
    if calibrations and all(calibrations):
        arm_result["calibration"] = _average_calibrations(cast(list[Calibration], calibrations))
    if self_training := describe_self_training(chains, execution.get_summary):
        arm_result["self_training"] = self_training
    if published := (plan.config.published or {}).get(arm):
        arm_result["published"] = str(published)
    metric = METRICS[task.scored_split.type][plan.config.task.metric]
    for name in task.more_tests:
        evaluations = (chain.extra_evaluations[name] for chain in _get_distinct_chains(plan.arms[arm]))
        scores = [
            metric(execution.read_statistics(stage)) for stage in filter(execution.is_finished, evaluations)
        ]
        arm_result.setdefault("more_tests", {})[name] = compute_mean(scores)
    return arm_result


def _average_calibrations(calibrations: list[Calibration]) -> Calibration:
    return {
        "error": fmean(calibration["error"] for calibration in calibrations),
        "error_before": compute_mean([calibration["error_before"] for calibration in calibrations]),
        "coverage": calibrations[0]["coverage"],
        "accuracy": np.mean([calibration["accuracy"] for calibration in calibrations], axis=0).tolist(),
    }


def _sum_seconds(execution: ExecutedPlan, stages: Iterable[Stage | None]) -> float:
    """Return the total time of `stages` and of all their upstream stages, each counted once."""
    return sum(execution.get_summary(stage).get("seconds", 0) for stage in sort_topologically(stages))


def _select_best_arm(plan: Plan, arms: Mapping[str, ArmResult]) -> str | None:
    """Return the name of the one of `arms` with the best mean dev score, or None if none has dev scores."""
    dev_means = {name: compute_mean(arm["dev_scores"]) for name, arm in arms.items()}
    candidates = [name for name, mean in dev_means.items() if mean is not None]
    return max(candidates, key=lambda name: plan.get_signed_score(dev_means[name]), default=None)


def _build_snapshot_curves(execution: ExecutedPlan) -> list[SnapshotCurve]:
    """Return a curve for each arm and step with snapshots, over the seeds that finished all of its points."""
    token_counts: dict[tuple[str, str], list[list[int]]] = {}
    dev_scores: dict[tuple[str, str], list[list[float]]] = {}
    for arm, step, adaptation, learners in execution.plan.branches:
        if all(map(execution.is_finished, learners)):
            summary = execution.get_summary(adaptation)
            snapshot_tokens = (snapshot["tokens"] for snapshot in summary["snapshots"])
            token_counts.setdefault((arm, step), []).append([0, *snapshot_tokens, summary["tokens"]])
            scores = [execution.get_summary(learner)["dev_score"] for learner in learners]
            dev_scores.setdefault((arm, step), []).append(scores)
    return [
        {
            "arm": arm,
            "step": step,
            "tokens": [round(fmean(counts)) for counts in zip(*token_counts[arm, step], strict=True)],
            "dev_scores": list(map(list, zip(*dev_scores[arm, step], strict=True))),
        }
        for arm, step in dev_scores
    ]


def _describe_corpora(plan: Plan, step: str) -> CorpusRecord:
    corpora = plan.corpora[step]
    return {
        "texts": sum(corpus.num_texts for corpus in corpora),
        "digest": compute_digest([corpus.identity for corpus in corpora]),
        "evaluation_texts_removed": sum(corpus.contaminated_text_count for corpus in corpora),
        "per_seed": getattr(plan.config.steps[step], "per_seed", None),
    }


def _describe_task(plan: Plan, task: Task) -> TaskRecord:
    splits = {"train": task.train, "dev": task.dev, "test": task.test}
    scored_split = task.scored_split
    nested_spans = map(find_nested_spans, scored_split.labels if scored_split.type == "ner" else ())
    record: TaskRecord = {
        "type": scored_split.type,
        "labels": task.labels,
        "rows": {name: len(split) for name, split in splits.items() if split},
        "nested": sum(map(len, nested_spans)),
        "shots": task.shots,
        "dev_is_from_train": task.dev_is_from_train,
        "repeats_of_train": int(find_training_overlaps(task, scored_split).sum()),
        "repeats_of_dev": sum(task.test.find_overlaps(task.dev))
        if task.test and task.dev and not task.folds
        else 0,
        "seen_rows": int(find_overlapping_rows(task, scored_split).sum()),
        "more_tests_seen": {
            name: int(find_overlapping_rows(task, split).sum()) for name, split in task.more_tests.items()
        },
        "train_digest": task.train.identity[:KEY_LENGTH],
    }
    if task.folds:
        record["folds"] = len(task.folds)
        record["refit"] = plan.config.task.refit
    return record
