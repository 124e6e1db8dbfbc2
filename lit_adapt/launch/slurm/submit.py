"""`submit`, which queues plans as SLURM jobs, and `job`, the command that those jobs run."""

import time
from dataclasses import replace
from pathlib import Path

from lit_adapt.config.loader import load_config
from lit_adapt.errors import TrainingError, UserError
from lit_adapt.launch.estimates import estimate_seconds
from lit_adapt.launch.execution import check_models
from lit_adapt.launch.local import StageResult, read_stage_result, run_plan
from lit_adapt.launch.overview import write_index
from lit_adapt.launch.results import write_run
from lit_adapt.launch.run_record import (
    REPORT_JOB,
    SubmittedJob,
    describe_open_sweeps,
    read_recorded_jobs,
    read_report_job,
    write_record,
)
from lit_adapt.launch.saved_plan import read_round
from lit_adapt.launch.slurm import scheduler
from lit_adapt.launch.slurm.submission import Submission
from lit_adapt.pipeline.graph import Plan, make_plan
from lit_adapt.pipeline.runs import Plans
from lit_adapt.report.records import Results
from lit_adapt.training.loggers.wandb_run import check_login

_MAX_POLL_SECONDS = 30


def submit_runs(plans: Plans, *, dry_run: bool = False, estimate: bool = False) -> list[SubmittedJob]:
    """Queue the stages of `plans` that are neither finished nor queued, and return each run's report job.

    `dry_run` prints the jobs instead. With `estimate`, time limits follow from each model's measured speed.
    """
    if any(plan.config.debug for plan in plans.plans.values()):
        raise UserError("debug=true runs on this machine, in seconds. Use it with `lit-adapt train`.")
    stages = [stage for plan in plans.plans.values() for stage in plan.list_stages_to_check()]
    if not stages:
        return []
    if not dry_run:
        for plan in plans.plans.values():
            check_login(plan.config.wandb)
        check_models(stages)
        write_index(plans)
    report_jobs = []
    simulated_queue = dict[scheduler.Job, list[str]]() if dry_run else None
    for run_name, plan in plans.plans.items():
        if run_name:
            print(f"# Run {run_name}")
        for name, progress in describe_open_sweeps(plan).items():
            print(f"# Open {name}: {progress}")
        estimated_seconds = estimate_seconds(plan) if estimate else {}
        report_jobs.append(Submission(plan, simulated_queue, estimated_seconds).submit())
    return report_jobs


def run_job(keys: str, config_path: Path) -> Results | None:
    """Run a submitted job with the settings in `config_path`, and return the results if it writes them.

    `keys` is a comma-separated list of stage keys, or `REPORT_JOB`.
    """
    if keys == REPORT_JOB:
        return _run_report_job(config_path)
    attempted_keys = read_round(config_path.parent).attempted_keys
    plan = make_plan(load_config(config_path), download=False, attempted_keys=attempted_keys)
    stages = [plan.get_stage(key) for key in keys.split(",")]
    results = run_plan(replace(plan, stages=stages), stop_on_user_error=False)
    if unfinished_names := [stage.name for stage in stages if results[stage.key].summary is None]:
        raise TrainingError(
            f"These stages failed, or depend on one that did not finish: {', '.join(unfinished_names)}."
        )
    return None


def _run_report_job(config_path: Path) -> Results | None:
    """Submit the next round of the run's sweeps if there is one, and otherwise write the run's results."""
    completed_round = read_round(config_path.parent)
    plan = make_plan(load_config(config_path), download=False, attempted_keys=completed_round.stage_keys)
    if plan.sweeps and plan.key != completed_round.plan_key:
        raise UserError(
            f"An input file or model of {plan.run_dir} changed during its sweep. Submit it again."
        )
    if plan.sweeps and plan.list_unfinished_stages():
        Submission(plan, None, {}).submit()
        return None
    if plan.sweeps:  # another run may have finished the remaining rounds' stages
        write_record(plan, read_recorded_jobs(plan.run_dir))
    return write_run(plan, _read_stage_results(plan))


def _read_stage_results(plan: Plan) -> dict[str, StageResult]:
    """Return the results of the stages of `plan` by key, after all of their jobs have ended."""
    jobs = read_recorded_jobs(plan.run_dir)
    results: dict[str, StageResult] = {}
    for stage in plan.stages:
        stage_result = read_stage_result(plan, stage)
        is_blocked = any(results[upstream.key].summary is None for upstream in stage.upstream)
        if stage_result == StageResult() and not is_blocked:
            log_path = jobs[stage.key].log if stage.key in jobs else "its log"
            stage_result = StageResult(error=f"Its job ended before it finished. See {log_path}.")
        results[stage.key] = replace(stage_result, reused=stage.key not in jobs)
    return results


def wait_for_runs(plans: Plans) -> None:
    """Block until the report job of each of `plans` has left the queue, through all rounds of its sweeps."""
    start_time = time.monotonic()
    while True:
        job_ids = _read_report_job_ids(plans)
        queued_jobs = scheduler.list_user_jobs(clusters=scheduler.list_clusters(job_ids))
        # A job records its successor before it ends, so the records are read again after the queue.
        if job_ids.isdisjoint(queued_jobs) and job_ids == _read_report_job_ids(plans):
            return
        # The interval grows by a second per minute, to limit the load on the controller.
        time.sleep(min(_MAX_POLL_SECONDS, 1 + (time.monotonic() - start_time) / 60))


def _read_report_job_ids(plans: Plans) -> set[str]:
    return {job.id for plan in plans.plans.values() if (job := read_report_job(plan.run_dir))}
