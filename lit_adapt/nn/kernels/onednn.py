"""Float32 matrix products by oneDNN, for processors on which torch's default, MKL, runs at half speed."""

import os
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_MIN_MULTIPLICATIONS = 2**24  # below this, selecting a kernel takes longer than it saves

# oneDNN caches a kernel per shape, in bf16 too, and nearly every batch has a new token count. The default
# capacity of 1,024 kernels would take gigabytes. It reads these variables when it first runs.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "128")


@cache
def prefers_onednn() -> bool:
    """Return whether this is an AMD processor with AVX-512. A timing would make results nondeterministic."""
    cpuinfo_path = Path("/proc/cpuinfo")
    is_amd = cpuinfo_path.exists() and "AuthenticAMD" in cpuinfo_path.read_text()
    return (
        is_amd
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


def should_use_onednn(left: Tensor, right: Tensor) -> bool:
    """Return whether oneDNN multiplies `left` by `right` faster than torch's default kernel does."""
    is_large = left.numel() * right.shape[-1] >= _MIN_MULTIPLICATIONS
    return is_large and left.is_cpu and left.dtype == right.dtype == torch.float32 and prefers_onednn()


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ right + bias` for two matrices. The result has no gradient."""
    if not should_use_onednn(left, right):
        return left @ right if bias is None else torch.addmm(bias, left, right)
    right = right if right.T.is_contiguous() else right.contiguous()  # any other layout is very slow
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.T, bias, "none", [], "")
