"""The `lit-adapt` command: argument parsing and the exit status."""

import argparse
import io
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import lit_adapt
from lit_adapt import commands, interrupts
from lit_adapt.errors import TrainingError, UserError, describe_storage_error
from lit_adapt.terminal import escape_control_characters

_OVERWRITE_HELP = "replace an existing file even if it is not an unedited earlier output"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, and return its exit status. Default: the process's arguments."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # regardless of the locale
    parser = _build_parser()
    args, extra_arguments = parser.parse_known_args(argv)
    # argparse cannot collect `key=value` arguments from both sides of an option.
    if extra_arguments and (
        "settings" not in args or any(argument.startswith("-") for argument in extra_arguments)
    ):
        parser.error(f"unrecognized arguments: {' '.join(extra_arguments)}")
    args.settings = [*getattr(args, "settings", ()), *extra_arguments]
    try:
        return args.run(args) or 0
    except BrokenPipeError:
        sys.stdout = None  # the pipe is closed, so Python must not flush at exit
        return 1
    except (UserError, TrainingError, OSError) as error:
        print(
            f"error: {escape_control_characters(describe_storage_error(error) or str(error))}",
            file=sys.stderr,
        )
        return 1 if isinstance(error, TrainingError) else 2
    except KeyboardInterrupt:
        return _handle_interruption(signal.SIGINT)
    except interrupts.Interrupted as interruption:
        return _handle_interruption(interruption.signal_number)


def _handle_interruption(signal_number: int) -> int:
    """Requeue the SLURM job if `signal_number` announces its time limit, and return the exit status."""
    from lit_adapt.launch.slurm.scheduler import requeue_current_job

    message = "Interrupted. Run the same command to resume."
    try:
        if signal_number == interrupts.TIME_LIMIT_SIGNAL and requeue_current_job():
            message = "The time limit is near, so this job was requeued."
    except UserError as error:
        message = f"{error} {message}"
    print(message, file=sys.stderr)
    return 128 + signal_number


class _VersionAction(argparse.Action):
    """Prints the version. Unlike `action="version"`, it reads package metadata only when it is invoked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"lit-adapt {lit_adapt.__version__}")
        parser.exit()


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lit-adapt", description="Adapt a language model to your text, and see whether it helped."
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_run_commands(subparsers)
    _add_model_commands(subparsers)
    return parser


def _add_command(subparsers: Any, run: Callable, *, takes_settings: bool = False) -> argparse.ArgumentParser:
    """Add the command that the function `run`, named `run_COMMAND`, implements."""
    command = subparsers.add_parser(
        run.__name__.removeprefix("run_"), help=run.__doc__, description=run.__doc__
    )
    command.set_defaults(run=run)
    if takes_settings:
        command.add_argument("settings", nargs="*", metavar="[RECIPE] key=value", help="see docs/settings.md")
    return command


def _add_run_commands(subparsers: Any) -> None:
    """Add the commands that take settings or a run directory."""
    _add_command(subparsers, commands.run_train, takes_settings=True)
    select = _add_command(subparsers, commands.run_select, takes_settings=True)
    select.add_argument("--overwrite", action="store_true", help=_OVERWRITE_HELP)
    plan = _add_command(subparsers, commands.run_plan, takes_settings=True)
    plan.add_argument(
        "--estimate", action="store_true", help="measure the models here, and show each stage's time"
    )
    inspect = _add_command(subparsers, commands.run_inspect, takes_settings=True)
    inspect.add_argument("--json", action="store_true", help="print JSON")
    submit = _add_command(subparsers, commands.run_submit, takes_settings=True)
    submit.add_argument("--wait", action="store_true", help="wait for the jobs, then show the results")
    submit.add_argument("--dry-run", action="store_true", help="print the scripts and submit nothing")
    submit.add_argument(
        "--estimate", action="store_true", help="shorten time limits to twice what is measured here"
    )
    for run in (commands.run_status, commands.run_cancel, commands.run_report):
        _add_command(subparsers, run).add_argument("run_dir", type=Path, metavar="RUN_DIR")
    cache = _add_command(subparsers, commands.run_cache, takes_settings=True)
    cache.add_argument(
        "--prune", nargs="*", metavar="STAGE", help="remove these, or else the stages that no run uses"
    )
    cache.add_argument("--all", action="store_true", help="with --prune: also what finished runs use")
    cache.add_argument("--older-than", type=float, default=0, metavar="DAYS", help="with --prune: only these")
    _add_command(subparsers, commands.run_doctor, takes_settings=True)
    domains = _add_command(subparsers, commands.run_domains)
    domains.add_argument("settings", nargs="*", metavar="NAME=FILES", help="and settings, such as model=")
    domains.add_argument("--json", action="store_true", help="print JSON")
    job = subparsers.add_parser("job")  # submitted scripts run it; without help text, it is not listed
    job.set_defaults(run=commands.run_job)
    job.add_argument("key")
    job.add_argument("config", type=Path)


def _add_model_commands(subparsers: Any) -> None:
    """Add the commands that take an exported model."""
    predict = _add_command(subparsers, commands.run_predict)
    evaluate = _add_command(subparsers, commands.run_evaluate)
    for command in (predict, evaluate):
        command.add_argument("model_dir", type=Path, metavar="MODEL_DIR")
        command.add_argument("file", metavar="FILE")
        command.add_argument(
            "--text", nargs="+", metavar="COLUMN", help="the text columns (default: as in training)"
        )
        command.add_argument("--accelerator", default="auto", help="as trainer.accelerator")
        command.add_argument("--precision", default="auto", help="as trainer.precision")
    predict.add_argument(
        "-o", "--out", type=Path, help="a .jsonl, .csv, .tsv or .xlsx file (default: print JSON Lines)"
    )
    predict.add_argument("--probabilities", action="store_true", help="add every label's probability")
    predict.add_argument(
        "--types",
        nargs="+",
        default=[],
        metavar="TYPE[=DESCRIPTION]",
        help="the entities for an mrc model to find",
    )
    predict.add_argument("--overwrite", action="store_true", help=_OVERWRITE_HELP)
    evaluate.add_argument("settings", nargs="*", metavar="task.KEY=value", help="see docs/deployment.md")
    evaluate.add_argument("--label", metavar="COLUMN", help="the label column (default: as in training)")
    evaluate.add_argument("--json", action="store_true", help="print JSON")
    export = _add_command(subparsers, commands.run_export)
    export.add_argument("model_dir", type=Path, metavar="MODEL_DIR")
    export.add_argument("-o", "--out", type=Path, required=True, metavar="DIR", help="the directory to write")
    export.add_argument("--format", choices=["onnx"], default="onnx")
    export.add_argument("--quantize", action="store_true", help="store the weights in int8")
    export.add_argument("--data", metavar="FILE", help="texts for the check (default: the run's scored rows)")
    export.add_argument("--overwrite", action="store_true", help="replace an earlier export that was edited")
    export.add_argument("--json", action="store_true", help="print JSON")
