"""The CPUs, RAM and GPU memory that this process and its workers may use."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lit_adapt.config.trainer import TrainerConfig

_PROCESS_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Resources:
    """The hardware that is available to one command."""

    cpu_count: int
    thread_count: int
    """The threads of a stage that runs alone: at most `cpu_count`, and at most what torch is set to."""
    memory_bytes: int
    device_type: str = "cpu"
    gpu_count: int = 0
    gpu_memory_bytes: int = 0
    """The minimum free memory over the GPUs."""


def detect_resources(trainer: TrainerConfig, *, needs_device: bool) -> Resources:
    """Return the resources that `trainer` can use now. Without `needs_device`, torch is not imported."""
    cpu_count = count_cpus()
    memory_bytes = get_available_memory()
    if not needs_device:
        loaded_torch = sys.modules.get("torch")
        thread_count = min(cpu_count, loaded_torch.get_num_threads()) if loaded_torch else cpu_count
        return Resources(cpu_count, thread_count, memory_bytes)

    import torch

    from lit_adapt.nn.hardware import choose_hardware

    device_type = choose_hardware(trainer).device.type
    gpu_count = min(trainer.devices, torch.cuda.device_count()) if device_type == "cuda" else 0
    gpu_memory_bytes = min((torch.cuda.mem_get_info(index)[0] for index in range(gpu_count)), default=0)
    thread_count = min(cpu_count, torch.get_num_threads())
    return Resources(cpu_count, thread_count, memory_bytes, device_type, gpu_count, gpu_memory_bytes)


def count_cpus() -> int:
    """Return the CPU count within the affinity mask, the cgroup quota and the SLURM allocation."""
    import joblib

    cpu_count = joblib.cpu_count()
    return min(cpu_count, int(os.environ.get("SLURM_CPUS_ON_NODE", cpu_count)))


def get_available_memory() -> int:
    """Return the bytes of RAM that are free within the machine, its cgroups and the SLURM allocation."""
    import psutil

    limits = [psutil.virtual_memory().available, *_read_cgroup_free_bytes()]
    megabytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or (
        int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    )
    if megabytes:
        limits.append(megabytes * 2**20 - psutil.Process().memory_info().rss)
    return min(limits)


def _read_cgroup_free_bytes() -> Iterator[int]:
    """Yield the memory limit minus the anonymous memory, for this process's cgroup and its ancestors."""
    for line in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        limit_file = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup v1 or v2
        path = Path(name.lstrip("/"))
        for directory in (_CGROUP_ROOT / controllers / ancestor for ancestor in (path, *path.parents)):
            with suppress(OSError, ValueError):  # no memory controller, or a limit of "max"
                usage = re.search(r"^(?:anon|total_rss) (\d+)", (directory / "memory.stat").read_text(), re.M)
                yield int((directory / limit_file).read_text()) - (int(usage[1]) if usage else 0)


def has_exclusive_gpus() -> bool:
    """Return whether a GPU's compute mode admits only one process."""
    try:
        return b"Exclusive" in subprocess.check_output(
            ["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"],
            stderr=subprocess.DEVNULL,
            timeout=30,
        )
    except (OSError, subprocess.SubprocessError):
        return False


def get_visible_gpu(index: int) -> str:
    """Return the `CUDA_VISIBLE_DEVICES` value that selects this process's GPU `index`."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible_devices.split(",")[index].strip() if visible_devices else str(index)
