"""The report's tables. A builder returns None if the results have no data for its table."""

from collections.abc import Sequence

import numpy as np

from lit_adapt.metrics.scores import METRICS
from lit_adapt.report.formatting import (
    Matrix,
    Table,
    format_curve_name,
    format_dev_split,
    format_duration,
    format_interval,
    format_overlap,
    format_score,
    format_score_title,
    format_settings,
    format_split,
    get_score_scale,
    is_percentage,
)
from lit_adapt.report.records import Results, StageRecord
from lit_adapt.report.statistics import compute_mean

_LISTED_COVERAGES = (0.5, 0.8, 1.0)


def build_tables(results: Results) -> dict[str, Table | None]:
    """Return every table of `results`, keyed by its file name in `tables/`."""
    transfer_matrix = build_transfer_matrix(results)
    return {
        "comparison": build_comparison_table(results),
        "transfer": transfer_matrix.to_table() if transfer_matrix else None,
        "metrics": _build_metrics_table(results),
        "types": build_entity_type_table(results),
        "calibration": _build_calibration_table(results),
        "sweep": _build_sweep_table(results),
        "self_training": _build_self_training_table(results),
        "snapshots": _build_snapshot_table(results),
        "patterns": build_pattern_table(results),
        "training": _build_training_table(results),
    }


def build_detail_tables(results: Results) -> list[Table]:
    """Return the tables of `results` other than the comparison."""
    return [table for name, table in build_tables(results).items() if table and name != "comparison"]


def build_comparison_table(results: Results) -> Table | None:
    """Return each arm's score, its difference from the reference arm, its verdict and its cost."""
    if results["metric"] is None:
        return None
    arms = results["arms"]
    header = ["arm", "seeds", "mean", "std", "delta", "95% interval", "verdict", "cost"]
    rows = [
        [
            name,
            str(len(arm["scores"])),
            format_score(results, arm["mean"]),
            format_score(results, arm["std"]),
            format_score(results, arm["delta"], "+"),
            format_interval(results, arm["interval"]),
            (arm["verdict"] or "-") if arm["scores"] else "failed",
            format_duration(arm["seconds"]),
        ]
        for name, arm in arms.items()
    ]
    if any("published" in arm for arm in arms.values()):
        header.append("published")
        for row, arm in zip(rows, arms.values(), strict=True):
            row.append(arm.get("published", "-"))
    reference_suffix = f", against {next(iter(arms))}" if len(arms) > 1 else ""
    return Table(format_score_title(results) + reference_suffix, header, rows)


def build_transfer_matrix(results: Results) -> Matrix | None:
    """Return each arm's mean score on the scored split and on each of `task.more_tests`."""
    arms = {name: arm for name, arm in results["arms"].items() if "more_tests" in arm}
    if not arms:
        return None
    scores = np.array([[arm["mean"], *arm["more_tests"].values()] for arm in arms.values()], float)
    overlap_counts = results["task"].get("more_tests_seen", {})
    test_names = next(iter(arms.values()))["more_tests"]
    columns = [
        format_split(results),
        *(name + format_overlap(overlap_counts.get(name)) for name in test_names),
    ]
    title = format_score_title(results, "each test set")
    format_spec = ".1f" if is_percentage(results) else ".5g"
    return Matrix(title, list(arms), columns, get_score_scale(results) * scores, format_spec)


def _build_metrics_table(results: Results) -> Table | None:
    if results["metric"] is None or results["task"]["type"] in ("classification", "multiple_choice"):
        return None
    task = results["task"]
    metric_names = [name for name in METRICS[task["type"]] if name != "nested_recall" or task["nested"]]
    rows = [
        [arm_name, *(format_score(results, arm["means"][name], metric_name=name) for name in metric_names)]
        for arm_name, arm in results["arms"].items()
    ]
    header = [f"{name} %" if is_percentage(results, name) else name for name in metric_names]
    return Table(f"All metrics on {format_split(results)}", ["arm", *header], rows)


def build_entity_type_table(results: Results) -> Table | None:
    """Return each arm's F1 for each entity type."""
    scores_by_arm = {name: arm["types"] for name, arm in results["arms"].items() if "types" in arm}
    if not scores_by_arm:
        return None
    rows = [
        [
            entity_type,
            f"{type_scores['gold']:,}",
            *(format_score(results, scores[entity_type]["f1"]) for scores in scores_by_arm.values()),
        ]
        for entity_type, type_scores in next(iter(scores_by_arm.values())).items()
    ]
    return Table(f"F1 by type on {format_split(results)} in %", ["type", "entities", *scores_by_arm], rows)


def build_arm_table(results: Results) -> Table | None:
    """Return each step of each arm, with its description, its size and the settings that a sweep selected."""
    rows = []
    for name, arm in results["arms"].items():
        trials = arm["sweep"]["trials"] if "sweep" in arm else []
        selected = {trial["step"]: trial["settings"] for trial in trials if trial["status"] == "selected"}
        for index, step in enumerate(arm.get("steps", [])):
            settings = filter(None, (step["size"], format_settings(selected.pop(step["name"], {}))))
            rows.append(["" if index else name, step["name"], step["description"], "; ".join(settings)])
        # The other swept steps are learners that a step trains internally, such as teachers.
        rows += [
            ["", step_name, "its teachers", format_settings(values)] for step_name, values in selected.items()
        ]
    return Table("The steps of each arm", ["arm", "step", "method", "settings"], rows) if rows else None


