"""The process of one DDP rank: `python -m lit_adapt.launch.rank_worker DIRECTORY KEY [LOCAL_RANK]`.

`launch.distributed` starts it. `DIRECTORY` holds the settings and receives the result of the stage `KEY`.
"""

import json
import os
import sys
import threading
import uuid
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from lit_adapt import interrupts
from lit_adapt.config.trainer import TrainerConfig

_COLLECTIVE_TIMEOUT = timedelta(hours=2)  # another rank may be writing a checkpoint to a slow disk


def main(scratch_directory: str, stage_key: str, local_rank: str | None = None) -> int:
    """Run this rank's part of the stage `stage_key`, and return the exit status."""
    threading.Thread(target=_watch_parent_pipe, daemon=True).start()
    with interrupts.handle_signals(defer=True):
        from lit_adapt.launch.execution import capture_result

        result = capture_result(_run_stage, Path(scratch_directory), stage_key, local_rank)
        if "summary" not in result or os.environ["RANK"] == "0":
            _write_worker_result(Path(scratch_directory), result)
    return int("error" in result)


def _watch_parent_pipe() -> None:
    """Record each signal number that the parent writes to stdin, and exit when stdin closes."""
    while signal_line := os.read(0, 16):
        interrupts.record_signal(int(signal_line))
    os._exit(1)


def set_rank_variables(trainer: TrainerConfig, local_rank: str | None) -> TrainerConfig:
    """Set the rank's environment variables, and return `trainer` adjusted for this rank.

    Lightning reads some of the variables on import. `local_rank` is None if srun has started this process.
    """
    node_rank = 0 if local_rank else int(os.environ["SLURM_NODEID"])
    device_index = int(local_rank or os.environ["SLURM_LOCALID"])
    rank = node_rank * trainer.devices + device_index
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not local_rank and visible_gpus and "," not in visible_gpus:
        # SLURM has bound each task to one GPU, so to Lightning each rank is a node with one device.
        trainer = replace(trainer, devices=1, num_nodes=trainer.world_size)
        node_rank = rank
        device_index = 0
    rank_variables = {
        "RANK": rank,
        "LOCAL_RANK": device_index,
        "NODE_RANK": node_rank,
        "GROUP_RANK": node_rank,
    }
    os.environ |= {name: str(value) for name, value in rank_variables.items()}
    return trainer


def _run_stage(scratch_directory: Path, stage_key: str, local_rank: str | None) -> dict[str, Any]:
    """Join the process group, run the stage `stage_key`, and return its summary."""
    from lit_adapt.config.loader import load_config
    from lit_adapt.launch.execution import execute_stage, freeze_imports
    from lit_adapt.launch.saved_plan import CONFIG_FILE, read_round
    from lit_adapt.pipeline.graph import make_plan

    config = load_config(scratch_directory / CONFIG_FILE)
    trainer = set_rank_variables(config.trainer, local_rank)
    rank = int(os.environ["RANK"])

    attempted_keys = read_round(scratch_directory).attempted_keys
    plan = make_plan(replace(config, trainer=trainer), download=False, attempted_keys=attempted_keys)
    stage = plan.get_stage(stage_key)
    with freeze_imports():
        import torch

        from lit_adapt.nn.hardware import choose_hardware

        resolve_name(stage.arguments.runner)

    is_gpu = choose_hardware(trainer).device.type == "cuda"
    if is_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group(
        "nccl" if is_gpu else "gloo",
        # On one node the rendezvous uses a file, so that no port is open to the network.
        store=torch.distributed.FileStore(str(scratch_directory / "rendezvous"), trainer.world_size)
        if config.trainer.num_nodes == 1
        else None,
        rank=rank,
        world_size=trainer.world_size,
        timeout=_COLLECTIVE_TIMEOUT,
    )
    return execute_stage(plan, stage, rank=rank)


def _write_worker_result(scratch_directory: Path, result: dict[str, Any]) -> None:
    """Write `result` unless another rank has written one: later errors are consequences of the first."""
    from lit_adapt.launch.distributed import RESULT_FILE

    result_path = scratch_directory / f"result-{uuid.uuid4().hex}"
    result_path.write_text(json.dumps(result), encoding="utf-8")
    with suppress(FileExistsError):
        (scratch_directory / RESULT_FILE).symlink_to(result_path.name)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
