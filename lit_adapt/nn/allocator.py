"""glibc allocator settings for training on a CPU.

By default glibc unmaps each large block when it is freed, so the kernel must zero its pages again for the
next update.
"""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

# mallopt's parameter numbers.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

_RETAINING_OPTIONS = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}
# The values to which glibc's dynamic tuning converges.
_DEFAULT_OPTIONS = {_M_TRIM_THRESHOLD: 2**26, _M_MMAP_THRESHOLD: 2**25, _M_MMAP_MAX: 2**16}


@contextmanager
def retain_freed_memory(device: torch.device) -> Iterator[Callable[[], None]]:
    """Keep freed memory in the heap, if `device` is the CPU and the C library is glibc.

    Yields a function that returns free memory to the operating system, which also happens on exit.
    """
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield lambda: None
        return
    libc = ctypes.CDLL(None)
    for option in _RETAINING_OPTIONS.items():
        libc.mallopt(*option)
    try:
        yield lambda: libc.malloc_trim(0)
    finally:
        for option in _DEFAULT_OPTIONS.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)
