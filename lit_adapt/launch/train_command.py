"""`train`: runs plans on this machine, round by round if they have sweeps, and writes their results."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lit_adapt.errors import TrainingError
from lit_adapt.launch.local import StageResult, list_stage_groups, prepare_plan, reuse_workers, run_plan
from lit_adapt.launch.overview import write_index
from lit_adapt.launch.ownership import lock_run_directories
from lit_adapt.launch.results import write_run
from lit_adapt.launch.run_record import describe_open_sweeps, update_record
from lit_adapt.pipeline.graph import Plan, plan_next_round
from lit_adapt.pipeline.runs import Plans
from lit_adapt.pipeline.stage import sort_topologically

logger = logging.getLogger(__name__)

type _StageResults = dict[str, StageResult]
"""Stage results, keyed by stage key."""


@reuse_workers()
def train_runs(plans: Plans) -> dict[str, Any]:
    """Run `plans`, and return the results of the only run, or those of each run under `runs`.

    All runs are validated before any of them trains. Only a `UserError` in one stops the others.
    """
    for plan in plans.plans.values():
        if not plan.config.debug:  # validated before its run directory is created
            prepare_plan(plan)
    with lock_run_directories(plans):
        for plan in plans.plans.values():
            if plan.config.debug:  # this empties its cache, which requires the lock
                prepare_plan(plan)
        for plan in plans.plans.values():
            update_record(plan)
        if plans.directory is None:
            ((_, plan, stage_results),) = _run_rounds(plans.plans)
            return dict(write_run(plan, stage_results))
        return _train_named_runs(plans)


def _train_named_runs(plans: Plans) -> dict[str, Any]:
    write_index(plans)
    runs = {}
    failures = []
    for name, plan, stage_results in _run_rounds(plans.plans):
        try:
            runs[name] = write_run(plan, stage_results)
            failures += [{"run": name} | failure for failure in runs[name]["failures"]]
        except TrainingError as error:
            failures.append({"run": name, "stage": "report", "error": str(error)})
    runs = {name: runs[name] for name in plans.plans if name in runs}
    return {"runs": runs, "failures": failures, "run_dir": str(plans.directory)}


def _run_rounds(plans: dict[str, Plan]) -> Iterator[tuple[str, Plan, _StageResults]]:
    """Run `plans`, keyed by run name, and yield each run's name, last plan and stage results at its end."""
    results: dict[str, _StageResults] = {name: {} for name in plans}
    while plans:
        next_plans = {}
        for name, round_results in _run_round(plans):
            # Earlier results take precedence, because later rounds report the same stages as reused.
            results[name] = round_results | results[name]
            if plans[name].list_open_sweeps():
                next_plans[name] = plan_next_round(plans[name])
                update_record(next_plans[name])
            else:
                yield name, plans[name], results[name]
        plans = next_plans


def _run_round(plans: dict[str, Plan]) -> Iterator[tuple[str, _StageResults]]:
    """Run the current stages of `plans`, and yield each one's name and stage results.

    Their stages are scheduled together if they can share workers. Otherwise the runs are sequential, so that
    an interrupted command has the results of the earlier ones.
    """
    merged_plan = _merge_plans(plans)
    if merged_plan is None or all(group.worker_count == 1 for group in list_stage_groups(merged_plan)):
        for name, plan in plans.items():
            _log_round(name, plan)
            yield name, run_plan(plan)
        return
    for name, plan in plans.items():
        _log_round(name, plan)
    owner_plans = {stage.key: plan for plan in reversed(plans.values()) for stage in plan.stages}
    results = run_plan(merged_plan, owner_plans=owner_plans)
    for name, plan in plans.items():
        shared_keys = {stage.key for stage in plan.stages if owner_plans[stage.key] is not plan}
        yield (
            name,
            {
                stage.key: replace(results[stage.key], reused=True)
                if stage.key in shared_keys
                else results[stage.key]
                for stage in plan.stages
            },
        )


def _merge_plans(plans: dict[str, Plan]) -> Plan | None:
    """Return one plan with the stages of all `plans`, or None unless several have one trainer and store."""
    first_plan, *other_plans = plans.values()
    if not other_plans or len({(plan.config.trainer, plan.store.root) for plan in plans.values()}) > 1:
        return None
    stages = sort_topologically(stage for plan in plans.values() for stage in plan.stages)
    attempted_keys = first_plan.attempted_keys.union(*(plan.attempted_keys for plan in other_plans))
    return replace(first_plan, stages=stages, attempted_keys=attempted_keys)


def _log_round(run_name: str, plan: Plan) -> None:
    if run_name:
        logger.info("Run %s", run_name)
    for name, progress in describe_open_sweeps(plan).items():
        logger.info("Open %s: %s", name, progress)
