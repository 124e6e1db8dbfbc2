"""Runs a stage with DDP: starts and monitors one process per device, directly or through `srun`.

Each rank reads its stdin. A line with a signal number makes it write a checkpoint and stop. End of file
means that this process has died and released the stage's lock, so the rank exits.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_adapt import interrupts
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.errors import TrainingError, UserError
from lit_adapt.launch.execution import unpack_result
from lit_adapt.launch.resources import count_cpus
from lit_adapt.launch.saved_plan import save_plan
from lit_adapt.launch.slurm.scheduler import get_first_node
from lit_adapt.pipeline.graph import Plan
from lit_adapt.pipeline.stage import Stage

RESULT_FILE = "result.json"


def _count_slurm_tasks() -> int:
    """Return the task count of this process's SLURM allocation, or 1 outside SLURM."""
    if "SLURM_JOB_ID" not in os.environ:
        return 1
    # Some 23.02 releases leave SLURM_NTASKS unset in a job that has only --ntasks-per-node.
    if "SLURM_NTASKS" not in os.environ and "SLURM_NTASKS_PER_NODE" in os.environ:
        return int(os.environ["SLURM_NTASKS_PER_NODE"]) * int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    return int(os.environ.get("SLURM_NTASKS", 1))


def check_allocation(trainer: TrainerConfig) -> None:
    """Raise `UserError` if the SLURM allocation does not match the devices and nodes of `trainer`."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise UserError("lit-adapt starts its own ranks. Run it once in the job script, without srun.")
    task_count = _count_slurm_tasks()
    node_count = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    if trainer.num_nodes > 1 and "SLURM_JOB_ID" not in os.environ:
        raise UserError("trainer.num_nodes above 1 needs a SLURM job. Use `lit-adapt submit`.")
    # With one task, as in an interactive shell, ranks on the one node start directly.
    is_single_task = task_count == node_count == 1
    if node_count != trainer.num_nodes or not (is_single_task or task_count == trainer.world_size):
        raise UserError(
            f"This job has {task_count} tasks on {node_count} nodes, but trainer.devices={trainer.devices} "
            f"and trainer.num_nodes={trainer.num_nodes}. Change those, or request "
            f"--nodes={trainer.num_nodes} --ntasks-per-node={trainer.devices}."
        )


def run_distributed(plan: Plan, stage: Stage) -> dict[str, Any]:
    """Run `stage` on all devices and nodes of `plan.config.trainer`, and return its summary."""
    with (
        tempfile.TemporaryDirectory(
            dir=plan.store.get_directory(stage), ignore_cleanup_errors=True
        ) as directory_name,
        interrupts.handle_signals(defer=True),
    ):
        scratch_directory = Path(directory_name)
        save_plan(plan, scratch_directory)
        processes = _start_ranks(
            plan.config.trainer,
            [sys.executable, "-P", "-m", "lit_adapt.launch.rank_worker", directory_name, stage.key],
        )
        try:
            exit_status = _wait_for_ranks(processes)
        finally:
            for process in processes:
                _stop_process(process)
        if not (scratch_directory / RESULT_FILE).exists():
            interrupts.raise_if_signal_received()
            raise TrainingError(
                f"A DDP rank exited with status {exit_status} and no error message. "
                "It may have been killed because memory ran out."
            )
        return unpack_result(json.loads((scratch_directory / RESULT_FILE).read_text(encoding="utf-8")))


def _start_ranks(trainer: TrainerConfig, command: list[str]) -> list[subprocess.Popen]:
    """Start `command` once for each rank of `trainer`, and return the ranks' processes, or srun's."""
    # A site may need another interface's name or an open port, so the user's values take precedence.
    rendezvous_variables = {
        "MASTER_ADDR": os.environ.get("MASTER_ADDR")
        or (get_first_node() if trainer.num_nodes > 1 else "127.0.0.1"),
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(_find_free_port()),
    }
    if trainer.num_nodes == 1:
        rendezvous_variables["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    cpus_per_task = os.environ.get("SLURM_CPUS_PER_TASK")
    if _count_slurm_tasks() > 1:
        options = [
            f"--nodes={trainer.num_nodes}",
            f"--ntasks={trainer.world_size}",
            f"--ntasks-per-node={trainer.devices}",
            "--kill-on-bad-exit=1",
        ]
        options += ["--wait=0"]  # for rank 0, which exports after the others have ended
        # --gpus-per-task would hide the other ranks' GPUs, which NCCL needs for peer-to-peer transfers.
        options += ["--gpu-bind=none"] if "SLURM_GPUS_PER_TASK" in os.environ else []
        options += [f"--cpus-per-task={cpus_per_task}"] if cpus_per_task else []
        launches = [(["srun", "--export=ALL", *options, *command], {"OMP_NUM_THREADS": cpus_per_task or "1"})]
    else:
        thread_variables = {"OMP_NUM_THREADS": str(max(1, count_cpus() // trainer.devices))}
        launches = [([*command, str(rank)], thread_variables) for rank in range(trainer.devices)]
    # In a new session, the ranks do not receive Ctrl-C from the terminal. This process forwards it.
    return [
        subprocess.Popen(
            arguments,
            stdin=subprocess.PIPE,
            bufsize=0,
            env=default_variables | os.environ | rendezvous_variables,
            start_new_session=True,
        )
        for arguments, default_variables in launches
    ]


def _find_free_port() -> int:
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


def _wait_for_ranks(processes: list[subprocess.Popen]) -> int:
    """Wait until all `processes` have exited or one has failed, and return the exit status."""
    is_signal_forwarded = False
    while True:
        exit_statuses = [process.poll() for process in processes]
        if any(exit_statuses) or None not in exit_statuses:
            return next(filter(None, exit_statuses), 0)
        if interrupts.received_signal and not is_signal_forwarded:
            is_signal_forwarded = True
            for process in processes:
                with suppress(BrokenPipeError):
                    process.stdin.write(b"%d\n" % interrupts.received_signal)  # type: ignore[union-attr]
        time.sleep(0.05)


def _stop_process(process: subprocess.Popen) -> None:
    try:
        process.communicate(timeout=10)  # closes its stdin, which makes a rank exit
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
