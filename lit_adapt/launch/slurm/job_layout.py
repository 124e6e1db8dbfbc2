"""Divides a plan's stages into SLURM jobs, and finds the queued job of a stage, so that none is queued twice.

Stages share a job if the same arms depend on them and they require the same resources. Arms therefore run
concurrently, and no arm waits for a stage that only other arms depend on.
"""

import os
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable
from graphlib import TopologicalSorter
from typing import NamedTuple

from lit_adapt.formats.files import read_versioned_json, write_json
from lit_adapt.launch.slurm.scheduler import Job, get_job_number
from lit_adapt.launch.workload import estimate_workload, uses_ddp
from lit_adapt.pipeline.graph import Plan, list_final_stages
from lit_adapt.pipeline.stage import ResourceType, Stage, compute_digest, sort_topologically
from lit_adapt.pipeline.store import Store

STAGE_JOB_PREFIX = "lit-adapt-stage-"
_INDEX_FORMAT = 1
_RETENTION_SECONDS = 30 * 86400
_MIN_DEDICATED_JOB_TOKENS = 100_000_000
# Within an arm, jobs cycle through these types. A stage's phase is its job's index in that sequence.
_JOB_TYPES = ("cpu", "gpu", "ranks", "dedicated")


class JobSpec(NamedTuple):
    """The stages of one job, and the resource that it requests."""

    stages: list[Stage]
    """In topological order."""
    resource: ResourceType


def format_job_title(stages: list[Stage]) -> str:
    """Return the title of the job that runs `stages`, for messages and the name of its log."""
    return stages[0].name + (f" and {len(stages) - 1} more" if len(stages) > 1 else "")


def divide_into_jobs(plan: Plan, stages: list[Stage], *, use_gpus: bool) -> list[JobSpec]:
    """Return `stages` as jobs, each after those that it depends on."""
    arms = _find_arms_by_stage(plan)
    phases: dict[str, int] = {}
    job_keys: dict[str, Hashable] = {}
    jobs: dict[Hashable, JobSpec] = {}
    dependencies = defaultdict[Hashable, list[Hashable]](list)
    for stage in stages:
        upstream_keys = [upstream.key for upstream in stage.upstream if upstream.key in phases]
        phase = max((phases[key] for key in upstream_keys if arms[key] == arms[stage.key]), default=0)
        resource = _get_job_resource(plan, stage, use_gpus)
        # A CPU stage between GPU stages is short, so it stays in their job instead of queueing again.
        if resource == "cpu" and _JOB_TYPES[phase % len(_JOB_TYPES)] == "gpu":
            resource = "gpu"
        workload = estimate_workload(stage)
        has_dedicated_job = workload is not None and workload.token_count >= _MIN_DEDICATED_JOB_TOKENS
        phase += (_JOB_TYPES.index("dedicated" if has_dedicated_job else resource) - phase) % len(_JOB_TYPES)
        phases[stage.key] = phase
        job_key = job_keys[stage.key] = stage.key if has_dedicated_job else (tuple(arms[stage.key]), phase)
        jobs.setdefault(job_key, JobSpec([], resource)).stages.append(stage)
        dependencies[job_key] += [job_keys[key] for key in upstream_keys if job_keys[key] != job_key]
    return [jobs[job_key] for job_key in TopologicalSorter(dependencies).static_order()]


def get_single_job_resource(plan: Plan, stages: list[Stage]) -> ResourceType:
    """Return the resource of one job for all `stages`: every device only if they can use several."""
    training_stages = [stage for stage in stages if stage.resource == "ranks"]
    if len(training_stages) > 1 or any(uses_ddp(stage, plan.config.trainer) for stage in training_stages):
        return "ranks"
    return "gpu" if any(stage.resource != "cpu" for stage in stages) else "cpu"


def _get_job_resource(plan: Plan, stage: Stage, use_gpus: bool) -> ResourceType:
    if uses_ddp(stage, plan.config.trainer):
        return "ranks"
    return "gpu" if use_gpus and stage.resource != "cpu" else "cpu"


def _find_arms_by_stage(plan: Plan) -> dict[str, list[str]]:
    """Return the names of the arms that need each stage, by its key."""
    arms = defaultdict(list)
    for name, chains in plan.arms.items():
        trials = (trial for sweep in plan.sweeps.get(name, ()) for trial in sweep.trials)
        learners = [learner for trial in trials for learner in trial.learners.values()]
        for stage in sort_topologically([*learners, *list_final_stages(chains)]):
            arms[stage.key].append(name)
    return arms


class JobIndex:
    """A job's name is a digest of its stages' keys. A file in the store lists them, if there are several."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._directory = store.root / f"jobs-{os.getuid()}"

    def get_job_name(self, keys: Iterable[str]) -> str:
        """Return the name of the job that runs the stages with `keys`."""
        return STAGE_JOB_PREFIX + compute_digest([str(self._store.root), *keys])

    def save_keys(self, keys: list[str]) -> None:
        """Write the file from which `load_keys` reads `keys`."""
        if len(keys) > 1:
            write_json(
                self._directory / f"{self.get_job_name(keys)}.json", {"format": _INDEX_FORMAT, "keys": keys}
            )

    def load_keys(self, job: Job, stages: list[Stage]) -> list[str]:
        """Return the keys of the stages in `job`. A job with one stage is recognised only among `stages`."""
        if (path := self._directory / f"{job.name}.json").exists():
            return read_versioned_json(path, _INDEX_FORMAT)["keys"]
        return [stage.key for stage in stages if self.get_job_name([stage.key]) == job.name]

    def find_jobs(self, stages: list[Stage], keys_by_job: dict[Job, list[str]]) -> dict[str, Job]:
        """Return the queued job that will run each of the unfinished `stages`, by key, where there is one."""
        newest_jobs = {
            key: job
            for job in sorted(keys_by_job, key=lambda job: get_job_number(job.id))
            for key in keys_by_job[job]
        }
        unfinished_keys = {stage.key for stage in stages}
        jobs: dict[str, Job] = {}
        for stage in stages:
            # A running job does not retry a failed stage, and no job depends on a newer one.
            if (job := newest_jobs.get(stage.key)) is None or self._has_failed_in(stage, job):
                continue
            upstream_jobs = [
                jobs.get(upstream.key) for upstream in stage.upstream if upstream.key in unfinished_keys
            ]
            if all(
                upstream_job and get_job_number(upstream_job.id) <= get_job_number(job.id)
                for upstream_job in upstream_jobs
            ):
                jobs[stage.key] = job
        return jobs

    def _has_failed_in(self, stage: Stage, job: Job) -> bool:
        return job.state != "PENDING" and self._store.read_failure(stage) is not None

    def remove_old_files(self, queued_jobs: Iterable[Job]) -> None:
        """Remove the files of jobs that have left the queue. Recent ones may be queued on another cluster."""
        names = {job.name for job in queued_jobs}
        for path in self._directory.glob("*.json"):
            if path.stem not in names and time.time() - path.stat().st_mtime > _RETENTION_SECONDS:
                path.unlink()
