"""Timing of a command, and formatting of repeated measurements."""

import os
import statistics
import subprocess
import time
from pathlib import Path


def format_median_and_range(values: list[float], digits: int) -> str:
    """Return `median (min-max)` of `values`, with `digits` decimals."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def run_command(command: list[str], directory: Path) -> tuple[float, float]:
    """Run `command` in `directory`, and return its seconds and its peak memory in GB."""
    start_time = time.perf_counter()
    with (directory / "log").open("w") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=directory, stdout=log, stderr=log).pid, 0)
    if status:
        raise SystemExit((directory / "log").read_text())
    return time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e9
