"""`plan`: a table of the stages, with their state, size and estimated memory."""

import logging

from lit_adapt.launch.estimates import estimate_seconds
from lit_adapt.launch.memory_estimates import describe_insufficient_memory, detect_device, estimate_memory
from lit_adapt.launch.run_record import describe_open_sweeps
from lit_adapt.pipeline.graph import Plan
from lit_adapt.pipeline.runs import Plans
from lit_adapt.pipeline.stage import Stage, list_differences
from lit_adapt.report.formatting import Table, format_duration
from lit_adapt.terminal import escape_control_characters

logger = logging.getLogger(__name__)

_HEADER = ["stage", "state", "size", "memory", "differs from a cached one in"]


def build_stage_table(plans: Plans, *, estimate: bool) -> Table:
    """Return the stages and open sweeps of `plans`, and warn about each step that cannot fit in memory.

    A stage that several runs share is listed with the first. With `estimate`, each model's speed is measured.
    """
    stage_rows: dict[str, list[str]] = {}
    sweep_rows = []
    seconds_by_key: dict[str, float] = {}
    unfinished_keys: set[str] = set()
    memory_errors: dict[str, str] = {}
    for run_name, plan in plans.plans.items():
        prefix = f"{run_name}: " if run_name else ""
        trainer = plan.config.trainer
        device = detect_device(trainer)
        unfinished_keys |= {stage.key for stage in plan.list_unfinished_stages()}
        seconds_by_key |= estimate_seconds(plan) if estimate else {}
        for stage in plan.list_stages_to_check():
            if memory_error := describe_insufficient_memory(stage, trainer, device):
                memory_errors.setdefault(stage.step, memory_error)
        for stage in (stage for stage in plan.stages if stage.key not in stage_rows):
            is_unfinished = stage.key in unfinished_keys
            duration = (
                f", about {format_duration(seconds_by_key[stage.key])}" if stage.key in seconds_by_key else ""
            )
            memory_estimate = estimate_memory(stage, trainer, is_gpu=device.is_gpu)
            stage_rows[stage.key] = [
                prefix + stage.name,
                f"to run{duration}" if is_unfinished else "cached",
                stage.size_description,
                f"{memory_estimate.total_bytes / 1e9:,.1f} GB" if memory_estimate else "",
                _format_differences(plan, stage) if is_unfinished else "",
            ]
        sweep_rows += [
            [prefix + name, "open", progress, "", ""] for name, progress in describe_open_sweeps(plan).items()
        ]
    for memory_error in memory_errors.values():
        logger.warning(escape_control_characters(memory_error))
    title = f"{len(unfinished_keys)} of {len(stage_rows)} stages to run"
    if seconds_by_key:
        title += f", {len(seconds_by_key)} of them in about {format_duration(sum(seconds_by_key.values()))}"
    if sweep_rows:
        title += ". Later stages depend on the sweeps' dev scores"
    return Table(title, _HEADER, [*stage_rows.values(), *sweep_rows])


def _format_differences(plan: Plan, stage: Stage) -> str:
    """Return how `stage` differs from the most similar cached stage with its name, if there is one."""
    differences = (
        list_differences(cached_arguments, stage.description["arguments"])
        for cached_arguments in plan.store.find_arguments_by_name(stage)
    )
    smallest_difference: list[str] = min(differences, key=len, default=[])
    return ", ".join(smallest_difference)
