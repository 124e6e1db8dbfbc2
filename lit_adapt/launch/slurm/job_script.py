"""The sbatch options and the script of one job.

Values are sbatch arguments, or are quoted in the script, so none is parsed as a directive or a command.
"""

import math
import re
import shlex
import sys
from importlib import resources
from pathlib import Path
from string import Template

from lit_adapt.config.cluster import SlurmConfig
from lit_adapt.config.schema import Config
from lit_adapt.launch.groups import estimate_host_resources
from lit_adapt.launch.slurm import scheduler
from lit_adapt.launch.slurm.job_layout import JobSpec
from lit_adapt.pipeline.stage import Stage

_MIN_GPU_JOB_CPUS = 4
_STARTUP_MINUTES = 10
_HARDWARE_OPTION = re.compile(
    r"--(constraint|prefer|gres-flags|[\w-]*gpu[\w-]*)(=|$)|--(gres|tres-[\w-]+)=.*gpu"
)
_QUEUE_OPTION = re.compile(r"--(qos|partition|reservation|nodelist)=")


def format_job_options(
    config: Config,
    job: JobSpec,
    log_path: Path,
    *,
    cluster: str,
    use_gpus: bool,
    estimated_seconds: float | None = None,
) -> list[str]:
    """Return sbatch's options for `job`, which writes to `log_path` and runs for about `estimated_seconds`.

    `use_gpus` is whether any job of the run has a GPU.
    """
    slurm = config.slurm
    trainer = config.trainer

    node_count, task_count = (trainer.num_nodes, trainer.devices) if job.resource == "ranks" else (1, 1)
    is_gpu_job = use_gpus and job.resource != "cpu"
    # sbatch expands % in a file name, unless the name holds a backslash, which it then drops.
    output_pattern = (
        str(log_path).replace("\\", "\\\\") if "\\" in str(log_path) else str(log_path).replace("%", "%%")
    )
    extra_options = _get_extra_options(slurm, is_gpu_job=is_gpu_job, use_gpus=use_gpus)
    requests_gpus = is_gpu_job and not any(option.startswith("--gpus") for option in extra_options)
    cpu_count, memory = (
        _get_gpu_job_resources(config, job.stages, task_count, cluster)
        if is_gpu_job
        else (slurm.cpus_per_task, slurm.memory)
    )
    option_values = {
        "nodes": node_count,
        "ntasks": node_count * task_count,  # some 23.02 releases set SLURM_NTASKS only with this
        "ntasks-per-node": task_count,
        "gres": ":".join(filter(None, ("gpu", slurm.gpu_type, str(task_count)))) if requests_gpus else None,
        "cpus-per-task": cpu_count,
        "partition": slurm.partition if is_gpu_job else slurm.cpu_partition or slurm.partition,
        "account": slurm.account,
        "time": _format_time_limit(slurm, estimated_seconds),
        "mem": memory,
        "signal": f"B:USR1@{slurm.warning_seconds}",
        "output": output_pattern,
        "open-mode": "append",
    }
    return [
        *(f"--{name}={value}" for name, value in option_values.items() if value),
        "--requeue",
        *extra_options,
    ]


def _get_gpu_job_resources(
    config: Config, stages: list[Stage], gpu_count: int, cluster: str
) -> tuple[int | None, str | None]:
    """Return `--cpus-per-task` and `--mem` for running `stages` concurrently, unless the user sets them.

    The request is at most a node's resources per GPU times `gpu_count`, so SLURM can always schedule it.
    """
    slurm = config.slurm
    required_cpus, required_bytes = estimate_host_resources(stages, config.trainer, gpu_count)
    cpus_per_gpu, megabytes_per_gpu = (
        scheduler.get_resources_per_gpu(slurm.partition, cluster) if required_cpus else (0, 0)
    )
    cpu_count = slurm.cpus_per_task or max(
        _MIN_GPU_JOB_CPUS, int(min(math.ceil(required_cpus / gpu_count), cpus_per_gpu))
    )
    # sbatch rejects two options for one resource, such as --mem with --mem-per-cpu.
    sets_cpus, sets_memory = (
        any(option.startswith(prefix) for option in slurm.options) for prefix in ("--cpus-per-", "--mem")
    )
    memory = slurm.memory
    if required_bytes and not (memory or sets_memory or sets_cpus):
        megabytes = int(min(required_bytes / 2**20, megabytes_per_gpu * gpu_count))
        if megabytes > scheduler.get_default_megabytes(slurm.partition, cluster, cpu_count * gpu_count):
            memory = f"{megabytes}M"
    return slurm.cpus_per_task if sets_cpus else cpu_count, memory


def _get_extra_options(slurm: SlurmConfig, *, is_gpu_job: bool, use_gpus: bool) -> list[str]:
    """Return the user's sbatch options for one job. `use_gpus` is whether any job of the run has a GPU."""
    if is_gpu_job:
        return slurm.options
    options = [option for option in slurm.options if not (use_gpus and _is_for_gpu_jobs(option, slurm))]
    return options + slurm.cpu_options


def _is_for_gpu_jobs(option: str, slurm: SlurmConfig) -> bool:
    if _QUEUE_OPTION.match(option):
        return slurm.cpu_partition is not None or "gpu" in option.lower()
    return _HARDWARE_OPTION.match(option) is not None


def _format_time_limit(slurm: SlurmConfig, estimated_seconds: float | None) -> str:
    """Return `--time`. A job that reaches it writes a checkpoint and requeues, so a low estimate is safe."""
    if estimated_seconds is None:
        return slurm.time
    minutes = math.ceil((2 * estimated_seconds + slurm.warning_seconds) / 60) + _STARTUP_MINUTES
    return slurm.time if 0 < slurm.time_seconds <= 60 * minutes else str(minutes)


def render_job_script(config: Config, code_directory: Path, arguments: list[str]) -> str:
    """Return a script that runs the copy of lit-adapt in `code_directory` with `arguments`."""
    template = resources.files("lit_adapt.slurm").joinpath("job.template").read_text(encoding="utf-8")
    return Template(template).substitute(
        setup="\n".join(config.slurm.setup),
        working_directory=shlex.quote(str(Path.cwd())),
        code_directory=shlex.quote(str(code_directory)),
        command=shlex.join([sys.executable, "-P", "-m", "lit_adapt", *arguments]),
    )
