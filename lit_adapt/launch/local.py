"""Runs a plan's stages on this machine or in this SLURM allocation, sequentially or on worker processes."""

import logging
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from lit_adapt import interrupts
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.errors import TrainingError, UserError
from lit_adapt.formats.files import read_versioned_json, write_json
from lit_adapt.launch.distributed import check_allocation, run_distributed
from lit_adapt.launch.execution import check_models, execute_stage, format_error, release_memory
from lit_adapt.launch.groups import StageGroup, group_stages
from lit_adapt.launch.memory_estimates import check_memory
from lit_adapt.launch.resources import count_cpus, detect_resources, has_exclusive_gpus
from lit_adapt.launch.workers import Worker, WorkerPool
from lit_adapt.launch.workload import uses_ddp
from lit_adapt.pipeline.graph import Plan
from lit_adapt.pipeline.stage import Stage, compute_digest
from lit_adapt.pipeline.store import is_stage_locked
from lit_adapt.terminal import escape_control_characters

logger = logging.getLogger(__name__)

_MAX_STALLED_ATTEMPTS = 3
_PENDING_FORMAT = 1
_LOCK_POLL_SECONDS = 0.5

type _StageExecutor = Callable[[Plan, Stage], dict[str, Any]]
"""Runs a stage in this process, on a worker or on DDP ranks, and returns its summary."""


@dataclass(frozen=True)
class StageResult:
    """The result of one stage in one command."""

    summary: dict[str, Any] | None = None
    """None if the stage failed, or was skipped because an upstream stage failed."""
    reused: bool = False
    error: str | None = None


class _CommandState(threading.local):
    """The state that the runs and the sweep rounds of one command share."""

    def __init__(self) -> None:
        self.is_active = False
        self.pool = WorkerPool()
        self.groups: dict[tuple, list[StageGroup]] = {}
        """Keyed by trainer and stages, so that `prepare_plan` and `run_plan` use the same groups."""
        # Free memory is measured once, since it falls as soon as workers start.
        self.get_resources = cache(detect_resources)


_state = _CommandState()


@contextmanager
def reuse_workers() -> Iterator[None]:
    """Keep the workers that `prepare_plan` and `run_plan` start, until the outermost such context exits."""
    was_active = _state.is_active
    _state.is_active = True
    try:
        yield
    finally:
        _state.is_active = was_active
        if not was_active:
            _state.groups.clear()
            _state.get_resources.cache_clear()
            _state.pool.close()


@reuse_workers()
def prepare_plan(plan: Plan) -> None:
    """Raise `UserError` if this machine or a model cannot run `plan`, and start the workers for it."""
    if plan.config.debug:
        shutil.rmtree(plan.store.root, ignore_errors=True)  # so that no stage is reused
    stages = plan.list_stages_to_check()
    if any(stage.resource == "ranks" for stage in stages):
        check_allocation(plan.config.trainer)
    if any(stage.resource != "cpu" for stage in stages):
        from lit_adapt.nn.hardware import choose_hardware  # loads torch

        choose_hardware(plan.config.trainer)
        check_memory(stages, plan.config.trainer)
    _state.pool.start(list_stage_groups(plan))
    if stages and _state.pool.workers:
        _state.pool.workers[0].check_models(stages)
    else:
        check_models(stages)


