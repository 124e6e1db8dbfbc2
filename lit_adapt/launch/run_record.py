"""A run's record, `run-status.json`, which lists its stages and jobs, and a cache's registry of records.

The registry distinguishes a moved run from a deleted one. Each registration has a hard link to the run's
record. Its link count stays above 1 wherever the run moves within the file system, and falls to 1 when the
record is deleted or replaced.
"""

import os
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lit_adapt.errors import UserError
from lit_adapt.formats.files import read_versioned_json, replace_atomically, write_json
from lit_adapt.pipeline.debugging import DEBUG_CACHE_DIRECTORY
from lit_adapt.pipeline.graph import Plan
from lit_adapt.pipeline.overwrites import RUN_STATUS_FILE
from lit_adapt.pipeline.stage import compute_digest
from lit_adapt.storage.relocation import locate_stage_root
from lit_adapt.storage.transaction import write_state_file

REPORT_JOB = "report"
"""Used instead of a stage key, for the job that writes the run's results."""
_REGISTRY_DIRECTORY = "runs"
_FORMAT = 1


class SubmittedJob(NamedTuple):
    """A SLURM job's id, and the path of its log."""

    id: str
    log: str


class RecordLink(NamedTuple):
    """The registry's hard link to a run's record."""

    path: Path
    run_dir: Path
    """The run directory at the time of registration."""
    stage_names: set[str]
    """The names of the run's stage directories."""
    is_linked: bool
    """Whether the record still exists outside the cache."""


def write_record(plan: Plan, jobs: Mapping[str, SubmittedJob]) -> None:
    """Write the record of `plan`, and register it with the cache. `jobs` is by stage key or `REPORT_JOB`."""

    def describe_job(key: str) -> dict[str, str]:
        return {"job": jobs[key].id, "log": jobs[key].log} if key in jobs else {}

    stages = [
        {
            "name": stage.name,
            "key": stage.key,
            "dir": str(plan.store.get_directory(stage)),
            "after": [upstream.key for upstream in stage.upstream],
        }
        | describe_job(stage.key)
        for stage in plan.stages
    ]
    record = {
        "format": _FORMAT,
        "run_dir": str(plan.run_dir),
        "key": plan.key,
        "stages": stages,
        "open_sweeps": describe_open_sweeps(plan),
        REPORT_JOB: describe_job(REPORT_JOB),
    }
    write_state_file(plan.run_dir, RUN_STATUS_FILE, record)
    if not plan.config.debug:
        shutil.rmtree(plan.run_dir / DEBUG_CACHE_DIRECTORY, ignore_errors=True)
    _register_run(plan.run_dir, plan.store.root.parent)


def update_record(plan: Plan) -> None:
    """Write the record of `plan`, which this process runs. In a submitted job, the job's id is retained."""
    jobs = {}
    if is_submitted_job(plan):
        jobs = read_recorded_jobs(plan.run_dir)
        jobs |= {stage.key: jobs[REPORT_JOB] for stage in plan.list_unfinished_stages()}
    write_record(plan, jobs)


def describe_open_sweeps(plan: Plan) -> dict[str, str]:
    """Return the progress of each open sweep in `plan`, by a name for `plan` and `status` to print."""
    return {
        f"sweep of {sweep.step} in {arm}": sweep.describe_progress() for arm, sweep in plan.list_open_sweeps()
    }


def has_started(run_dir: Path) -> bool:
    """Return whether `run_dir` contains a record."""
    return os.path.isfile(run_dir / RUN_STATUS_FILE)


def read_record(run_dir: Path) -> dict[str, Any]:
    """Return the record in `run_dir`, with current paths if the run has moved."""
    if not has_started(run_dir):
        raise UserError(f"No run has started in {run_dir}. Give the run_dir that `train` or `submit` used.")
    record = read_versioned_json(run_dir / RUN_STATUS_FILE, _FORMAT)
    if record.get("run_dir") != str(run_dir.resolve()):
        _relocate_record(record, run_dir.resolve())
    return record


def _relocate_record(record: dict[str, Any], run_dir: Path) -> None:
    """Update the paths in `record` to the current locations of `run_dir` and its cache."""
    stage_directories = [entry["dir"] for entry in record["stages"]]
    stage_root = locate_stage_root(stage_directories, run_dir, has_moved="run_dir" in record)
    for entry in record["stages"]:
        entry["dir"] = str(stage_root / Path(entry["dir"]).name)
    for entry in list_record_entries(record):
        if entry.get("log") and (log_path := run_dir / "logs" / Path(entry["log"]).name).exists():
            entry["log"] = str(log_path)
    record["run_dir"] = str(run_dir)


