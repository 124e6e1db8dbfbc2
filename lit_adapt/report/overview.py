"""The report over the runs of one recipe: one table of their scores, with any published scores."""

from pathlib import Path

from lit_adapt.report.formatting import Table, format_score, format_score_title
from lit_adapt.report.notes import DEBUG_NOTE
from lit_adapt.report.page import render_fragment, render_page
from lit_adapt.report.records import ArmResult, Results
from lit_adapt.report.redaction import redact_results
from lit_adapt.report.render import print_lines, print_table, render_markdown_document
from lit_adapt.report.tables import build_comparison_table

Overview = dict[str, Results | None]
"""Each run's results by its name, or None for a run that has none yet."""

_VERDICT_SUFFIXES: dict[str | None, str] = {"better": " (+)", "worse": " (-)"}


def build_overview_table(overview: Overview) -> Table:
    """Return a table with a row for each scored run in `overview` and a column for each arm."""
    scored_runs = {name: results for name, results in overview.items() if results and results["metric"]}
    arm_names = list(dict.fromkeys(arm for results in scored_runs.values() for arm in results["arms"]))
    rows = []
    for name, results in scored_runs.items():
        arms = [results["arms"].get(arm_name, ArmResult()) for arm_name in arm_names]
        rows.append([name, format_score_title(results), *(_format_cell(results, arm) for arm in arms)])
        if any("published" in arm for arm in arms):
            rows.append([name, "published", *(arm.get("published", "-") for arm in arms)])
    return Table("Mean and standard deviation over seeds", ["run", "score", *arm_names], rows)


def render_overview_markdown(overview: Overview) -> str:
    """Return the Markdown report of `overview`."""
    tables = [build_overview_table(overview), *_build_comparison_tables(overview)]
    return render_markdown_document([_format_headline(overview)], tables, _build_notes(overview))


def render_overview_html(overview: Overview, directory: Path) -> str:
    """Return the shareable page of `overview`, whose runs are in `directory`."""
    overview = {name: redact_results(results) if results else None for name, results in overview.items()}
    return render_page(
        directory,
        headline=_format_headline(overview),
        summary=["Each run's directory has its full report."],
        comparison=build_overview_table(overview),
        notes=_build_notes(overview),
        tables=_build_comparison_tables(overview),
    )


def render_overview_fragment(overview: Overview) -> str:
    """Return the table and the notes of `overview` as HTML to embed in a page."""
    return render_fragment(
        [_format_headline(overview)], build_overview_table(overview), _build_notes(overview)
    )


def print_overview(overview: Overview) -> None:
    """Print the notes and the table of `overview`."""
    print_lines([_format_headline(overview), *(f"- {note}" for note in _build_notes(overview))])
    print_table(build_overview_table(overview))


def _format_cell(results: Results, arm: ArmResult) -> str:
    if not arm.get("scores"):
        return "failed" if arm else "-"
    deviation = "" if arm["std"] is None else f" ± {format_score(results, arm['std'])}"
    return format_score(results, arm["mean"]) + deviation + _VERDICT_SUFFIXES.get(arm["verdict"], "")


def _format_headline(overview: Overview) -> str:
    return f"{sum(map(bool, overview.values()))} of {len(overview)} runs have results."


def _build_notes(overview: Overview) -> list[str]:
    notes = ["(+) and (-) denote the verdicts better and worse, against each run's first arm."]
    for name, results in overview.items():
        if results is None:
            notes.append(f"{name} has no results for its settings. `lit-adapt status` shows why.")
            continue
        if results.get("differs"):
            notes.append(f"{name} ran with other settings than the last command's. See its config.yaml.")
        if results["debug"]:
            notes.append(DEBUG_NOTE)
        if results["metric"] is None:
            notes.append(f"{name} has no task to score.")
        for failure in results["failures"]:
            notes.append(f"Failed in {name}: {failure['stage']}: {failure['error']}")
        for arm_name, arm in results["arms"].items():
            if arm.get("collapsed"):
                notes.append(f"Collapsed in {name}: {arm_name}.")
    return list(dict.fromkeys(notes))


def _build_comparison_tables(overview: Overview) -> list[Table]:
    tables = {name: build_comparison_table(results) for name, results in overview.items() if results}
    return [table._replace(title=f"{name}: {table.title}") for name, table in tables.items() if table]