@reuse_workers()
def run_plan(
    plan: Plan, *, stop_on_user_error: bool = True, owner_plans: Mapping[str, Plan] | None = None
) -> dict[str, StageResult]:
    """Run the unfinished stages of `plan`, and return every stage's result by key.

    A failure skips only its dependants. With `stop_on_user_error`, a stage's `UserError` is raised instead,
    since the user can fix it immediately. If `plan` merges several runs, `owner_plans` maps each stage's key
    to the plan of the run that logs its metrics.
    """
    groups = list_stage_groups(plan)
    trainer = _get_trainer(plan)
    ordered_stages = [stage for group in groups for stage in group.stages]
    indices = {stage.key: index for index, stage in enumerate(ordered_stages)}
    results = {stage.key: read_stage_result(plan, stage) for stage in plan.stages if stage.key not in indices}

    def run_stage(stage: Stage, execute: _StageExecutor) -> StageResult:
        if any(plan.store.read_summary(upstream) is None for upstream in stage.upstream):
            return StageResult()
        logger.info(
            "[%d/%d] %s: %s", indices[stage.key] + 1, len(indices), stage.name, stage.size_description
        )
        owner_plan = owner_plans[stage.key] if owner_plans else plan
        owner_plan = replace(owner_plan, config=replace(owner_plan.config, trainer=trainer))
        return _run_with_lock(owner_plan, stage, partial(execute, owner_plan, stage), stop_on_user_error)

    _state.pool.start(groups)
    with _record_pending_stages(plan, groups):
        for group in groups:
            if group.thread_count:
                results |= _run_on_workers(plan, group, run_stage)
                continue
            for stage in group.stages:
                execute = run_distributed if uses_ddp(stage, trainer) else _execute_in_process
                try:
                    results[stage.key] = run_stage(stage, execute)
                finally:
                    release_memory()
    return {stage.key: results[stage.key] for stage in plan.stages}


def read_stage_result(plan: Plan, stage: Stage) -> StageResult:
    """Return the result of `stage` that an earlier attempt left in the store of `plan`."""
    if (summary := plan.store.read_summary(stage)) is not None:
        return StageResult(summary, reused=True)
    return StageResult(error=plan.store.read_failure(stage))


def _get_trainer(plan: Plan) -> TrainerConfig:
    """Return the trainer settings with which the stages of `plan` run.

    If one stage uses DDP and a GPU admits only one process, all training uses DDP. Otherwise this process
    would hold the GPU after training a small stage, and a later stage's rank could not open it.
    """
    trainer = plan.config.trainer
    has_ddp_stage = any(uses_ddp(stage, trainer) for stage in plan.list_unfinished_stages())
    if has_ddp_stage and trainer.accelerator != "cpu" and has_exclusive_gpus():
        return replace(trainer, strategy="ddp")
    return trainer


def list_stage_groups(plan: Plan) -> list[StageGroup]:
    """Return the unfinished stages of `plan` as groups, in the order in which they run.

    A resumed run keeps the groups of its first attempt, and therefore its thread counts.
    """
    unfinished_keys = {stage.key for stage in plan.list_unfinished_stages()}
    pending_path = _get_pending_path(plan)
    is_resumed = bool(unfinished_keys) and pending_path.exists()
    pending_keys = read_versioned_json(pending_path, _PENDING_FORMAT)["keys"] if is_resumed else []
    keys = unfinished_keys.union(pending_keys)
    stages = [stage for stage in plan.stages if stage.key in keys]
    trainer = replace(plan.config.trainer, parallel_stages=1) if plan.config.debug else _get_trainer(plan)
    cache_key = (trainer, *stages)
    if cache_key not in _state.groups:
        has_workers = is_resumed or bool(_state.pool.workers)
        _state.groups[cache_key] = group_stages(
            stages, trainer, has_workers=has_workers, get_resources=_state.get_resources
        )
    groups = [
        replace(group, stages=[stage for stage in group.stages if stage.key in unfinished_keys])
        for group in _state.groups[cache_key]
    ]
    return [group for group in groups if group.stages]


def _get_pending_path(plan: Plan) -> Path:
    """Return the file that lists the stages which were unfinished when an interrupted run began."""
    return plan.store.root / f"pending-{compute_digest([stage.key for stage in plan.stages])}.json"


@contextmanager
def _record_pending_stages(plan: Plan, groups: list[StageGroup]) -> Iterator[None]:
    """List the stages of `groups` in a file that remains until all of them have finished."""
    pending_path = _get_pending_path(plan)
    if any(group.worker_count > 1 for group in groups) and not pending_path.exists():
        keys = [stage.key for group in groups for stage in group.stages]
        write_json(pending_path, {"format": _PENDING_FORMAT, "keys": keys})
    yield
    if groups and not plan.list_unfinished_stages():
        pending_path.unlink(missing_ok=True)