def list_record_entries(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the entries of `record` that can have a job: those of its stages, and that of its report."""
    return [*record["stages"], record[REPORT_JOB]]


def get_stage_root(run_dir: Path) -> Path:
    """Return the directory that holds the stages of the run in `run_dir`."""
    return Path(read_record(run_dir)["stages"][0]["dir"]).parent


def get_owner_tag(run_dir: Path) -> str:
    """Return the SLURM comment of the jobs that the run in `run_dir` submitted, rather than reused."""
    return compute_digest(str(run_dir.resolve()))


def read_report_job(run_dir: Path) -> SubmittedJob | None:
    """Return the job that writes the results in `run_dir`, or None if that run was not submitted."""
    return read_recorded_jobs(run_dir).get(REPORT_JOB)


def read_recorded_jobs(run_dir: Path) -> dict[str, SubmittedJob]:
    """Return the jobs in the record in `run_dir`, if there is one, by stage key or `REPORT_JOB`."""
    entries = list_record_entries(read_record(run_dir)) if has_started(run_dir) else []
    return {
        entry.get("key", REPORT_JOB): SubmittedJob(entry["job"], entry["log"])
        for entry in entries
        if "job" in entry
    }


def is_submitted_job(plan: Plan) -> bool:
    """Return whether this process runs in the report job that the record in `plan.run_dir` names."""
    job_id = os.environ.get("SLURM_JOB_ID")
    report_job = read_report_job(plan.run_dir) if job_id else None
    return report_job is not None and report_job.id.partition(";")[0] == job_id


def register_moved_run(run_dir: Path) -> None:
    """Register the run in `run_dir` with its cache, if both exist."""
    if has_started(run_dir) and (stage_root := get_stage_root(run_dir)).is_dir():
        _register_run(run_dir, stage_root.parent)


def _register_run(run_dir: Path, cache_dir: Path) -> None:
    """Register `run_dir` and its current record in `cache_dir`, so that pruning retains its stages."""
    run_dir = run_dir.resolve()
    record_path = run_dir / RUN_STATUS_FILE
    registration_path = cache_dir / _REGISTRY_DIRECTORY / f"{compute_digest(str(run_dir))}.json"
    with suppress(OSError):  # a read-only cache cannot be pruned either
        if not registration_path.exists():
            write_json(registration_path, {"format": _FORMAT, "run_dir": str(run_dir)})
        old_link_paths = _list_link_paths(registration_path)
        if any(map(record_path.samefile, old_link_paths)):
            return
        with replace_atomically(
            registration_path.with_suffix(f".{uuid.uuid4().hex[:8]}.record")
        ) as link_path:
            try:
                os.link(record_path, link_path)
            except OSError:  # another file system, or one without hard links
                shutil.copyfile(record_path, link_path)
        for link_path in old_link_paths:
            if link_path.stat().st_nlink == 1:  # any other link belongs to a run that moved from `run_dir`
                link_path.unlink()


def list_registered_runs(cache_dir: Path) -> list[Path]:
    """Return the last registered directories of the runs that used `cache_dir`."""
    return list(map(_read_run_dir, _list_registration_paths(cache_dir)))


def list_record_links(cache_dir: Path) -> list[RecordLink]:
    """Return the links to the records of the runs that are registered in `cache_dir`."""
    links = []
    for registration_path in _list_registration_paths(cache_dir):
        for path in _list_link_paths(registration_path):
            with suppress(FileNotFoundError):  # a starting run replaces its link
                names = {Path(entry["dir"]).name for entry in read_versioned_json(path, _FORMAT)["stages"]}
                is_linked = path.stat().st_nlink > 1
                links.append(RecordLink(path, _read_run_dir(registration_path), names, is_linked))
    return links


def _list_registration_paths(cache_dir: Path) -> list[Path]:
    return list(cache_dir.glob(f"{_REGISTRY_DIRECTORY}/[!.]*.json"))


def _list_link_paths(registration_path: Path) -> list[Path]:
    return list(registration_path.parent.glob(f"{registration_path.stem}.*.record"))


def _read_run_dir(registration_path: Path) -> Path:
    return Path(read_versioned_json(registration_path, _FORMAT)["run_dir"])
