"""Renders reports for the terminal, and as Markdown, CSV and LaTeX. Users' text is escaped in each."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import rich.box
import rich.console
import rich.table
from rich.text import Text

from lit_adapt.formats.files import write_text
from lit_adapt.formats.writing import write_table
from lit_adapt.report.formatting import Table
from lit_adapt.report.notes import build_notes
from lit_adapt.report.records import Results
from lit_adapt.report.redaction import redact_results
from lit_adapt.report.summary import build_summary, describe_experiment, format_conclusion
from lit_adapt.report.tables import build_arm_table, build_comparison_table, build_detail_tables, build_tables
from lit_adapt.terminal import escape_control_characters

# An underscore inside a word, as in `macro_f1`, is not Markdown syntax. A bare URL would become a link.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<&|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: rf"\{character}" for character in "&%$#_{}"},
        # A bracket or star that starts a row would be parsed as an option of the line break before it.
        **{character: f"{{{character}}}" for character in "[*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
_UNWRAPPED_WIDTH = 1000


def print_results(results: Results) -> None:
    """Print the report of `results`. The comparison comes last, so that it stays on the screen."""
    for table in reversed(build_detail_tables(results)):
        print_table(table)
    print_lines([*(f"- {note}" for note in build_notes(results)), format_conclusion(results)])
    if comparison := build_comparison_table(results):
        print_table(comparison)


def print_lines(lines: Sequence[str]) -> None:
    """Print `lines` with their control characters escaped."""
    for line in lines:
        print(escape_control_characters(line))


def print_table(table: Table) -> None:
    """Print `table`, wrapped to the terminal's width. Output to a file or a pipe is not wrapped."""
    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False)
    for name in table.header:
        rich_table.add_column(Text(escape_control_characters(name)), overflow="fold")
    for row in table.rows:
        rich_table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    print_lines(["", table.title])
    rich.console.Console(width=None if sys.stdout.isatty() else _UNWRAPPED_WIDTH).print(rich_table)
    print()


def render_markdown(results: Results) -> str:
    """Return the Markdown report of `results`."""
    redacted = redact_results(results)  # its model paths are relative
    summary = [*build_summary(redacted), describe_experiment(redacted)]
    tables = [*build_tables(results).values(), build_arm_table(results)]
    return render_markdown_document(summary, tables, build_notes(results))


def render_markdown_document(
    summary: Sequence[str], tables: Iterable[Table | None], notes: Sequence[str]
) -> str:
    """Return a Markdown document with the paragraphs `summary`, then `tables`, then a list of `notes`."""
    blocks = ["# lit-adapt report", *map(escape_markdown, summary)]
    blocks += map(render_markdown_table, filter(None, tables))
    if notes:
        blocks += ["## Notes", "\n".join(f"- {escape_markdown(note)}" for note in notes)]
    return "\n\n".join(blocks) + "\n"


def render_markdown_table(table: Table) -> str:
    """Return `table` as Markdown, under its title as a heading."""
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    lines = (f"| {' | '.join(map(escape_markdown, row))} |" for row in rows)
    return "\n".join([f"## {escape_markdown(table.title)}\n", *lines])


def escape_markdown(text: str) -> str:
    """Return `text` with its Markdown syntax and control characters escaped."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", escape_control_characters(text))


def export_tables(tables: Mapping[str, Table | None], output_directory: Path) -> None:
    """Write each of `tables` to `output_directory` as NAME.csv and NAME.tex."""
    for name, table in tables.items():
        if table:
            write_table(output_directory / f"{name}.csv", [table.header, *table.rows])
            write_text(output_directory / f"{name}.tex", render_latex(table))


def render_latex(table: Table) -> str:
    """Return `table` as a LaTeX tabular for the booktabs package."""
    header, *rows = (" & ".join(map(_escape_latex, row)) + r" \\" for row in (table.header, *table.rows))
    alignment = "l" + "r" * (len(table.header) - 1)
    preamble = [
        f"% {escape_control_characters(table.title)}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
    ]
    return "\n".join([*preamble, header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def _escape_latex(text: str) -> str:
    return escape_control_characters(text).translate(_LATEX_ESCAPES)