def _run_on_workers(
    plan: Plan, group: StageGroup, run_stage: Callable[[Stage, _StageExecutor], StageResult]
) -> dict[str, StageResult]:
    """Call `run_stage` concurrently for the stages of `group`, and return their results by key.

    If one of them raises, the others write their checkpoints before the error propagates.
    """
    workers = _state.pool.workers[: group.worker_count]
    idle_workers = SimpleQueue[Worker]()
    for worker in workers:
        idle_workers.put(worker)
    stop_event = threading.Event()
    futures: dict[str, Future[StageResult]] = {}

    def run_on_idle_worker(stage: Stage) -> StageResult:
        # Stages start in topological order, so these are already running and the wait cannot deadlock.
        wait([futures[upstream.key] for upstream in stage.upstream if upstream.key in futures])
        # No signal interrupts a thread that waits for a lock, so this one polls.
        stage_directory = plan.store.get_directory(stage)
        if is_stage_locked(stage_directory):
            logger.info("%s: waiting for another command that has locked this stage.", stage.name)
        while is_stage_locked(stage_directory) and not (interrupts.received_signal or stop_event.is_set()):
            stop_event.wait(_LOCK_POLL_SECONDS)
        if interrupts.received_signal or stop_event.is_set():
            raise interrupts.Interrupted(interrupts.received_signal or signal.SIGTERM)
        worker = idle_workers.get()
        try:
            return run_stage(stage, partial(worker.execute, group=group, stop_event=stop_event))
        except BaseException:
            stop_event.set()
            raise
        finally:
            idle_workers.put(worker)

    with interrupts.handle_signals(defer=True), ThreadPoolExecutor(len(workers)) as executor:
        try:
            for stage in group.stages:
                futures[stage.key] = executor.submit(run_on_idle_worker, stage)
            wait(futures.values())
        except BaseException:  # a second Ctrl-C
            stop_event.set()
            for worker in workers:
                worker.kill()
            raise
        # The error that stopped the other stages takes precedence over their interruptions.
        for future in sorted(
            futures.values(), key=lambda future: not isinstance(future.exception(), Exception)
        ):
            future.result()
        interrupts.raise_if_signal_received()
    return {key: future.result() for key, future in futures.items()}


def _execute_in_process(plan: Plan, stage: Stage) -> dict[str, Any]:
    if stage.resource != "cpu" and "OMP_NUM_THREADS" not in os.environ:
        import torch

        # torch's default ignores a cgroup quota and a SLURM allocation.
        if (cpu_count := count_cpus()) < torch.get_num_threads():
            torch.set_num_threads(cpu_count)
    return execute_stage(plan, stage)


def _run_with_lock(
    plan: Plan, stage: Stage, compute_summary: Callable[[], dict[str, Any]], stop_on_user_error: bool
) -> StageResult:
    """Lock `stage`, call `compute_summary`, and record its result or failure in the store."""
    store = plan.store
    interrupts.raise_if_signal_received()
    with store.lock_stage(stage):
        if (summary := store.read_summary(stage)) is not None:  # another process has finished it
            return StageResult(summary, reused=True)
        try:
            # Training checks for a signal between updates. After the last update, finishing takes less time
            # than writing a checkpoint.
            with interrupts.handle_signals(defer=stage.resource == "ranks"):
                store.prepare_directory(stage)
                summary = compute_summary()
                store.write_manifest(stage, summary)
            return StageResult(summary)
        except interrupts.Interrupted as interruption:
            if (
                interruption.signal_number != interrupts.TIME_LIMIT_SIGNAL
                or store.record_stalled_attempt(stage) < _MAX_STALLED_ATTEMPTS
            ):
                raise
            # This ends the command: another stage would requeue the job, which would retry this one.
            reason = (
                f"It reached slurm.time={plan.config.slurm.time} in {_MAX_STALLED_ATTEMPTS} consecutive "
                "attempts without writing a checkpoint. Increase slurm.time."
            )
            store.write_failure(stage, reason)
            raise TrainingError(f"{stage.name}: {reason}") from None
        except Exception as error:
            reason = format_error(error)
            store.write_failure(stage, reason)
            if stop_on_user_error and isinstance(error, UserError):
                raise
            logger.error("%s failed: %s", stage.name, escape_control_characters(reason))
            return StageResult(error=reason)