def _build_calibration_table(results: Results) -> Table | None:
    rows = []
    for name, arm in results["arms"].items():
        if calibration := arm.get("calibration"):
            accuracies = np.interp(_LISTED_COVERAGES, calibration["coverage"], calibration["accuracy"])
            values = [calibration["error_before"], calibration["error"], *accuracies]
            rows.append([name, *(format_score(results, value) for value in values)])
    header = ["arm", "ECE before", "ECE", *(f"accuracy at {coverage:.0%}" for coverage in _LISTED_COVERAGES)]
    title = f"Expected calibration error, and accuracy by coverage, on {format_split(results)} in %"
    return Table(title, header, rows) if rows else None


def _build_sweep_table(results: Results) -> Table | None:
    rows = [
        [
            name,
            trial["step"],
            format_settings(trial["settings"]),
            str(len(trial["dev_scores"])),
            format_score(results, trial["dev_mean"]),
            trial["status"],
            format_duration(trial["seconds"]),
        ]
        for name, arm in results["arms"].items()
        if "sweep" in arm
        for trial in arm["sweep"]["trials"]
    ]
    header = ["arm", "step", "settings", "seeds", "mean", "status", "cost"]
    return (
        Table(f"Sweep trials: {format_score_title(results, format_dev_split(results))}", header, rows)
        if rows
        else None
    )


def _build_self_training_table(results: Results) -> Table | None:
    rows = []
    for name, arm in results["arms"].items():
        if record := arm.get("self_training"):
            scores = [
                compute_mean(record["teacher_dev_scores"]),
                record["ensemble_dev_score"],
                compute_mean(record["student_dev_scores"]),
                record["ensemble_score"],
                arm["mean"],
            ]
            formatted_scores = (format_score(results, score) for score in scores)
            rows.append([name, *formatted_scores, _format_exported_models(arm["seeds"], record["exported"])])
    if not rows:
        return None
    header = ["arm", "teacher (dev)", "ensemble (dev)", "student (dev)", "ensemble", "final", "exported"]
    return Table(f"Self-training: {format_score_title(results)}", header, rows)


def _format_exported_models(seeds: list[int], exported_models: Sequence[str]) -> str:
    """Return which model was exported, with the seeds of each if they differ."""
    seeds_by_model: dict[str, list[str]] = {}
    for seed, model in zip(seeds, exported_models, strict=True):
        seeds_by_model.setdefault(model, []).append(str(seed))
    if len(seeds_by_model) == 1:
        return exported_models[0]
    return "; ".join(
        f"{model} (seed {', '.join(seed_strings)})" for model, seed_strings in seeds_by_model.items()
    )


def _build_snapshot_table(results: Results) -> Table | None:
    rows = [
        [
            format_curve_name(curve),
            f"{token_count:,}",
            format_score(results, float(np.mean(scores))),
            format_score(results, float(np.std(scores, ddof=1)) if len(scores) > 1 else None),
        ]
        for curve in results.get("snapshots", [])
        for token_count, scores in zip(curve["tokens"], curve["dev_scores"], strict=True)
    ]
    title = f"Adaptation snapshots: {format_score_title(results, 'dev')}"
    return Table(title, ["step", "tokens", "mean", "std"], rows) if rows else None


def build_pattern_table(results: Results) -> Table | None:
    """Return the score of each prompt pattern on its own."""
    rows = [
        [
            stage["name"].removeprefix("evaluate "),
            pattern_scores["pattern"],
            format_score(results, pattern_scores[str(results["metric"])]),
        ]
        for stage in results["stages"]
        for pattern_scores in stage.get("patterns", [])
    ]
    if not rows:
        return None
    return Table(f"Score by pattern on {format_split(results)}", ["arm", "pattern", "%"], rows)


def _build_training_table(results: Results) -> Table | None:
    rows = [
        [
            stage["name"],
            _format_held_out_loss(stage),
            format_score(results, stage.get("dev_score")),
            f"{stage['tokens']:,}",
            format_duration(stage["train_seconds"]) + (" (reused)" if stage["reused"] else ""),
        ]
        for stage in results["stages"]
        if "tokens" in stage
    ]
    header = ["stage", "held-out loss", "dev %" if is_percentage(results) else "dev", "tokens", "time"]
    return Table("Training", header, rows) if rows else None


def _format_held_out_loss(stage: StageRecord) -> str:
    if stage.get("loss_before") is None:
        return "-"
    formatted_loss = f"{stage['loss_before']:.3f} -> {stage['loss_after']:.3f}"
    if "perplexity_before" in stage:
        formatted_loss += f" (perplexity {stage['perplexity_before']:.1f} -> {stage['perplexity_after']:.1f})"
    return formatted_loss
