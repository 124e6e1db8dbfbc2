"""The report's plots and heat maps, as SVG."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lit_adapt.formats.files import write_text
from lit_adapt.report.formatting import Matrix, format_curve_name, format_score_title, get_score_scale
from lit_adapt.report.records import ArmResult, Results, StageRecord
from lit_adapt.terminal import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MAX_CURVES = 12
_MARKERS = "osD^v"
_PLOT_WIDTH_INCHES = 5.5


class _Plot(NamedTuple):
    caption: str
    draw: Callable[["Axes"], None]
    height_inches: float = 2.6


def draw_plots(results: Results) -> dict[str, str]:
    """Return the SVG source of each plot of `results`, keyed by its caption."""
    images = {}
    for plot in _list_plots(results):
        with _create_figure(_PLOT_WIDTH_INCHES, plot.height_inches) as figure:
            axes = figure.subplots()
            plot.draw(axes)
            axes.spines[["top", "right"]].set_visible(False)
            images[plot.caption] = _render_svg(figure)
    return images


def draw_heat_map(matrix: Matrix, path: Path, *, shade_diagonal: bool = True) -> None:
    """Write `matrix` to `path` as an SVG heat map. Without `shade_diagonal`, the diagonal stays white."""
    row_names = list(map(escape_control_characters, matrix.rows))
    column_names = list(map(escape_control_characters, matrix.columns))
    with _create_figure(1 + 0.9 * len(column_names), 0.6 * len(row_names)) as figure:
        axes = figure.subplots()
        is_masked = np.eye(len(row_names), len(column_names), dtype=np.bool_) & (not shade_diagonal)
        axes.pcolormesh(np.where(is_masked, np.nan, matrix.values), cmap="Blues", alpha=0.7)
        for (row, column), value in np.ndenumerate(matrix.values):
            axes.text(column + 0.5, row + 0.5, matrix.format_value(value), ha="center", va="center")
        axes.set_xticks(np.arange(len(column_names)) + 0.5, column_names, rotation=30, ha="right")
        axes.set_yticks(np.arange(len(row_names)) + 0.5, row_names)
        axes.set_title(matrix.title)
        axes.invert_yaxis()
        write_text(path, _render_svg(figure))


@contextmanager
def _create_figure(width_inches: float, height_inches: float) -> Iterator["Figure"]:
    """Yield a figure whose labels are SVG text in the viewer's fonts, and are never parsed as formulas."""
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": "lit-adapt"}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure(figsize=(width_inches, height_inches))


def _render_svg(figure: "Figure") -> str:
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", bbox_inches="tight", metadata={"Date": None})
    return buffer.getvalue()


def _list_plots(results: Results) -> Iterator[_Plot]:
    arms = {name: arm for name, arm in results["arms"].items() if arm.get("scores")}
    if arms:
        yield _Plot(
            "Each seed and the mean. A bar is the 95% interval of the difference from the dashed line.",
            partial(_draw_seed_scores, results, arms),
            0.6 + 0.45 * len(arms),
        )
    if len(arms) > 1:
        caption = "The mean score, against the time of all the stages that an arm needs."
        yield _Plot(caption, partial(_draw_costs, results, arms))
    if calibrations := {name: arm["calibration"] for name, arm in arms.items() if "calibration" in arm}:
        curves = {
            name: 100 * np.column_stack([calibration["coverage"], calibration["accuracy"]])
            for name, calibration in calibrations.items()
        }
        caption = "Accuracy on the most confident predictions, against the fraction of rows that they cover."
        yield _Plot(caption, partial(_draw_curves, curves, "coverage in %", "accuracy in %"))
    if results.get("snapshots"):
        caption = "Each seed's dev score and the mean, against the number of adaptation tokens."
        yield _Plot(caption, partial(_draw_snapshots, results))
    stages = _select_first_seed_stages(results["stages"])
    # A language-model loss is several times a task loss, and would flatten it on shared axes.
    for caption, is_adaptation in (("Language-model loss of adaptation", True), ("Task loss", False)):
        curves = {
            name: np.array(stage["curve"])
            for name, stage in stages.items()
            if len(stage.get("curve", ())) > 1 and ("loss_before" in stage) == is_adaptation
        }
        if curves:
            yield _Plot(
                f"{caption} in training, for the first seed.", partial(_draw_curves, curves, "update", "loss")
            )
    scale = get_score_scale(results)
    dev_curves = {
        name: np.array([[point["update"], scale * point["score"]] for point in stage["validations"]])
        for name, stage in stages.items()
        if len(stage.get("validations", ())) > 1
    }
    if dev_curves:
        draw_dev_curves = partial(_draw_curves, dev_curves, "update", format_score_title(results, "dev"))
        yield _Plot(
            "Dev score in training, for the first seed. The best checkpoint is kept.", draw_dev_curves
        )


