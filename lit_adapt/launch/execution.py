"""Executes one stage in this process, alone or as one rank of several."""

import atexit
import gc
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from lit_adapt import interrupts
from lit_adapt.errors import TrainingError, UserError, describe_storage_error
from lit_adapt.pipeline.graph import Plan
from lit_adapt.pipeline.models import PretrainedModel
from lit_adapt.pipeline.stage import (
    Stage,
    StageArguments,
    StageContext,
    Summary,
    compute_digest,
    to_key_value,
)
from lit_adapt.training.loggers.run_config import format_model_name, select_loggable_values

if TYPE_CHECKING:
    from lit_adapt.training.loggers.metrics_logger import MetricsLogger


def check_models(stages: list[Stage]) -> None:
    """Fetch the base models of `stages`, and raise `UserError` for an unsupported one before training."""
    checked_keys = set()
    for stage in stages:
        if (model := stage.base_model) is None or stage.arguments.checker is None:
            continue
        if (check_key := _compute_check_key(stage, model)) in checked_keys:
            continue
        checked_keys.add(check_key)
        model_directory = model.fetch_path()
        try:
            resolve_name(stage.arguments.checker)(model_directory, stage.arguments)
        except UserError as error:
            message = str(error).replace(str(model_directory), model.name)
            raise UserError(f"{stage.step}: {message}") from error


def _compute_check_key(stage: Stage, model: PretrainedModel) -> str:
    """Return a digest that is equal for stages that differ only in their seed and their data."""
    argument_values = {
        name: to_key_value(value)
        for name, value in vars(stage.arguments).items()
        if name != "seed" and not hasattr(value, "identity")
    }
    return compute_digest([model.identity, stage.kind, argument_values])


def execute_stage(plan: Plan, stage: Stage, *, rank: int | None = None) -> Summary:
    """Run `stage`, whose directory this process or its parent has locked, and return its summary.

    `rank` is this process's DDP rank. Without one, the stage uses one device.
    """
    arguments: Any = stage.arguments
    if rank is None and hasattr(arguments, "trainer"):
        arguments = replace(arguments, trainer=replace(arguments.trainer, devices=1, num_nodes=1))
    run_stage = resolve_name(arguments.runner)
    directory = plan.store.get_directory(stage)
    # The logger imports Lightning, which takes longer than a stage such as `tfidf`.
    if rank or not (stage.resource == "ranks" or plan.config.wandb.project):
        return _run_and_time_stage(run_stage, StageContext(directory), arguments)
    with _create_metrics_logger(plan, stage) as metrics_logger:
        summary = _run_and_time_stage(run_stage, StageContext(directory, metrics_logger), arguments)
        if "tokens" in summary:
            metrics = {name: value for name, value in summary.items() if isinstance(value, int | float)}
            metrics_logger.log_metrics(metrics, summary.get("updates", 0))
    return summary


def _run_and_time_stage(
    run_stage: Callable[[StageContext, Any], Summary], context: StageContext, arguments: StageArguments
) -> Summary:
    start_time = time.perf_counter()
    summary = run_stage(context, arguments)
    # A stage that was resumed has trained for longer than this attempt took.
    return summary | {"seconds": max(time.perf_counter() - start_time, summary.get("train_seconds", 0))}


def execute_with_limits(
    plan: Plan, stage: Stage, thread_count: int, gpu_memory_bytes: int | None
) -> dict[str, Any]:
    """Call `execute_stage` in a worker, with `thread_count` threads and at most `gpu_memory_bytes`."""
    from threadpoolctl import threadpool_limits

    # For libraries that are not loaded yet, and for joblib.cpu_count.
    os.environ["OMP_NUM_THREADS"] = os.environ["LOKY_MAX_CPU_COUNT"] = str(thread_count)
    resolve_name(stage.arguments.runner)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(thread_count)
        if gpu_memory_bytes:
            total_bytes = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(gpu_memory_bytes / total_bytes)
        elif torch.cuda.is_initialized():
            torch.cuda.set_per_process_memory_fraction(1.0)
    with threadpool_limits(thread_count):
        return execute_stage(plan, stage)


def capture_result(function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """Call `function` in a child process, and return its summary, error or signal as plain data."""
    try:
        return {"summary": function(*arguments)}
    except interrupts.Interrupted as interruption:
        return {"signal": interruption.signal_number}
    except Exception as error:
        return {"error": format_error(error), "is_user_error": isinstance(error, UserError)}


def unpack_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return the summary in a `result` from `capture_result`, or raise its error or signal."""
    if "signal" in result:
        raise interrupts.Interrupted(interrupts.received_signal or result["signal"])
    if "error" in result:
        raise (UserError if result["is_user_error"] else TrainingError)(result["error"])
    return result["summary"]


@contextmanager
def freeze_imports() -> Iterator[None]:
    """Suspend garbage collection, which takes a fifth of the time of importing torch and transformers.

    Later collections skip the objects that exist when the context exits.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # otherwise Triton reports its objects as leaked


def release_memory() -> None:
    """Free a finished stage's RAM and GPU memory, for the next stage of any process."""
    gc.collect()  # a Trainer and its module refer to each other, and hold gigabytes
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def format_error(error: Exception) -> str:
    """Return one line about `error` for the report. If it is unexpected, also print its traceback."""
    if isinstance(error, UserError | TrainingError):
        return str(error)
    if message := describe_storage_error(error):
        return message
    traceback.print_exception(error)
    line = f"{type(error).__name__}: {error}".partition("\n")[0]
    if type(error).__name__ == "OutOfMemoryError":
        line += " Set trainer.gradient_checkpointing=true, or a lower trainer.micro_batch_tokens."
    return line


def _create_metrics_logger(plan: Plan, stage: Stage) -> "MetricsLogger":
    # Imported here, so that a fully cached run never imports Lightning.
    from lit_adapt.training.loggers.metrics_logger import MetricsLogger

    config = plan.config
    return MetricsLogger(
        plan.store.get_directory(stage),
        config.wandb,
        plan.run_dir,
        name=stage.name,
        group=plan.group,
        job_type=stage.step,
        config={
            **select_loggable_values(vars(stage.arguments)),
            "trainer": asdict(config.trainer),
            "base_model": format_model_name(config.model),
            "key": stage.key,
        },
    )
