"""Reads a run's `results.json`, and writes the report files beside it."""

from collections.abc import Mapping
from pathlib import Path
from typing import cast

from lit_adapt.errors import UserError
from lit_adapt.formats.files import read_versioned_json, write_text
from lit_adapt.formats.run_files import (
    ERROR_ANALYSIS_FILE,
    HTML_REPORT_FILE,
    MARKDOWN_REPORT_FILE,
    RESULTS_FILE,
    TABLES_DIRECTORY,
    TRANSFER_PLOT_FILE,
)
from lit_adapt.report.figures import draw_heat_map
from lit_adapt.report.page import render_error_analysis, render_report_html
from lit_adapt.report.records import RESULTS_FORMAT, Results
from lit_adapt.report.render import export_tables, render_markdown
from lit_adapt.report.tables import build_tables, build_transfer_matrix
from lit_adapt.storage.relocation import locate_stage_root, rebase_path


def read_results(run_dir: Path) -> Results:
    """Return the results in `run_dir`, with their paths updated if the run or its cache has moved."""
    if not (run_dir / RESULTS_FILE).is_file():
        raise UserError(f"{run_dir} has no results.json. Give the run_dir of a finished `lit-adapt train`.")
    results = cast(Results, read_versioned_json(run_dir / RESULTS_FILE, RESULTS_FORMAT))
    if results["run_dir"] != str(run_dir.resolve()):
        _relocate_results(results, run_dir.resolve())
    return results


def _relocate_results(results: Results, run_dir: Path) -> None:
    """Rewrite the paths in `results` for a run that has moved to `run_dir`."""
    stage_directories = [stage["dir"] for stage in results["stages"]]
    stage_root = locate_stage_root(stage_directories, run_dir, has_moved=True)
    old_stage_root = Path(stage_directories[0]).parent
    old_run_dir = results["run_dir"]
    for stage in results["stages"]:
        stage["dir"] = rebase_path(stage["dir"], old_stage_root, stage_root)
    for arm in results["arms"].values():
        arm["models"] = [rebase_path(path, old_stage_root, stage_root) for path in arm["models"]]
        if arm["model"]:
            arm["model"] = rebase_path(arm["model"], old_run_dir, run_dir)
        if "predictions" in arm:
            arm["predictions"] = [rebase_path(path, old_run_dir, run_dir) for path in arm["predictions"]]
    results.setdefault("run_dir_setting", old_run_dir)
    results["run_dir"] = str(run_dir)


def write_report(
    output_directory: Path, results: Results, prediction_paths: Mapping[str, list[Path]]
) -> None:
    """Write the reports of `results` to `output_directory`. `prediction_paths` are by arm and seed."""
    write_text(output_directory / MARKDOWN_REPORT_FILE, render_markdown(results))
    write_text(output_directory / HTML_REPORT_FILE, render_report_html(results))
    if page := render_error_analysis(results, prediction_paths):
        write_text(output_directory / ERROR_ANALYSIS_FILE, page)
    export_tables(build_tables(results), output_directory / TABLES_DIRECTORY)
    if matrix := build_transfer_matrix(results):
        draw_heat_map(matrix, output_directory / TRANSFER_PLOT_FILE)
