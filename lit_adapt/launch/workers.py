"""The parent's side of the worker processes that run stages concurrently.

Workers are new interpreters. A fork would inherit this process's CUDA and OpenMP state, and
`multiprocessing` would run a script with no `__main__` guard again in each worker.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import wait
from typing import Any

from lit_adapt import interrupts
from lit_adapt.errors import TrainingError
from lit_adapt.launch.execution import check_models, execute_with_limits, unpack_result
from lit_adapt.launch.groups import StageGroup
from lit_adapt.launch.resources import get_visible_gpu
from lit_adapt.pipeline.graph import Plan
from lit_adapt.pipeline.models import PretrainedModel
from lit_adapt.pipeline.stage import Stage
from lit_adapt.progress import REDRAW_SECONDS_VARIABLE, OutputRelay

_POLL_SECONDS = 0.05


class Worker:
    """One process, which is reused from stage to stage, and started again if it has died."""

    def __init__(self, runner_names: list[str], environment: dict[str, str]) -> None:
        """Start a process that imports the stage functions `runner_names`, with the extra `environment`."""
        self._runner_names = runner_names
        self._environment = environment
        self._start_process()

    def _start_process(self) -> None:
        self._connection, child_connection = Pipe()
        self._output_descriptor, child_output = os.pipe()
        os.set_blocking(self._output_descriptor, False)
        with child_connection, open(child_output, "wb") as output:
            descriptor = child_connection.fileno()
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-u",
                    "-m",
                    "lit_adapt.launch.stage_worker",
                    str(descriptor),
                    *self._runner_names,
                ],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[descriptor],
                env=os.environ | self._environment,
                start_new_session=True,  # Ctrl-C reaches only the parent, which forwards it
            )

    def execute(
        self, plan: Plan, stage: Stage, group: StageGroup, stop_event: threading.Event
    ) -> dict[str, Any]:
        """Run `stage` within the limits of `group` and return its summary.

        After a signal or `stop_event`, the worker writes a checkpoint and this raises `Interrupted`.
        """
        minimal_plan = replace(
            plan, task=None, corpora={}, arms={}, branches=[], stages=[], sweeps={}, preview_stages=[]
        )
        arguments = (minimal_plan, stage, group.thread_count, group.gpu_memory_bytes)
        return self._call_function(
            (execute_with_limits, arguments, stage.resource == "ranks"), stage.name, stop_event
        )

    def check_models(self, stages: list[Stage]) -> None:
        """Run `execution.check_models` in the worker, which has already imported what it needs."""
        for stage in stages:
            if isinstance(model := stage.arguments.get_model_source(), PretrainedModel):
                model.fetch_path()  # in this process, which can show a download's progress bar
        self._call_function((check_models, (stages,), False), "model check", threading.Event())

    def _call_function(self, request: tuple, output_prefix: str, stop_event: threading.Event) -> Any:
        """Send a function, its arguments and whether it defers signals, and return its result."""
        if self._process.poll() is not None:
            self.close()
            self._start_process()
        try:
            self._connection.send(request)
            self._relay_output(output_prefix, stop_event)
            if self._connection.poll():
                return unpack_result(self._connection.recv())
        except (EOFError, OSError):
            pass
        raise self._create_exit_error(stop_event)

    def _relay_output(self, prefix: str, stop_event: threading.Event) -> None:
        """Print the worker's output until it replies or dies."""
        is_stopping = is_finished = False
        with OutputRelay(prefix) as relay:
            while not is_finished:
                if not is_stopping and (interrupts.received_signal or stop_event.is_set()):
                    is_stopping = True
                    self._process.terminate()
                readable_objects = wait([self._connection, self._output_descriptor], _POLL_SECONDS)
                # A dead worker's forked data loader can keep the connection open.
                is_finished = self._connection in readable_objects or self._process.poll() is not None
                with suppress(BlockingIOError):
                    while chunk := os.read(self._output_descriptor, 2**16):
                        relay.write(chunk)

    def _create_exit_error(self, stop_event: threading.Event) -> BaseException:
        """Reap the dead process, and return the exception to raise for its stage."""
        self.kill()
        exit_status = self._process.wait()
        if interrupts.received_signal or stop_event.is_set():
            return interrupts.Interrupted(interrupts.received_signal or signal.SIGTERM)
        if exit_status == -signal.SIGKILL:
            return TrainingError(
                "Its worker process was killed (SIGKILL), usually because memory ran out. "
                "Lower trainer.parallel_stages, and run the same command to resume."
            )
        return TrainingError(f"Its worker process exited with status {exit_status}.")

    def kill(self) -> None:
        """Send SIGKILL to the process, without waiting for it."""
        self._process.kill()

    def close(self) -> None:
        """Kill the process, wait for it, and close its pipes."""
        self.kill()
        self._process.wait()
        self._connection.close()
        os.close(self._output_descriptor)


class WorkerPool(threading.local):
    """The workers of one command, which all of its runs use."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self._gpu_count = 0

    def start(self, groups: list[StageGroup]) -> None:
        """Start the workers that `groups` require and that are not running. GPUs are assigned round-robin."""
        if not (groups := [group for group in groups if group.thread_count]):
            return
        gpu_count = max(group.gpu_count for group in groups)
        if gpu_count and gpu_count != self._gpu_count:
            self.close()
            self._gpu_count = gpu_count
        runner_names = sorted(
            {stage.arguments.runner for group in groups if group.worker_count > 1 for stage in group.stages}
        )
        environment = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONIOENCODING": "utf-8",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",  # the parent has shown the download
            REDRAW_SECONDS_VARIABLE: "0.5" if sys.stderr.isatty() else "30",
        }
        worker_count = max(min(group.worker_count, len(group.stages)) for group in groups)
        for index in range(len(self.workers), worker_count):
            if self._gpu_count:
                environment = environment | {"CUDA_VISIBLE_DEVICES": get_visible_gpu(index % self._gpu_count)}
            self.workers.append(Worker(runner_names, environment))

    def close(self) -> None:
        """Stop all workers."""
        for worker in self.workers:
            worker.kill()
        for worker in self.workers:
            worker.close()
        self.workers = []
