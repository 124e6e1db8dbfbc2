"""The object that `lit_adapt.train` returns: a dictionary that notebooks display as a table."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from lit_adapt.report.notes import build_notes
from lit_adapt.report.overview import render_overview_fragment
from lit_adapt.report.page import render_fragment
from lit_adapt.report.records import ArmResult, Results
from lit_adapt.report.statistics import compute_mean
from lit_adapt.report.summary import build_summary
from lit_adapt.report.tables import build_comparison_table, build_tables

if TYPE_CHECKING:
    import pandas as pd

_COLUMN_TYPES = {
    "seeds": int,
    **dict.fromkeys(("mean", "std", "delta", "low", "high"), float),
    "verdict": object,
    "dev_mean": float,
    "seconds": float,
    "model": object,
}


class RunResults(dict[str, Any]):
    """The content of `results.json`. For a recipe with `runs`, each run's is under the key `runs`."""

    def __init__(self, results: Mapping[str, Any]) -> None:
        super().__init__(results)
        if "runs" in self:
            self["runs"] = {name: RunResults(run) for name, run in self["runs"].items()}

    def to_dataframe(self) -> "pd.DataFrame":
        """Return the comparison as a pandas DataFrame of unrounded numbers.

        Returns:
            One row per arm, indexed by `arm`, or by `run` and `arm` for a recipe with `runs`. The columns
            are `seeds` (their number), `mean`, `std`, `delta`, `low` and `high` (the 95% interval),
            `verdict`, `dev_mean`, `seconds` and `model`.

        Raises:
            ImportError: pandas is not installed.
        """
        import pandas as pd

        rows = [
            {"run": run_name, "arm": arm_name, **_flatten_arm(arm)}
            for run_name, run in self.get("runs", {"": self}).items()
            for arm_name, arm in run["arms"].items()
        ]
        frame = pd.DataFrame(rows, columns=["run", "arm", *_COLUMN_TYPES]).astype(_COLUMN_TYPES)
        return (
            frame.set_index(["run", "arm"]) if "runs" in self else frame.drop(columns="run").set_index("arm")
        )

    def _repr_html_(self) -> str:
        if "runs" in self:
            return render_overview_fragment(self["runs"])
        results = cast(Results, self)
        table = build_comparison_table(results) or build_tables(results)["training"]
        return render_fragment(build_summary(results), table, build_notes(results))


def _flatten_arm(arm: ArmResult) -> dict[str, object]:
    """Return the values of `arm` for the DataFrame's columns."""
    low, high = arm.get("interval") or (None, None)
    dev_mean = compute_mean(arm.get("dev_scores", []))
    return {**arm, "seeds": len(arm["seeds"]), "low": low, "high": high, "dev_mean": dev_mean}
