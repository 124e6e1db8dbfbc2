"""Archives, retains or tracks the files that an earlier command wrote to a run directory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lit_adapt.errors import UserError
from lit_adapt.formats.run_files import RESULTS_FILE, TOP_LEVEL_FILES
from lit_adapt.pipeline.overwrites import EXPORT_ROOTS
from lit_adapt.report.records import Results
from lit_adapt.report.storage import read_results
from lit_adapt.report.tables import build_tables
from lit_adapt.storage.transaction import Transaction, is_under

RUN_FILES = (*TOP_LEVEL_FILES, *EXPORT_ROOTS)
"""The names in a run directory under which a finished run writes."""
_MODEL_FILE_PATTERNS = (
    "*.json",
    "*.safetensors",
    "*.np[yz]",
    "*.model",
    "vocab*.txt",
    "merges.txt",
    "verbalizer.yaml",
)


def read_previous_results(run_dir: Path) -> Results | None:
    """Return the results in `run_dir`, or None if it has none that can be read."""
    with suppress(UserError, LookupError, TypeError):
        return read_results(run_dir)
    return None


def register_untracked_files(transaction: Transaction, results: Results) -> None:
    """Make `transaction` track the files of `results`, if they were written without a manifest."""
    if not transaction.is_tracked(RESULTS_FILE):
        paths = filter(Path.is_file, _list_written_files(results))
        transaction.track_files(path.relative_to(results["run_dir"]).as_posix() for path in paths)


def _list_written_files(results: Results) -> Iterator[Path]:
    """Yield the paths that the command which wrote `results` may have written."""
    run_dir = Path(results["run_dir"])
    yield from (run_dir / name for name in ("config.yaml", RESULTS_FILE, "report.md", "report.html"))
    if any("more_tests" in arm for arm in results["arms"].values()):
        yield run_dir / "transfer.svg"
    for name, table in build_tables(results).items():
        yield from (run_dir / "tables" / f"{name}.{suffix}" for suffix in ("csv", "tex") if table)
    for name, arm in results["arms"].items():
        yield from (run_dir / "predictions" / name / Path(path).name for path in arm.get("predictions", []))
        if arm["model"]:
            export_directory = run_dir / "models" / name
            source_directory = Path(arm["models"][arm["seeds"].index(arm["seed"])])
            yield export_directory / "README.md"
            if source_directory.is_dir():
                paths = source_directory.rglob("*")
                yield from (export_directory / path.relative_to(source_directory) for path in paths)
            else:  # the stage has been pruned from the cache
                yield from (
                    path for pattern in _MODEL_FILE_PATTERNS for path in export_directory.glob(pattern)
                )


def is_less_complete(results: Results, previous: Results | None) -> bool:
    """Return whether `results` lacks a stage that `previous` finished with the same settings."""
    # Without a failure, a missing stage belongs to a sweep trial that a retried trial has eliminated.
    if previous is None or previous["key"] != results["key"] or not results["failures"]:
        return False
    return not _get_stage_names(previous) <= _get_stage_names(results)


def _get_stage_names(results: Results) -> set[str]:
    return {Path(stage["dir"]).name for stage in results["stages"]}


def archive_unreplaced_exports(
    transaction: Transaction, results: Results, previous: Results | None, input_paths: list[Path]
) -> None:
    """Archive the old exports that `results` does not replace, and everything if it is of another task.

    An export that contains one of the run's `input_paths` is retained. A debug run's are not archived.
    """
    old_exports = {
        "/".join(name.split("/")[:2]) for name in transaction.list_files() if is_under(name, EXPORT_ROOTS)
    }
    input_directories = {
        parent for path in input_paths for parent in (path.resolve(), *path.resolve().parents)
    }
    input_exports = {
        name for name in old_exports if (transaction.directory / name).resolve() in input_directories
    }
    transaction.retain(input_exports)
    if previous and previous["debug"]:
        return
    if previous is None or _is_other_task(results, previous):
        transaction.archive([*(old_exports - input_exports), *TOP_LEVEL_FILES])
        return
    finished_arms = {name for name, arm in results["arms"].items() if arm["model"]}
    transaction.archive(
        name for name in old_exports - input_exports if name.split("/")[1] not in finished_arms
    )


def _is_other_task(results: Results, previous_results: Results) -> bool:
    """Return whether `results` and `previous_results` differ in their task or their training data."""
    task = results.get("task")
    previous_task = previous_results.get("task")
    if results["debug"] or bool(task) != bool(previous_task):
        return True
    if not (task and previous_task):  # without a task, the corpora are the training data
        return any(
            corpus[key] != previous_results["corpora"].get(step, corpus).get(key, corpus[key])
            for step, corpus in results["corpora"].items()
            for key in ("texts", "digest")
        )
    return any(task[key] != previous_task.get(key, task[key]) for key in ("type", "labels", "train_digest"))
