"""`status` and `cancel`: the state of a run's stages, from its record, the store and the SLURM queue."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lit_adapt.formats.run_files import RESULTS_FILE
from lit_adapt.launch.run_record import (
    REPORT_JOB,
    get_owner_tag,
    list_record_entries,
    read_record,
    register_moved_run,
)
from lit_adapt.launch.slurm import scheduler
from lit_adapt.pipeline import store
from lit_adapt.pipeline.overwrites import RUN_STATUS_FILE
from lit_adapt.storage.transaction import write_state_file
from lit_adapt.training.loggers.history import read_metrics

_LOG_TAIL_BYTES = 2000


class StageStatus(NamedTuple):
    """One row of `status`. A field that does not apply is an empty string."""

    name: str
    state: str
    progress: str = ""
    job: str = ""
    log: str = ""
    reason: str = ""


def get_run_status(run_dir: Path) -> list[StageStatus]:
    """Return the status of each stage in `run_dir`, then of open sweeps and the report job."""
    record = read_record(run_dir)
    clusters = _list_clusters(record)
    jobs = scheduler.list_user_jobs(clusters=clusters, with_ended=True) if clusters else {}
    statuses: dict[str, StageStatus] = {}
    for entry in record["stages"]:
        job_id = entry.get("job", "")
        state, reason = _get_stage_state(entry, jobs.get(job_id), [statuses[key] for key in entry["after"]])
        progress = "" if state == "finished" else _format_progress(Path(entry["dir"]))
        statuses[entry["key"]] = StageStatus(
            entry["name"], state, progress, job_id, entry.get("log", ""), reason
        )
    for name, progress in record.get("open_sweeps", {}).items():
        statuses[name] = StageStatus(name, "open", progress)
    if entry := record[REPORT_JOB]:
        job = jobs.get(entry["job"])
        state, reason = ("finished", "") if _has_current_results(run_dir) else _get_job_state(entry, job)
        statuses[REPORT_JOB] = StageStatus(REPORT_JOB, state, "", entry["job"], entry["log"], reason)
    return list(statuses.values())


def _list_clusters(record: dict[str, Any]) -> list[str]:
    return scheduler.list_clusters(entry["job"] for entry in list_record_entries(record) if "job" in entry)


def _has_current_results(run_dir: Path) -> bool:
    """Return whether the results in `run_dir` were written after its record."""
    results_path = run_dir / RESULTS_FILE
    record_mtime = (run_dir / RUN_STATUS_FILE).stat().st_mtime
    return results_path.exists() and results_path.stat().st_mtime >= record_mtime


def _get_stage_state(
    entry: dict[str, Any], job: scheduler.Job | None, upstream_statuses: list[StageStatus]
) -> tuple[str, str]:
    """Return the state of the stage in the record's `entry`, and the reason for it. `job` runs that stage."""
    stage_directory = Path(entry["dir"])
    if store.is_finished(stage_directory):
        return "finished", ""
    if store.is_stage_locked(stage_directory):
        return "running", ""
    if error := store.read_failure(stage_directory):
        return "failed", error
    for upstream in upstream_statuses:
        if upstream.state in ("failed", "blocked"):
            return "blocked", f"It depends on {upstream.name}."
    if "job" in entry:
        state, reason = _get_job_state(entry, job)
        return "queued" if state == "running" else state, reason  # a running job has not started it yet
    return "interrupted" if stage_directory.exists() else "waiting", ""


def _get_job_state(entry: dict[str, Any], job: scheduler.Job | None) -> tuple[str, str]:
    """Return the state of `job`, which runs the record's unfinished `entry`, and the reason for it."""
    if job and job.state in ("RUNNING", "CONFIGURING", "COMPLETING"):
        return "running", ""
    if job and job.state in ("PENDING", "SUSPENDED", "REQUEUED", "REQUEUE_HOLD"):
        return "queued", job.reason
    if entry.get("cancelled") or (job and job.state == "CANCELLED"):
        return "cancelled", ""
    last_line = ""
    with suppress(OSError), open(entry["log"], "rb") as log_file:
        log_file.seek(max(0, log_file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        last_line = "".join(log_file.read().decode(errors="replace").strip().splitlines()[-1:])
    return "failed", f"Its job ended{f' as {job.state}' if job else ''}. {last_line}".strip()


def _format_progress(stage_directory: Path) -> str:
    rows = [row for row in read_metrics(stage_directory) if "total_updates" in row]
    return "{update:,}/{total_updates:,} updates, loss {train_loss:.3f}".format(**rows[-1]) if rows else ""


def cancel_run(run_dir: Path) -> list[str]:
    """Cancel the queued and running jobs that the run in `run_dir` submitted, and return their ids."""
    record = read_record(run_dir)
    jobs = scheduler.list_user_jobs(clusters=_list_clusters(record)).values()
    job_ids = [job.id for job in jobs if job.comment == get_owner_tag(run_dir)]
    scheduler.cancel_jobs(job_ids)
    if job_ids:  # recorded, because squeue lists an ended job only for a few minutes
        for entry in list_record_entries(record):
            if entry.get("job") in job_ids:
                entry["cancelled"] = True
        write_state_file(run_dir, RUN_STATUS_FILE, record)
        register_moved_run(run_dir)  # the new record needs its own hard link
    return job_ids