def _select_first_seed_stages(stages: list[StageRecord]) -> dict[str, StageRecord]:
    """Return the first seed's stage of each chain in `stages`, keyed by its name without seed or fold."""
    stages_by_name: dict[str, StageRecord] = {}
    first_seeds = re.findall(r"/seed-\d+", " ".join(stage["name"] for stage in stages))[:1]
    for stage in stages:
        is_snapshot = "@" in stage["name"]  # snapshots have a separate plot
        if not is_snapshot and re.findall(r"/seed-\d+", stage["name"]) in ([], first_seeds):
            stages_by_name.setdefault(re.sub(r"/(seed|fold)-\d+", "", stage["name"]), stage)
    return stages_by_name


def _draw_seed_scores(results: Results, arms: dict[str, ArmResult], axes: "Axes") -> None:
    scale = get_score_scale(results)
    for row_index, arm in enumerate(arms.values()):
        scores = scale * np.array(arm["scores"])
        axes.plot(scores, [row_index] * len(scores), "o", color="C0", alpha=0.5)
        axes.plot(scores.mean(), row_index, "|", color="black", markersize=16, markeredgewidth=2)
        if arm["interval"] and arm["delta"] is not None:
            interval = scores.mean() + scale * (np.array(arm["interval"]) - arm["delta"])
            axes.plot(
                interval, [row_index, row_index], color="C0", linewidth=8, alpha=0.25, solid_capstyle="butt"
            )
    reference_mean = next(iter(results["arms"].values()))["mean"]
    if reference_mean is not None:
        axes.axvline(scale * reference_mean, color="grey", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(arms)), list(map(escape_control_characters, arms)))
    axes.set(xlabel=format_score_title(results), ylim=(len(arms) - 0.5, -0.5))


def _draw_costs(results: Results, arms: dict[str, ArmResult], axes: "Axes") -> None:
    handles = []
    for index, arm in enumerate(arms.values()):
        mean = get_score_scale(results) * np.mean(arm["scores"])
        handles += axes.plot(arm["seconds"] / 60, mean, _MARKERS[index % len(_MARKERS)])
    axes.set(xlabel="minutes", ylabel=format_score_title(results))
    _add_legend(axes, handles, list(arms))


def _draw_snapshots(results: Results, axes: "Axes") -> None:
    handles = []
    for curve in results["snapshots"]:
        scores = get_score_scale(results) * np.array(curve["dev_scores"])
        handles += axes.plot(curve["tokens"], scores.mean(axis=1))
        axes.plot(curve["tokens"], scores, "o", color=handles[-1].get_color(), alpha=0.4)
    axes.set(xlabel="tokens", ylabel=format_score_title(results, "dev"))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    _add_legend(axes, handles, list(map(format_curve_name, results["snapshots"])))


def _draw_curves(curves: dict[str, np.ndarray], x_label: str, y_label: str, axes: "Axes") -> None:
    """Draw `curves`, each of which is shaped (points, 2)."""
    names = list(curves)[:_MAX_CURVES]
    handles = [axes.plot(*curves[name].T)[0] for name in names]
    axes.set(xlabel=x_label, ylabel=y_label)
    _add_legend(axes, handles, names)


def _add_legend(axes: "Axes", handles: list["Line2D"], names: list[str]) -> None:
    """Add a legend below `axes`, where it does not shrink the plot on a narrow screen."""
    labels = list(map(escape_control_characters, names))
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(0, -0.2), ncols=2, frameon=False)
