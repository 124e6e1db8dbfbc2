"""The device, precision and micro-batch size that the `trainer` settings resolve to on this machine."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.errors import UserError
from lit_adapt.nn.driver import diagnose_gpu

CPU_MICRO_BATCH_TOKENS = 1024
"""Larger micro-batches take more memory on a CPU, and are no faster."""
_GPU_MICRO_BATCH_TOKENS = 8192
_AUTOCAST_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_MIN_BF16_HIDDEN_SIZE = 256  # below it, matrix products do not dominate the training time


@dataclass(frozen=True)
class Hardware:
    """`settings`, with each `auto` resolved."""

    device: torch.device
    precision: str
    micro_batch_tokens: int
    settings: TrainerConfig

    @property
    def num_workers(self) -> int:
        """The number of data loader processes.

        One GPU computes while the main process collates the next batch, but DDP ranks synchronise at each
        update and need a worker for that overlap. On a CPU, a worker would take a core from the model.
        """
        if self.settings.num_workers is not None:
            return self.settings.num_workers
        return int(self.device.type == "cuda" and self.settings.world_size > 1)

    def get_free_bytes(self) -> int | None:
        """Return the GPU memory that this process can still allocate, or None without a GPU."""
        if self.device.type != "cuda":
            return None
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        # Stages that share a GPU are each limited to a fraction of it.
        limit_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction())
        return min(free_bytes + torch.cuda.memory_reserved(), limit_bytes) - torch.cuda.memory_allocated()

    def select_training_precision(self, model: Any) -> "Hardware":
        """Return this hardware with the precision that `auto` means for training `model`.

        On a CPU with native bf16, transformers train in it. Prediction there stays in float32.
        """
        hidden_size = getattr(getattr(model, "config", None), "hidden_size", 0)
        is_bf16_faster = hidden_size >= _MIN_BF16_HIDDEN_SIZE and has_native_bf16(self.device)
        return (
            replace(self, precision="bf16-mixed")
            if self.settings.precision == "auto" and is_bf16_faster
            else self
        )

    def autocast(self) -> torch.autocast:
        """Return the autocast context for `precision`."""
        dtype = _AUTOCAST_TYPES.get(self.precision)
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has instructions for bf16 matrix products. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def choose_hardware(settings: TrainerConfig) -> Hardware:
    """Resolve `settings` on this machine. Raise `UserError` if it lacks the requested devices."""
    if settings.accelerator in ("auto", "gpu", "cuda") and (gpu_error := diagnose_gpu()):
        raise UserError(f"{gpu_error} To run on the CPU instead, set trainer.accelerator=cpu.")
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    # `auto` excludes Apple's GPUs, which are untested.
    candidates = {"auto": ["cuda", "cpu"], "gpu": ["cuda", "mps"]}.get(
        settings.accelerator, [settings.accelerator]
    )
    device_type = next((device_type for device_type in candidates if is_available[device_type]), None)
    if device_type is None:
        raise UserError(
            f"trainer.accelerator is {settings.accelerator}, but torch finds no such device. "
            "Run on a machine that has one, or remove trainer.accelerator."
        )
    device_count = {"cuda": torch.cuda.device_count(), "mps": 1}.get(device_type)
    # A SLURM prediction job has one GPU regardless of `devices`, so under SLURM only DDP ranks check.
    if (
        device_count
        and settings.devices > device_count
        and ("SLURM_JOB_ID" not in os.environ or "LOCAL_RANK" in os.environ)
    ):
        raise UserError(
            f"trainer.devices is {settings.devices}, but this machine has {device_count}. Lower it."
        )
    precision = settings.precision
    if precision == "auto" and device_type == "cuda":
        precision = "bf16-mixed" if has_native_bf16(torch.device(device_type)) else "16-mixed"
    elif precision in ("auto", "32"):
        precision = "32-true"
    micro_batch_tokens = settings.micro_batch_tokens or (
        _GPU_MICRO_BATCH_TOKENS if device_type == "cuda" else CPU_MICRO_BATCH_TOKENS
    )
    return Hardware(torch.device(device_type), precision, micro_batch_tokens, settings)
