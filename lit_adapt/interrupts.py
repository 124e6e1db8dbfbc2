"""Handlers for SIGINT (Ctrl-C), SIGTERM and SLURM's time-limit signal.

Code that can write a checkpoint defers them: the handler only records the signal, and that code checks
`received_signal` between updates. Elsewhere the handler raises `Interrupted` immediately.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

TIME_LIMIT_SIGNAL = getattr(signal, "SIGUSR1", signal.SIGTERM)
"""Sent by SLURM `slurm.warning_seconds` before a job's time limit. Windows has no SIGUSR1."""
HANDLED_SIGNALS = {signal.SIGINT, signal.SIGTERM, TIME_LIMIT_SIGNAL}

received_signal = 0
"""The number of the signal that requested termination, or 0."""
_is_deferred = False


class Interrupted(BaseException):
    """The command was stopped by the signal `signal_number`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def record_signal(signal_number: int) -> None:
    """Set `received_signal` to `signal_number`."""
    global received_signal
    # The time-limit signal causes a requeue, so it must never replace a cancellation.
    if signal_number != TIME_LIMIT_SIGNAL or not received_signal:
        received_signal = signal_number


def raise_if_signal_received() -> None:
    """Raise `Interrupted` if a signal has been recorded."""
    if received_signal:
        raise Interrupted(received_signal)


def _handle_signal(signal_number: int, _frame: FrameType | None) -> None:
    is_second_sigint = signal_number == received_signal == signal.SIGINT
    record_signal(signal_number)
    if is_second_sigint or not _is_deferred:
        raise_if_signal_received()
    if signal_number == signal.SIGINT:
        # os.write is reentrant. `logging` and `print` may hold a lock when the handler runs.
        os.write(2, b"\nSaving a checkpoint after this update. Press Ctrl-C again to stop immediately.\n")


def install_handlers() -> dict[int, Any]:
    """Install the handler for `HANDLED_SIGNALS`, and return the previous handlers by signal number."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {signal_number: signal.signal(signal_number, _handle_signal) for signal_number in HANDLED_SIGNALS}


@contextmanager
def handle_signals(*, defer: bool = False) -> Iterator[None]:
    """Handle `HANDLED_SIGNALS` within the context. With `defer`, a signal is recorded instead of raised."""
    global received_signal, _is_deferred
    if threading.current_thread() is not threading.main_thread():  # the state belongs to the main thread
        yield
        return
    was_deferred = _is_deferred
    _is_deferred = was_deferred or defer
    previous_handlers = install_handlers()
    try:
        yield
    finally:
        _is_deferred = was_deferred
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)
        if _handle_signal not in previous_handlers.values():  # the outermost context
            received_signal = 0


def ignore_signals(*_: Any) -> None:
    """Ignore `HANDLED_SIGNALS` in a loader process, which must run until its parent has checkpointed."""
    for signal_number in HANDLED_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
