"""A worker process: `python -m lit_adapt.launch.stage_worker FD RUNNER...`.

It calls the functions that its parent sends over the connection `FD`, and exits when that closes. The parent
holds each stage's lock.
"""

import os
import pickle
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from queue import SimpleQueue

from lit_adapt import interrupts
from lit_adapt.launch.execution import capture_result, freeze_imports, release_memory


def main(file_descriptor: str, *runner_names: str) -> None:
    """Import the functions `runner_names`, and serve requests from the connection `file_descriptor`."""
    connection = Connection(int(file_descriptor))
    requests = SimpleQueue[bytes]()
    threading.Thread(target=_receive_requests, args=(connection, requests), daemon=True).start()
    with freeze_imports():
        for runner_name in runner_names:
            resolve_name(runner_name)
    while True:
        function, arguments, defer_signals = pickle.loads(requests.get())
        with interrupts.handle_signals(defer=defer_signals):
            result = capture_result(function, *arguments)
            release_memory()
            connection.send(result)


def _receive_requests(connection: Connection, requests: SimpleQueue[bytes]) -> None:
    """Forward messages from `connection` to `requests`, and exit the process when it closes."""
    with suppress(EOFError, OSError):
        while True:
            requests.put(connection.recv_bytes())
    os._exit(0)


if __name__ == "__main__":
    with suppress(interrupts.Interrupted):  # a second signal, as when SLURM and the parent both send one
        main(*sys.argv[1:])
