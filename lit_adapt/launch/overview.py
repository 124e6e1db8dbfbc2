"""The directory of a recipe with several runs: its index of runs, and the report over them."""

from pathlib import Path
from typing import TypedDict

from lit_adapt.formats.files import read_versioned_json, write_text
from lit_adapt.formats.run_files import (
    HTML_REPORT_FILE,
    MARKDOWN_REPORT_FILE,
    REPORT_FILES,
    RESULTS_FILE,
    TABLES_DIRECTORY,
)
from lit_adapt.launch.run_record import has_started, register_moved_run
from lit_adapt.pipeline.runs import RUNS_INDEX_FILE, Plans
from lit_adapt.report.overview import (
    Overview,
    build_overview_table,
    render_overview_html,
    render_overview_markdown,
)
from lit_adapt.report.records import Results
from lit_adapt.report.render import export_tables
from lit_adapt.report.storage import read_results
from lit_adapt.storage.manifest import write_durably
from lit_adapt.storage.transaction import open_transaction, recover_transaction

_INDEX_FORMAT = 1


class _IndexEntry(TypedDict):
    """A run's plan key and settings digest, and whether those settings differ from the last command's."""

    key: str
    settings: str
    differs: bool


def write_index(plans: Plans) -> None:
    """Add `plans` to the index of their directory, if they have one.

    Runs of the recipe that an earlier command started stay, so that a table can be filled incrementally.
    """
    directory = plans.directory
    if not directory:
        return
    with open_transaction(directory) as transaction:
        runs = {
            name: entry | {"differs": entry["settings"] != plans.config_digests[name]}
            for name, entry in _read_index(directory).items()
            if name in plans.config_digests
        }
        for name, plan in plans.plans.items():
            runs[name] = {"key": plan.key, "settings": plans.config_digests[name], "differs": False}
        index = {"format": _INDEX_FORMAT, "runs": runs}
        write_durably(directory / RUNS_INDEX_FILE, index, transaction.staging_directory / RUNS_INDEX_FILE)
    write_overview(directory)


def find_started_runs(directory: Path) -> dict[str, Path]:
    """Return the directories of the started runs in `directory`, keyed by name as `Runs.configs` are.

    A rejected submission leaves its later runs unstarted. A single run has the empty name.
    """
    runs = {name: directory / name for name in _read_index(directory) if has_started(directory / name)}
    return runs or {"": directory}


def read_overview(directory: Path) -> Overview:
    """Return the results of each run in the index of `directory`."""
    return {
        name: _read_current_results(directory / name, entry) for name, entry in _read_index(directory).items()
    }


def write_overview(directory: Path) -> None:
    """Write the report over the runs in `directory`, if it has an index."""
    if not (directory / RUNS_INDEX_FILE).is_file():
        return
    # The transaction's lock also serializes the runs' last jobs, which may end together.
    with open_transaction(directory) as transaction:
        overview = read_overview(directory)
        output_directory = transaction.staging_directory
        write_text(output_directory / MARKDOWN_REPORT_FILE, render_overview_markdown(overview))
        write_text(output_directory / HTML_REPORT_FILE, render_overview_html(overview, directory))
        export_tables({"overview": build_overview_table(overview)}, output_directory / TABLES_DIRECTORY)
        transaction.commit(REPORT_FILES)


def recover_runs(directory: Path) -> None:
    """Finish any interrupted commit in `directory` and in the runs that it holds, and register those runs."""
    for run_dir in {directory, *find_started_runs(directory).values()}:
        recover_transaction(run_dir)
        register_moved_run(run_dir)


def _read_index(directory: Path) -> dict[str, _IndexEntry]:
    path = directory / RUNS_INDEX_FILE
    return read_versioned_json(path, _INDEX_FORMAT)["runs"] if path.is_file() else {}


def _read_current_results(run_dir: Path, entry: _IndexEntry) -> Results | None:
    """Return the results in `run_dir`, unless they are of earlier settings than those of `entry`."""
    recover_transaction(run_dir)
    results = read_results(run_dir) if (run_dir / RESULTS_FILE).is_file() else None
    if results is None or results["key"] != entry["key"]:
        return None
    return results | {"differs": entry["differs"]}
