"""The report and the error analysis as self-contained HTML pages without scripts."""

import base64
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lit_adapt.report.error_analysis import analyze_errors
from lit_adapt.report.figures import draw_plots
from lit_adapt.report.formatting import Table
from lit_adapt.report.notes import build_notes
from lit_adapt.report.records import Results
from lit_adapt.report.redaction import redact_results
from lit_adapt.report.summary import build_summary, describe_experiment
from lit_adapt.report.tables import (
    build_arm_table,
    build_comparison_table,
    build_detail_tables,
    build_entity_type_table,
    build_pattern_table,
)
from lit_adapt.terminal import escape_control_characters

if TYPE_CHECKING:
    import jinja2


def render_report_html(results: Results) -> str:
    """Return the shareable page. It is rendered from redacted `results`, so it has no user text or path."""
    redacted = redact_results(results)
    images = draw_plots(redacted)
    headline, *summary = build_summary(redacted)
    return render_page(
        Path(results["run_dir"]),
        headline=headline,
        summary=summary,
        experiment=describe_experiment(redacted),
        arm_table=build_arm_table(redacted),
        comparison=build_comparison_table(redacted),
        notes=build_notes(redacted),
        plots={caption: base64.b64encode(svg.encode()).decode() for caption, svg in images.items()},
        tables=build_detail_tables(redacted),
        versions=redacted["versions"],
    )


def render_error_analysis(results: Results, prediction_paths: Mapping[str, list[Path]]) -> str | None:
    """Return the page of labels and scored texts, or None if the task has no labels to analyze."""
    prediction_tables, matrices = analyze_errors(results, prediction_paths)
    score_tables = filter(None, (build_entity_type_table(results), build_pattern_table(results)))
    tables = [*score_tables, *prediction_tables]
    if not tables:
        return None
    return render_page(
        Path(results["run_dir"]),
        headline="Error analysis: this page contains your data.",
        summary=["It shows labels and scored texts. Share report.html instead, which has neither."],
        tables=tables,
        matrices=matrices,
    )


def render_page(directory: Path, **sections: Any) -> str:
    """Render `page.html` with the template variables `sections`, titled with the name of `directory`."""
    defaults: dict[str, Any] = {"comparison": None, "notes": [], "plots": {}, "matrices": [], "versions": {}}
    defaults |= {"experiment": None, "arm_table": None}
    template = _get_environment().get_template("page.html")
    return template.render(defaults | sections, name=directory.resolve().name)


def render_fragment(summary: Sequence[str], table: Table | None, notes: Sequence[str]) -> str:
    """Return the paragraphs `summary`, then `table`, then a list of `notes`, as HTML to embed in a page."""
    return _get_environment().get_template("fragment.html").render(summary=summary, table=table, notes=notes)


@cache
def _get_environment() -> "jinja2.Environment":
    import jinja2

    def escape_value(value: object) -> object:
        # Markup, a subclass of str, is already rendered and keeps its line breaks.
        return escape_control_characters(value) if type(value) is str else value

    loader = jinja2.PackageLoader("lit_adapt.report", "")
    return jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, finalize=escape_value
    )
