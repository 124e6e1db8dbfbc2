"""Submits the jobs of one run's plan, reusing or cancelling the jobs that are already queued."""

import os
import re
import shlex
import shutil
import time
import uuid
from collections import defaultdict
from dataclasses import replace
from importlib import resources

from lit_adapt.errors import UserError
from lit_adapt.launch.run_record import (
    REPORT_JOB,
    SubmittedJob,
    get_owner_tag,
    read_recorded_jobs,
    write_record,
)
from lit_adapt.launch.saved_plan import CONFIG_FILE, save_plan
from lit_adapt.launch.slurm import scheduler
from lit_adapt.launch.slurm.job_layout import (
    STAGE_JOB_PREFIX,
    JobIndex,
    JobSpec,
    divide_into_jobs,
    format_job_title,
    get_single_job_resource,
)
from lit_adapt.launch.slurm.job_script import format_job_options, render_job_script
from lit_adapt.pipeline.graph import Plan
from lit_adapt.pipeline.stage import Stage, compute_digest, sort_topologically

_COMPLETION_TIMEOUT_SECONDS = 120


class Submission:
    """The jobs of one run. If sbatch rejects one, the others are cancelled, which restores the queue."""

    def __init__(
        self,
        plan: Plan,
        simulated_queue: dict[scheduler.Job, list[str]] | None,
        estimated_seconds: dict[str, float],
    ) -> None:
        """`estimated_seconds` is by stage key. A dry run adds its jobs to `simulated_queue`."""
        self.plan = plan
        self.dry_run = simulated_queue is not None
        self.estimated_seconds = estimated_seconds
        self.directory = (
            plan.run_dir / "submissions" / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        )
        self.index = JobIndex(plan.store)
        self.owner_tag = get_owner_tag(plan.run_dir)
        self.jobs: dict[str, SubmittedJob] = {}
        """The submitted or reused jobs, keyed by stage key or `REPORT_JOB`."""
        self.new_job_ids: list[str] = []
        self.keys_by_job = {} if simulated_queue is None else simulated_queue
        self.cluster = scheduler.get_target_cluster(plan.config.slurm.options)
        self.use_gpus = self._should_request_gpus()

    def _should_request_gpus(self) -> bool:
        """Return whether jobs request GPUs, which for `accelerator=auto` depends on `self.cluster`."""
        config = self.plan.config
        if config.trainer.accelerator == "auto":
            return scheduler.has_gpus(config.slurm.partition, self.cluster)
        return config.trainer.accelerator != "cpu"

    def submit(self) -> SubmittedJob:
        """Queue the plan's unfinished stages, write the run's record, and return the report job."""
        if self.dry_run:
            self._add_jobs()
            return self.jobs[REPORT_JOB]
        with self.plan.store.lock_submission():
            self._read_queue()
            owned_jobs = [job for job in self.keys_by_job if job.comment == self.owner_tag]
            self._check_job_mode(owned_jobs)
            try:
                self._add_jobs()
            except BaseException:
                scheduler.cancel_jobs(self.new_job_ids)
                shutil.rmtree(self.directory, ignore_errors=True)
                raise
            recorded_jobs = read_recorded_jobs(self.plan.run_dir).items()
            previous_round_jobs = {key: job for key, job in recorded_jobs if key in self.plan.attempted_keys}
            write_record(self.plan, previous_round_jobs | self.jobs)
            self._cancel_replaced_jobs(owned_jobs)
        return self.jobs[REPORT_JOB]

    def _read_queue(self) -> None:
        """Set `keys_by_job` from SLURM's queue, after waiting for related jobs that are completing."""
        plan = self.plan
        self._adopt_recorded_cluster()
        keys = {stage.key for stage in plan.stages}
        deadline = time.monotonic() + _COMPLETION_TIMEOUT_SECONDS
        while True:
            queued_jobs = scheduler.list_user_jobs(clusters=[self.cluster]).values()
            self.keys_by_job = {job: self.index.load_keys(job, plan.stages) for job in queued_jobs}
            # A COMPLETING job may have failed or may be requeued. Only its next state shows which.
            is_completing = any(
                job.state == "COMPLETING" and (job.comment == self.owner_tag or keys.intersection(job_keys))
                for job, job_keys in self.keys_by_job.items()
            )
            if not is_completing or time.monotonic() > deadline:
                break
            time.sleep(1)
        self.index.remove_old_files(queued_jobs)

    def _adopt_recorded_cluster(self) -> None:
        """Use the cluster on which the run still has jobs, since dependencies cannot cross clusters."""
        recorded_ids = [job.id for job in read_recorded_jobs(self.plan.run_dir).values()]
        for cluster in set(scheduler.list_clusters(recorded_ids)) - {"", self.cluster}:
            if any(
                job.comment == self.owner_tag for job in scheduler.list_user_jobs(clusters=[cluster]).values()
            ):
                if self.cluster:
                    self._raise_queue_conflict(f"on the cluster {cluster}")
                self.cluster = cluster
                self.use_gpus = self._should_request_gpus()

    def _check_job_mode(self, owned_jobs: list[scheduler.Job]) -> None:
        if any(job.name.startswith("lit-adapt-all-") != self.plan.config.slurm.one_job for job in owned_jobs):
            self._raise_queue_conflict("with the other value of slurm.one_job")

    def _raise_queue_conflict(self, conflict: str) -> None:
        command = shlex.join(["lit-adapt", "cancel", str(self.plan.run_dir)])
        raise UserError(f"This run has jobs queued {conflict}. Cancel them first, with: {command}")

    def _add_jobs(self) -> None:
        plan = self.plan
        unfinished_stages = plan.list_unfinished_stages()
        if plan.config.slurm.one_job:
            self._clear_failures(unfinished_stages)
            self._add_report_job(
                "all stages",
                JobSpec(unfinished_stages, get_single_job_resource(plan, plan.list_stages_to_check())),
                ["train"],
                [],
            )
            self.jobs |= {stage.key: self.jobs[REPORT_JOB] for stage in unfinished_stages}
            return
        queued_jobs = self.index.find_jobs(unfinished_stages, self.keys_by_job)
        self._clear_failures(unfinished_stages)
        for job in dict.fromkeys(queued_jobs.values()):
            stages = [stage for stage in unfinished_stages if queued_jobs.get(stage.key) == job]
            submitted_job = self._reuse_job(job, format_job_title(stages))
            self.jobs |= {stage.key: submitted_job for stage in stages}
        unqueued_stages = [stage for stage in unfinished_stages if stage.key not in queued_jobs]
        for spec in divide_into_jobs(plan, unqueued_stages, use_gpus=self.use_gpus):
            self._add_stage_job(spec)
        self._add_report_job(
            "next round" if plan.list_open_sweeps() else "report",
            JobSpec([], "cpu"),
            ["job", REPORT_JOB],
            [job.id for job in self.jobs.values()],
        )

    def _clear_failures(self, stages: list[Stage]) -> None:
        for stage in () if self.dry_run else stages:
            self.plan.store.clear_failure(stage)

    def _add_stage_job(self, spec: JobSpec) -> None:
        keys = [stage.key for stage in spec.stages]
        # afterok avoids an allocation in which every stage would be blocked. After a job that only some
        # stages depend on, afterany starts this job, which skips the blocked stages.
        common_dependency_keys = set.intersection(
            *({upstream.key for upstream in sort_topologically([stage])} for stage in spec.stages)
        )
        partial_dependency_ids = {
            job.id for job in self.keys_by_job if {*self.keys_by_job[job]} - common_dependency_keys
        }
        upstream_ids = [
            self.jobs[upstream.key].id
            for stage in spec.stages
            for upstream in stage.upstream
            if upstream.key in self.jobs
        ]
        dependencies = {
            job_id: "afterany" if job_id in partial_dependency_ids else "afterok" for job_id in upstream_ids
        }
        # Only training writes checkpoints, so a too short time limit would lose the work of other jobs.
        has_estimate = self.estimated_seconds.keys() >= set(keys) and any(
            stage.resource == "ranks" for stage in spec.stages
        )
        estimated_seconds = sum(self.estimated_seconds[key] for key in keys) if has_estimate else None
        if not self.dry_run:
            self.index.save_keys(keys)
        name = self.index.get_job_name(keys)
        title = format_job_title(spec.stages)
        job = self._queue_job(name, title, spec, ["job", ",".join(keys)], dependencies, estimated_seconds)
        self.keys_by_job[scheduler.Job(job.id, name, "PENDING", self.owner_tag, "")] = keys
        self.jobs |= dict.fromkeys(keys, job)

    def _add_report_job(
        self, title: str, spec: JobSpec, arguments: list[str], upstream_ids: list[str]
    ) -> None:
        """Queue the job that writes the run's results, unless a queued one waits for all `upstream_ids`."""
        plan = self.plan
        job_identity = [
            str(plan.store.root),
            str(plan.run_dir),
            plan.config.arms,
            [stage.key for stage in plan.stages],
        ]
        job_type = "all" if plan.config.slurm.one_job else "report"
        name = f"lit-adapt-{job_type}-{compute_digest(job_identity)}"
        newest_number = max(map(scheduler.get_job_number, upstream_ids), default=0)
        for job in self.keys_by_job:
            if job.name == name and scheduler.get_job_number(job.id) > newest_number:
                self.jobs[REPORT_JOB] = self._reuse_job(job, title)
                return
        self.jobs[REPORT_JOB] = self._queue_job(
            name, title, spec, arguments, dict.fromkeys(upstream_ids, "afterany")
        )
        self.keys_by_job[scheduler.Job(self.jobs[REPORT_JOB].id, name, "PENDING", self.owner_tag, "")] = []

    def _reuse_job(self, job: scheduler.Job, title: str) -> SubmittedJob:
        owner_suffix = "" if job.comment == self.owner_tag else " by another run"
        print(f"{'# ' * self.dry_run}{title}: already queued{owner_suffix}, as job {job.id}")
        recorded_jobs = read_recorded_jobs(self.plan.run_dir).values()
        log_paths = (recorded_job.log for recorded_job in recorded_jobs if recorded_job.id == job.id)
        return SubmittedJob(job.id, next(log_paths, ""))

    def _queue_job(
        self,
        name: str,
        title: str,
        spec: JobSpec,
        arguments: list[str],
        dependencies: dict[str, str],
        estimated_seconds: float | None = None,
    ) -> SubmittedJob:
        """Submit one job, or print it in a dry run. `dependencies` maps job ids to dependency types."""
        plan = self.plan
        log_path = (
            plan.run_dir / "logs" / f"{title.replace('/', '-').replace(' ', '-')[:100]}-{name[-6:]}.log"
        )
        options = [f"--job-name={name}", f"--comment={self.owner_tag}"]
        options += _format_dependencies(dependencies, "JOB" if self.dry_run else "")
        options += scheduler.format_cluster_option(self.cluster)
        options += format_job_options(
            plan.config,
            spec,
            log_path,
            cluster=self.cluster,
            use_gpus=self.use_gpus,
            estimated_seconds=estimated_seconds,
        )
        script = render_job_script(
            plan.config, self.directory / "code", [*arguments, str(self.directory / CONFIG_FILE)]
        )
        if self.dry_run:
            job_id = str(len(self.keys_by_job) + 1)
            print(f"# JOB{job_id}: {title}\nsbatch {shlex.join(options)} <<'END'\n{script}END\n")
            return SubmittedJob(job_id, str(log_path))
        self._copy_config_and_code()
        log_path.parent.mkdir(exist_ok=True)
        try:
            job_id = scheduler.submit_job(options, script)
        except UserError as error:
            raise UserError(f"{error}{self._describe_rollback(str(error))}") from error
        self.new_job_ids.append(job_id)
        print(f"{title}: job {job_id}")
        return SubmittedJob(job_id, str(log_path))

    def _describe_rollback(self, error_message: str) -> str:
        message = " The jobs just submitted for this run were cancelled." if self.new_job_ids else ""
        if re.search("MaxSubmit|submit limit", error_message, re.IGNORECASE):
            message += " Submit again when fewer jobs are queued, or set slurm.one_job=true."
        return message

    def _cancel_replaced_jobs(self, owned_jobs: list[scheduler.Job]) -> None:
        """Cancel those of `owned_jobs` that would write stale results, or whose stages were queued again."""
        used_ids = {job.id for job in self.jobs.values()}
        # The job that ends a sweep round submits the next round, and must not cancel itself.
        current_id = os.environ.get("SLURM_JOB_ID")
        used_ids |= {job.id for job in owned_jobs if job.id.partition(";")[0] == current_id}
        plan_keys = {stage.key for stage in self.plan.stages}
        replaced_ids = []
        obsolete_jobs = []
        for job in (job for job in owned_jobs if job.id not in used_ids):
            keys = set(self.keys_by_job[job])
            if not job.name.startswith(STAGE_JOB_PREFIX):
                replaced_ids.append(job.id)
            elif not keys or keys - plan_keys:
                obsolete_jobs.append(job)  # another run may depend on it
            elif keys & self.jobs.keys():  # otherwise it has finished its stages, and is about to exit
                replaced_ids.append(job.id)
        scheduler.cancel_jobs(replaced_ids)
        if obsolete_ids := [job.id for job in obsolete_jobs]:
            job_numbers = [str(scheduler.get_job_number(job_id)) for job_id in obsolete_ids]
            command = [
                "scancel",
                *scheduler.format_cluster_option(scheduler.list_clusters(obsolete_ids)[-1]),
                *job_numbers,
            ]
            print(f"Jobs of earlier settings are still queued. To cancel them: {shlex.join(command)}")

    def _copy_config_and_code(self) -> None:
        """Copy the settings and the package, so that an upgrade or an edit does not affect queued jobs."""
        if self.directory.exists():
            return
        config = replace(self.plan.config, run_dir=str(self.plan.run_dir))
        if self.use_gpus:  # so that a broken driver fails the job, instead of training on the CPU for days
            config = replace(config, trainer=replace(config.trainer, accelerator="gpu"))
        save_plan(replace(self.plan, config=config), self.directory)
        for package in ("lit_adapt", "lit_adapt.conf", "lit_adapt.slurm"):
            target = self.directory / "code" / package.replace(".", "/")
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(str(resources.files(package)), target, ignore=ignore, dirs_exist_ok=True)


def _format_dependencies(dependencies: dict[str, str], prefix: str) -> list[str]:
    """Return sbatch's options for `dependencies`, with `prefix` before each job number."""
    numbers_by_type = defaultdict(list)
    for job_id, dependency_type in dependencies.items():
        numbers_by_type[dependency_type].append(f"{prefix}{scheduler.get_job_number(job_id)}")
    clauses = [
        ":".join([dependency_type, *job_numbers]) for dependency_type, job_numbers in numbers_by_type.items()
    ]
    # Without the second option, a failed job's dependants would stay queued indefinitely.
    return [f"--dependency={','.join(clauses)}", "--kill-on-invalid-dep=yes"] if clauses else []
