"""Helpers for tests that start, poll and kill processes."""

import os
import signal
import sys
import time
from itertools import count

import psutil


def wait_until(condition, timeout=300, poll_interval=0.02):
    """Poll `condition` until it returns a true value, and return that. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (condition_value := condition()):
        assert time.monotonic() < deadline, f"The condition was not met in {timeout} seconds."
        time.sleep(poll_interval)
    return condition_value


def is_alive(process):
    """Return whether the `psutil.Process` `process` exists and is not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_until_killed(function, call_index):
    """Call `function` in a child that gets SIGKILL before its file-system call `call_index`.

    Return whether it was killed.
    """
    if (pid := os.fork()) == 0:
        call_indices = count()

        def kill_at_index(event, _):
            if event.startswith(("open", "os.", "shutil.")) and next(call_indices) == call_index:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(kill_at_index)
            function()
            os._exit(0)
        finally:
            os._exit(1)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert exit_code in (0, -signal.SIGKILL)
    return exit_code != 0
