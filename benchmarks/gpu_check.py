"""The GPU tests, the main job and the training benchmarks, in one command with no network.

    make gpu-check [MODEL=NAME_OR_DIRECTORY] [TASK=DIRECTORY] [CORPUS=FILE] [OPTIONS=...]

MODEL needs only a config and a tokenizer: without weights, it is initialised at random. TASK holds
train.jsonl, dev.jsonl and test.jsonl with `text` and `label`, and CORPUS is plain text. Both default to the
quick start's sample. Without a GPU, the same checks run at the smallest sizes on the CPU.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

os.environ.update(HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")

import torch
from gpu_check_inputs import prepare_model, write_sample

ROOT = Path(__file__).resolve().parent.parent
HAS_GPU = torch.cuda.is_available()
GPU_BYTES_PER_CHECK = 12e9
CONCURRENT_TIME_FRACTION = 0.55
"""The fraction of the timeout for concurrent checks. The remainder is for the timed rounds."""
READY_MESSAGE = "Waiting for a line on standard input."
"""The line that `training.py --pause` prints once its implementations are compiled."""

UPDATE_COUNT = 60 if HAS_GPU else 4
CLASSIFICATION = [
    "arms=[base,tapt,dapt,knn,pet]",
    "task.train=train.jsonl",
    "task.dev=dev.jsonl",
    "task.test=test.jsonl",
    "task.unlabelled=corpus.txt",
    "domain.files=corpus.txt",
    *(f"steps.{step}.max_steps={UPDATE_COUNT}" for step in ("tapt", "dapt", "knn", "vampire", "pet.student")),
    f"steps.finetune={{max_steps: {2 * UPDATE_COUNT}, lr: 1e-4}}",
    f"steps.pet={{max_steps: {UPDATE_COUNT // 4}, unlabelled: {8 * UPDATE_COUNT}}}",
    "steps.knn.k=5",
]
ENTITIES = [
    "arms=[base]",
    "task.type=ner",
    "task.train=entities-train.jsonl",
    "task.test=entities-test.jsonl",
    f"steps.finetune={{max_steps: {2 * UPDATE_COUNT}, lr: 1e-4}}",
]
BENCHMARKS = {
    "finetune": "finetune train.jsonl --batch-size=16 --updates=60 --profile",
    "sentences": "sentences train.jsonl --batch-size=32 --updates=50 --profile "
    "--against stock compiled graphed lit-adapt-eager",
    "blocks": "blocks corpus.txt --batch-size=16 --updates=15 --against stock compiled lit-adapt-compiled",
}


class CheckError(Exception):
    """A check's one-line reason for failing."""


class CheckResult(NamedTuple):
    name: str
    has_passed: bool
    seconds: float
    detail: str


