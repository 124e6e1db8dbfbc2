"""`lit-adapt doctor`: whether this node can train, and the fix for each failure.

Each check returns a description of the component, or raises an error whose message names the fix.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from lit_adapt.config.schema import Config
from lit_adapt.errors import UserError
from lit_adapt.formats.files import expand_user_path
from lit_adapt.launch.slurm.scheduler import format_cluster_option, get_target_cluster
from lit_adapt.nn.driver import query_driver_version
from lit_adapt.nn.hardware import choose_hardware, has_native_bf16
from lit_adapt.nn.kernels.flash_attention import supports_flash_attention
from lit_adapt.nn.neighbors import create_search_function, import_faiss
from lit_adapt.terminal import escape_control_characters
from lit_adapt.training.loggers.wandb_run import check_login

_TIMEOUT_SECONDS = 60
_LOCK_PROBE = "import sys, filelock; filelock.FileLock(sys.argv[1], timeout=0).acquire()"


class _NotApplicableError(Exception):
    """The checked component is absent, and these settings do not need it."""


def _get_device(config: Config) -> torch.device:
    try:
        return choose_hardware(config.trainer).device
    except UserError:
        return torch.device("cpu")  # the GPU check has reported the error


def _get_cuda_device(config: Config) -> torch.device:
    if (device := _get_device(config)).type != "cuda":
        raise _NotApplicableError("It requires a GPU.")
    return device


def _check_gpu(config: Config) -> str:
    device = choose_hardware(config.trainer).device
    if device.type != "cuda":
        raise _NotApplicableError(f"No NVIDIA GPU is in use. Training runs on the {device.type} device.")
    torch.ones(8, 8, device=device).matmul(torch.ones(8, 8, device=device)).cpu()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, driver {query_driver_version()}, "
        f"CUDA {torch.version.cuda}, {free_bytes / 1e9:.0f} of {total_bytes / 1e9:.0f} GB free."
    )


def _check_bf16(config: Config) -> str:
    device = _get_device(config)
    if has_native_bf16(device):
        return f"Native on the {device.type} device."
    if config.trainer.precision == "bf16-mixed":
        raise UserError(f"The {device.type} device emulates bf16, which is slow. Set trainer.precision=auto.")
    fallback = "fp16" if device.type == "cuda" else "float32"
    raise _NotApplicableError(
        f"No bf16 on the {device.type} device, so trainer.precision=auto is {fallback}."
    )


def _check_flash_attention(config: Config) -> str:
    device = _get_cuda_device(config)
    if torch.cuda.get_device_capability() < (8, 0):
        raise _NotApplicableError("It requires an Ampere or newer GPU, so attention is padded.")
    if not supports_flash_attention(device, torch.bfloat16, 64):
        raise RuntimeError("the kernel fails or gives wrong results, so attention is padded and slower")
    return "It matches the reference attention, forward and backward."


def _check_nccl(config: Config) -> str:
    device = _get_cuda_device(config)
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        torch.distributed.all_reduce(torch.ones(1, device=device))
    finally:
        torch.distributed.destroy_process_group()
    return f"Version {'.'.join(map(str, torch.cuda.nccl.version()))} runs on one GPU."


def _check_faiss(config: Config) -> str:
    if (faiss := import_faiss()) is None:
        raise _NotApplicableError("It is not installed, so torch does the kNN search.")
    vectors = np.eye(4, dtype=np.float32)
    _, indices = create_search_function(vectors, 1, _get_device(config))(vectors)
    if indices[:, 0].tolist() != [0, 1, 2, 3]:
        raise RuntimeError("a search returned the wrong neighbors")
    return f"Version {faiss.__version__}, with {faiss.get_num_gpus()} GPUs."


def _check_file_locks(config: Config) -> str:
    cache_directory = expand_user_path(config.cache_dir).resolve()
    existing_directory = next(path for path in (cache_directory, *cache_directory.parents) if path.exists())
    with (
        tempfile.TemporaryDirectory(dir=existing_directory) as directory,
        FileLock(Path(directory, "lock")) as lock,
    ):
        command = [sys.executable, "-P", "-c", _LOCK_PROBE, lock.lock_file]
        probe = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_SECONDS)
    if b"Timeout" not in probe.stderr:
        raise RuntimeError(f"a second process acquired a lock that was already held, in {existing_directory}")
    return f"They exclude a second process on this node, in {existing_directory}."


def _check_slurm(config: Config) -> str:
    partition = config.slurm.partition
    if not shutil.which("sbatch"):
        if partition:
            raise UserError("slurm.partition is set, but sbatch is not on PATH. Use a cluster's login node.")
        raise _NotApplicableError("sbatch is not on PATH, so `submit` cannot be used here.")
    command = ["sinfo", "--all", "--noheader", "--format=%R"]
    command += format_cluster_option(get_target_cluster(config.slurm.options))
    sinfo_process = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    if sinfo_process.returncode:
        raise RuntimeError(" ".join(sinfo_process.stderr.split()))
    partitions = sorted(
        {line for line in sinfo_process.stdout.splitlines() if not line.startswith("CLUSTER: ")}
    )
    for setting in ("partition", "cpu_partition"):
        requested_partitions = getattr(config.slurm, setting)
        if requested_partitions and not set(requested_partitions.split(",")) <= set(partitions):
            raise UserError(
                f"slurm.{setting}={requested_partitions} is unknown. Choose from {', '.join(partitions)}."
            )
    return f"The controller responds, with partitions {', '.join(partitions)}."


def _check_wandb(config: Config) -> str:
    if config.wandb.project:
        check_login(config.wandb)
        return "Runs can be logged."
    if find_spec("wandb") is None:
        raise _NotApplicableError("It is not installed, and wandb.project is not set.")
    try:
        check_login(replace(config.wandb, project="doctor"))
    except UserError:
        raise _NotApplicableError(
            "There is no login. Run `wandb login` before you set wandb.project."
        ) from None
    return "Runs can be logged once wandb.project is set."


_CHECKS: dict[str, tuple[Callable[[Config], str], str]] = {
    "GPU and driver": (_check_gpu, "Check that nvidia-smi shows the GPU with free memory."),
    "bf16": (_check_bf16, "Set trainer.precision=32."),
    "FlashAttention": (_check_flash_attention, "Install the torch version in constraints.txt."),
    "NCCL": (_check_nccl, "Rerun with NCCL_DEBUG=INFO, or set trainer.devices=1."),
    "FAISS": (_check_faiss, "Uninstall both faiss-cpu and faiss-gpu, then install one or neither."),
    "File locks": (_check_file_locks, "Set cache_dir to a writable directory with locks (Lustre: -o flock)."),
    "SLURM": (_check_slurm, "Check SLURM_CONF, and that this node reaches the controller."),
    "W&B login": (_check_wandb, "Run `pip install wandb` and `wandb login`, or set wandb.mode=offline."),
}
"""Each check, and the fix for an error other than a `UserError`, which names its own."""


def run_doctor(config: Config) -> int:
    """Print each check's result for `config`, and return the exit status: 1 if any failed."""
    print(f"Python {sys.version.split()[0]}, torch {torch.__version__}")
    failure_count = 0
    for name, (check, fix) in _CHECKS.items():
        try:
            state, detail = "ok", check(config)
        except _NotApplicableError as reason:
            state, detail = "unused", str(reason)
        except UserError as error:
            state, detail = "FAILED", str(error)
        except Exception as error:  # a broken installation can raise anything
            state, detail = "FAILED", f"{type(error).__name__}: {str(error).partition('\n')[0]}. {fix}"
        failure_count += state == "FAILED"
        print(escape_control_characters(f"{state:7}{name:16}{detail}"), flush=True)
    print(f"{failure_count} of {len(_CHECKS)} checks failed.")
    return int(failure_count > 0)
