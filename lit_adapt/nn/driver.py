"""Detection of an NVIDIA GPU that the installed torch cannot use."""

import os
import re
import subprocess

import torch

_INSTALL_HINT = "install a torch build for {} (https://pytorch.org/get-started/locally)"
_MIN_DRIVER_BY_CUDA_MAJOR = {"12": 525, "13": 580}


def query_driver_version() -> str | None:
    """Return the NVIDIA driver's version, or None if `nvidia-smi` is absent or lists no GPU."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    if "version mismatch" in output:
        return "with a kernel module of another version"
    match = re.search(r"\d{3,}\.[\d.]+", output)
    return match and match[0]


def diagnose_gpu() -> str | None:
    """Return why torch cannot use this machine's GPU, with the fix. None if it can, or if there is no GPU."""
    if torch.cuda.is_available():
        return _diagnose_architecture()
    # SLURM hides the GPUs from a job that requested none with one of these values.
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return None
    # `device_count` queries NVML, which works even if the driver is too old for the CUDA runtime.
    driver_version = query_driver_version()
    if driver_version is None and not torch.cuda.device_count():
        return None
    gpu = f"This machine has an NVIDIA GPU (driver {driver_version or 'of unknown version'})"
    if torch.version.cuda is None:
        return f"{gpu}, but torch {torch.__version__} has no CUDA support: {_INSTALL_HINT.format('CUDA')}."
    min_driver = _MIN_DRIVER_BY_CUDA_MAJOR.get(torch.version.cuda.partition(".")[0])
    requirement = f"driver {min_driver} or later" if min_driver else "a driver that supports it"
    return (
        f"{gpu}, but torch {torch.__version__} cannot use it. Its CUDA {torch.version.cuda} needs "
        f"{requirement}. Update the driver and reboot, or "
        f"{_INSTALL_HINT.format('the CUDA version that nvidia-smi shows')}."
    )


def _diagnose_architecture() -> str | None:
    compiled_capabilities = [
        int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list() if name.startswith("sm_")
    ]
    if not compiled_capabilities or not torch.cuda.device_count():
        return None
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor >= min(compiled_capabilities):
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()} "
        f"(compute capability {major}.{minor}, below {min(compiled_capabilities) / 10}): "
        f"{_INSTALL_HINT.format('CUDA 12.6')}."
    )
