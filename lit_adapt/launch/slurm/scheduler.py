"""Wrappers of SLURM's commands. None of them requires the accounting database."""

import math
import os
import re
import subprocess
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from lit_adapt.errors import UserError

_RETRY_DELAYS_SECONDS = (1, 3, 10, 30)
_TRANSIENT_ERROR = re.compile("timed out|unable to contact|temporarily|zero bytes", re.IGNORECASE)


class Job(NamedTuple):
    """One line of `squeue`."""

    id: str
    """As `sbatch --parsable` prints it: `NUMBER`, or `NUMBER;CLUSTER` for a cluster that was named."""
    name: str
    state: str
    comment: str
    reason: str


def _run_command(*command: str, script: str | None = None) -> str:
    """Run `command` with `script` as its stdin, and return its stdout. Raise `UserError` if it fails."""
    # A new job would inherit the variables of an enclosing allocation, and defaults such as SQUEUE_PARTITION
    # would hide jobs. The user's SBATCH_ variables are passed on.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("SLURM_CONF", "SLURM_JWT"))
        or not name.startswith(("SLURM_", "SQUEUE_", "SCANCEL_"))
    }
    try:
        process = subprocess.run(
            command, input=script, capture_output=True, encoding="utf-8", env=environment
        )
    except FileNotFoundError as error:
        raise UserError(f"{command[0]} was not found. Run this on a cluster's login node.") from error
    if process.returncode:
        raise UserError(
            f"{command[0]} failed: {' '.join(process.stderr.split())}. Check the site's settings."
        )
    return process.stdout


def _run_command_with_retries(*command: str) -> str:
    """Run the idempotent `command`, retrying after transient errors.

    An overloaded controller drops requests, and one lost requeue would stop a whole run.
    """
    for delay_seconds in _RETRY_DELAYS_SECONDS:
        try:
            return _run_command(*command)
        except UserError as error:
            if not _TRANSIENT_ERROR.search(str(error)):
                raise
            time.sleep(delay_seconds)
    return _run_command(*command)


def get_job_number(job_id: str) -> int:
    """Return `job_id` without its cluster name."""
    return int(job_id.partition(";")[0])


def list_clusters(job_ids: Iterable[str]) -> list[str]:
    """Return the clusters that `job_ids` name. The empty string stands for the local one."""
    return sorted({job_id.partition(";")[2] for job_id in job_ids})


def get_target_cluster(options: Sequence[str]) -> str:
    """Return the cluster that sbatch's `options` or the environment name, or the empty string."""
    names = [os.environ.get("SLURM_CLUSTERS"), os.environ.get("SBATCH_CLUSTERS")]
    names += [
        option.partition("=")[2] for option in options if option.startswith(("--cluster=", "--clusters="))
    ]
    cluster = next(filter(None, reversed(names)), "")
    if cluster == "all" or "," in cluster:
        raise UserError(
            f"A run's jobs depend on each other, so they need one cluster, not {cluster}. "
            "Set slurm.options=[--clusters=NAME]."
        )
    return cluster


def format_cluster_option(cluster: str) -> list[str]:
    """Return the option that selects `cluster`, or no option for the local cluster."""
    return [f"--clusters={cluster}"] if cluster else []


def submit_job(options: list[str], script: str) -> str:
    """Submit `script` with sbatch's `options`, and return the job's id."""
    return _run_command("sbatch", "--parsable", *options, script=script).strip().rpartition("\n")[2]


def list_user_jobs(*, clusters: Iterable[str] = (), with_ended: bool = False) -> dict[str, Job]:
    """Return this user's lit-adapt jobs by id, on `clusters` or else on the environment's cluster.

    `with_ended` includes ended jobs, which SLURM lists for a few minutes.
    """
    # Without --all, squeue omits jobs in hidden partitions.
    options = ["--me", "--all", "--noheader", "--format=%i|%j|%T|%k|%r", *(["--states=all"] * with_ended)]
    jobs = []
    for cluster in list(clusters) or [get_target_cluster([])]:
        for line in _run_command_with_retries(
            "squeue", *options, *format_cluster_option(cluster)
        ).splitlines():
            job_number, *fields = line.split("|")
            if len(fields) == len(Job._fields) - 1 and job_number.isdecimal():
                jobs.append(Job(f"{job_number};{cluster}" if cluster else job_number, *fields))
    return {job.id: job for job in jobs if job.name.startswith("lit-adapt-")}


def cancel_jobs(job_ids: list[str]) -> None:
    """Cancel `job_ids`, newest first. Otherwise cancelling a job would start those that depend on it."""
    for cluster in list_clusters(job_ids):
        job_numbers = sorted(
            (get_job_number(job_id) for job_id in job_ids if list_clusters([job_id]) == [cluster]),
            reverse=True,
        )
        _run_command("scancel", *format_cluster_option(cluster), *map(str, job_numbers))


def requeue_current_job() -> bool:
    """Requeue the SLURM job of this process, and return whether there is one."""
    job_id = os.environ.get("SLURM_JOB_ID")
    if job_id and (array_id := os.environ.get("SLURM_ARRAY_JOB_ID")):
        # One task's SLURM_JOB_ID is the array's id, which would requeue every task.
        job_id = f"{array_id}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    if job_id:
        _run_command_with_retries("scontrol", "requeue", job_id)
    return bool(job_id)


def get_first_node() -> str:
    """Return the first host name of this allocation. Under `salloc`, this process runs on another host."""
    return _run_command("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()[0]


def has_gpus(partition: str | None, cluster: str = "") -> bool:
    """Return whether `partition` of `cluster` has GPUs, or True if `sinfo` fails."""
    try:
        return "gpu" in _query_nodes("%G", partition, cluster)
    except UserError:
        return True


def get_resources_per_gpu(partition: str | None, cluster: str) -> tuple[float, float]:
    """Return the minimum CPU count and megabytes per GPU over the nodes of `partition`, or infinities."""
    nodes = []
    with suppress(UserError):
        output = _query_nodes("%c|%m|%G", partition, cluster)
        nodes = re.findall(r"^(\d+)\+?\|(\d+)\+?\|.*?\bgpu(?::[^:,(\s]+)?:([1-9]\d*)\b", output, re.MULTILINE)
    return (
        min((int(cpu_count) / int(gpu_count) for cpu_count, _, gpu_count in nodes), default=math.inf),
        min((int(megabytes) / int(gpu_count) for _, megabytes, gpu_count in nodes), default=math.inf),
    )


def get_default_megabytes(partition: str | None, cluster: str, cpu_count: int) -> float:
    """Return the RAM of a job with `cpu_count` CPUs and no `--mem`, or infinity if unknown or unlimited."""
    with suppress(UserError):
        for entity in [["partition", partition], ["config"]] if partition else [["config"]]:
            output = _run_command("scontrol", *format_cluster_option(cluster), "show", *entity)
            if "DefMemPerGPU" in output:
                break
            if match := re.search(r"DefMemPer(CPU|Node) *= *([1-9]\d*)", output):
                return int(match[2]) * (cpu_count if match[1] == "CPU" else 1)
    return math.inf


def _query_nodes(output_format: str, partition: str | None, cluster: str) -> str:
    options = [*format_cluster_option(cluster), *([f"--partition={partition}"] if partition else [])]
    return _run_command("sinfo", "--noheader", "--exact", f"--format={output_format}", *options)