class Command:
    """A process that writes to `log_path`, and is killed with its children at `deadline`."""

    def __init__(self, arguments: list, directory: Path, log_path: Path, deadline: float) -> None:
        self.log_path = log_path
        self.deadline = deadline
        with log_path.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=directory,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def read_log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def kill_group(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Return when `condition` holds. Raise `CheckError` if the process ends or times out first."""
        while True:
            has_ended = self.process.poll() is not None
            if condition():
                return
            if has_ended or time.monotonic() > self.deadline:
                self.kill_group()
                reason = f"exit status {self.process.returncode}" if has_ended else "timeout"
                raise CheckError(f"{reason}: {self.read_log().strip().rpartition('\n')[2][:150]}")
            time.sleep(0.02)

    def wait_for_success(self) -> str:
        """Return the log once the process has exited with status 0."""
        self.wait_until(lambda: self.process.returncode == 0)
        return self.read_log()


class Checks:
    """Each check returns a line for the table, or raises."""

    def __init__(self, arguments: argparse.Namespace, directory: Path) -> None:
        self.directory = directory
        self.log_directory = arguments.logs.resolve()
        self.deadline = time.monotonic() + CONCURRENT_TIME_FRACTION * arguments.timeout
        self.final_deadline = time.monotonic() + arguments.timeout
        self.commands: list[Command] = []
        self.paused_commands: dict[str, Command] = {}
        write_sample(directory, arguments.task, arguments.corpus, row_count=4000 if HAS_GPU else 64)
        self.model = prepare_model(arguments.model, directory / "model", directory / "corpus.txt")
        self.job_model = (
            prepare_model(arguments.job_model, directory / "job-model", directory / "corpus.txt")
            if arguments.job_model
            else self.model
        )

    def start_command(self, name: str, *arguments: object, directory: Path | None = None) -> Command:
        log_path = self.log_directory / f"{name}.log"
        self.commands.append(Command([*arguments], directory or self.directory, log_path, self.deadline))
        return self.commands[-1]

    def run_doctor(self) -> str:
        return self.start_command("doctor", "-m", "lit_adapt", "doctor").wait_for_success().splitlines()[-1]

    def run_tests(self, package: str, modules: list[Path]) -> str:
        selection = ["-m", "gpu"] if HAS_GPU else ["-k", "cuda and path and masked_lm"]
        options = [
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            "--continue-on-collection-errors",
            *selection,
        ]
        command = self.start_command(f"tests-{package}", "-m", "pytest", *options, *modules, directory=ROOT)
        return command.wait_for_success().splitlines()[-1]

    def run_job(self, name: str, settings: list[str], precision: str) -> str:
        """Train, kill the process at its first checkpoint, and finish with the same command."""
        name = f"{name}-{precision}"
        cache_directory = self.directory / f"cache-{name}"
        arguments = [
            *("-m", "lit_adapt", "train", *settings, f"model={self.job_model}", "seeds=[0]"),
            *(f"run_dir={name}", f"cache_dir={cache_directory}", f"trainer.precision={precision}"),
            "trainer.parallel_stages=1",  # the other checks are using the GPU's memory
        ]
        first_attempt = self.start_command(name, *arguments, f"trainer.checkpoint_every={UPDATE_COUNT // 2}")
        first_attempt.wait_until(lambda: any(cache_directory.glob("stages/*/update-*.ckpt")))
        first_attempt.kill_group()
        if "Resuming from update" not in self.start_command(name, *arguments).wait_for_success():
            raise CheckError("No stage resumed from its checkpoint.")
        arms = json.loads((self.directory / name / "results.json").read_text())["arms"]
        return ", ".join(f"{arm} {arm_result['mean']:.2f}" for arm, arm_result in arms.items())

    def compile_benchmark(self, name: str) -> str:
        cpu_options = [] if HAS_GPU else ["--updates=1", "--batch-size=2", "--rounds=1", "--against=stock"]
        options = [*BENCHMARKS[name].split(), *cpu_options, f"--model={self.model}", "--pause"]
        command = self.start_command(name, ROOT / "benchmarks" / "training.py", *options)
        command.wait_until(lambda: READY_MESSAGE in command.read_log())
        self.paused_commands[name] = command
        return ""

    def time_benchmark(self, name: str) -> str:
        command = self.paused_commands[name]
        command.deadline = self.final_deadline
        command.process.stdin.close()
        try:
            return _extract_results(command.wait_for_success())
        except CheckError as error:
            raise CheckError(f"{error}{_extract_results(command.read_log())}") from None


def _extract_results(log: str) -> str:
    lines = (line.removeprefix("RESULT ") for line in log.splitlines() if line.startswith("RESULT"))
    return "".join(f"\n    {line}" for line in lines)


def _has_device_tests(path: Path) -> bool:
    """Return whether the module at `path` has GPU tests. Others import libraries that a stock image lacks."""
    source = path.read_text()
    return re.search(r"def test_\w+\([^)]*\bdevice\b|mark\.gpu|\bDEVICES\b", source) is not None


def run_check(name: str, check: Callable[[], str]) -> CheckResult:
    start_time = time.monotonic()
    try:
        detail = check()
        has_passed = True
    except Exception as error:
        detail = str(error) or type(error).__name__
        has_passed = False
    result = CheckResult(name, has_passed, time.monotonic() - start_time, detail)
    print(f"{name}: {'passed' if has_passed else 'FAILED'} in {result.seconds:.0f} s", flush=True)
    return result


def run_checks(checks: Checks, sections: list[str]) -> list[CheckResult]:
    """Run the `checks` of `sections`: concurrently within the GPU's memory, then the timed rounds."""
    benchmarks = [name for name in BENCHMARKS if name in sections]
    # The checks are submitted in descending order of duration.
    concurrent_checks = {f"compile {name}": partial(checks.compile_benchmark, name) for name in benchmarks}
    if "tests" in sections:
        modules = filter(_has_device_tests, sorted(ROOT.glob("tests/*/**/test_*.py")))
        for package, paths in groupby(modules, lambda path: path.relative_to(ROOT).parts[1]):
            if HAS_GPU or package == "nn":
                concurrent_checks[f"tests, {package}"] = partial(checks.run_tests, package, list(paths))
    if "jobs" in sections:
        for precision in ("bf16-mixed", "16-mixed") if HAS_GPU else ("auto",):
            for name, settings in (("classification", CLASSIFICATION), ("entities", ENTITIES)):
                concurrent_checks[f"{name}, {precision}"] = partial(checks.run_job, name, settings, precision)
    concurrent_checks["doctor"] = checks.run_doctor
    gpu_memory_bytes = torch.cuda.get_device_properties(0).total_memory if HAS_GPU else 0
    with ThreadPoolExecutor(max(1, int(gpu_memory_bytes / GPU_BYTES_PER_CHECK))) as executor:
        results = list(executor.map(run_check, concurrent_checks, concurrent_checks.values()))
    timed_names = [name for name in benchmarks if name in checks.paused_commands]
    return results + [run_check(name, partial(checks.time_benchmark, name)) for name in timed_names]


def print_summary(results: list[CheckResult], log_directory: Path) -> None:
    device_name = torch.cuda.get_device_name() if HAS_GPU else "no GPU: the smallest sizes on the CPU"
    print(f"\ntorch {torch.__version__}, {device_name}. Logs are in {log_directory}.")
    for name, has_passed, seconds, detail in results:
        print(f"{'ok' if has_passed else 'FAILED':6} {name:26} {seconds:4.0f} s  {detail}")
    with suppress(FileNotFoundError):
        lines = (log_directory / "finetune.log").read_text().splitlines()
        print("\n".join(line for line in lines if line.startswith("PROFILE") or " calls  " in line))


def main() -> int:
    sections = ["tests", "jobs", *BENCHMARKS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="default: roberta-base's sizes, and a tokenizer made from the corpus")
    parser.add_argument("--job-model", help="another model for the main job, such as a small trained one")
    parser.add_argument("--task", type=Path)
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--logs", type=Path, default=ROOT / "runs" / "gpu-check")
    parser.add_argument(
        "--timeout", type=float, default=450 if HAS_GPU else 1800, help="seconds until unfinished checks fail"
    )
    arguments = parser.parse_args()
    arguments.logs.mkdir(parents=True, exist_ok=True)
    for log_path in arguments.logs.glob("*.log"):
        if log_path.name.startswith(("doctor", "classification-", "entities-", *sections)):
            log_path.unlink()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        checks = Checks(arguments, Path(directory))
        try:
            results = run_checks(checks, arguments.only)
        finally:
            for command in checks.commands:
                if command.process.poll() is None:
                    command.kill_group()
    print_summary(results, arguments.logs)
    return int(not all(result.has_passed for result in results))


if __name__ == "__main__":
    sys.exit(main())
