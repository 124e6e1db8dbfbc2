"""Plain-text tables, and the formatting of scores, split names and durations."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lit_adapt.metrics.scores import METRICS, Metric
from lit_adapt.report.records import Results, SnapshotCurve


class Table(NamedTuple):
    """A titled table of formatted cells."""

    title: str
    header: list[str]
    rows: list[list[str]]


class Matrix(NamedTuple):
    """A titled numeric matrix with row and column names. NaN marks a missing value."""

    title: str
    rows: list[str]
    columns: list[str]
    values: np.ndarray
    format_spec: str

    def format_value(self, value: float) -> str:
        """Format `value` with `format_spec`, or as a dash if it is missing."""
        return "-" if np.isnan(value) else format(value, self.format_spec)

    def to_table(self) -> Table:
        """Return the formatted values as a table whose first column has the row names."""
        rows = [
            [name, *map(self.format_value, row)] for name, row in zip(self.rows, self.values, strict=True)
        ]
        return Table(self.title, ["", *self.columns], rows)


def get_metric(results: Results, metric_name: str | None = None) -> Metric:
    """Return the task's metric named `metric_name`, by default the one that `results` compares."""
    return METRICS[results["task"]["type"]][metric_name or str(results["metric"])]


def is_percentage(results: Results, metric_name: str | None = None) -> bool:
    """Return whether scores are shown in percent. Error metrics stay in the label's units."""
    return results["metric"] is None or get_metric(results, metric_name).higher_is_better


def get_score_scale(results: Results) -> int:
    """Return the factor that converts a stored score to its displayed unit."""
    return 100 if is_percentage(results) else 1


def format_score(
    results: Results, value: float | None, sign: str = "", metric_name: str | None = None
) -> str:
    """Format `value` in its displayed unit. `sign` is the sign option of a format specification."""
    if value is None:
        return "-"
    return f"{100 * value:{sign}.1f}" if is_percentage(results, metric_name) else f"{value:{sign}.5g}"


def format_interval(results: Results, interval: Sequence[float] | None) -> str:
    """Format the signed bounds of `interval`."""
    return " to ".join(format_score(results, bound, "+") for bound in interval) if interval else "-"


def format_overlap(overlap_count: int | None) -> str:
    """Return the suffix for a split of which `overlap_count` rows also occur in train or dev."""
    if not overlap_count:
        return ""
    return f" ({overlap_count:,} row{'s' * (overlap_count > 1)} not held out)"


def format_dev_split(results: Results) -> str:
    """Return the name of the rows on which models and settings are selected."""
    return "held-out folds" if "folds" in results.get("task", ()) else "dev"


def format_split(results: Results) -> str:
    """Return the name of the scored split, with the number of its rows that also occur in train or dev."""
    if results["split"] != "test":
        return format_dev_split(results)
    task = results["task"]
    return "test" + format_overlap(task.get("seen_rows", task["repeats_of_train"]))


def format_score_title(results: Results, split: str | None = None) -> str:
    """Return a title such as `accuracy on test in %`. `split` defaults to the scored split."""
    unit = " in %" if is_percentage(results) else ""
    return f"{results['metric']} on {split or format_split(results)}{unit}"


def format_curve_name(curve: SnapshotCurve) -> str:
    """Return the step of `curve`, with its arm if that has another name."""
    return curve["arm"] if curve["arm"] == curve["step"] else f"{curve['step']} in {curve['arm']}"


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format `settings` as comma-separated `key=value` pairs."""
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds, minutes or hours."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
