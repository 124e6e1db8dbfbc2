"""The implementation of each command, whose docstring is its help text.

Imports are local, so that a command that does not need torch does not wait for it to load.
"""

import argparse
import json
import logging
import os
import shlex
from pathlib import Path
from typing import Any, cast

from lit_adapt import interrupts
from lit_adapt.errors import UserError
from lit_adapt.terminal import escape_control_characters

logger = logging.getLogger(__name__)


def _split_settings(args: argparse.Namespace) -> tuple[str | None, list[str]]:
    """Return the recipe, if the first of `args.settings` is one, and the `key=value` overrides."""
    if args.settings and ("=" not in args.settings[0] or Path(args.settings[0][:250]).is_file()):
        return args.settings[0], args.settings[1:]
    return None, args.settings


def run_train(args: argparse.Namespace) -> int:
    """Adapt, fine-tune and compare."""
    from lit_adapt import api

    results = api.train(*_split_settings(args))
    _print_run_results(Path(results["run_dir"]), results)
    return 1 if results["failures"] else 0


def _print_run_results(directory: Path, results: dict[str, Any] | None = None) -> None:
    """Print `results`, or else those in `directory`, which another command may have replaced by now."""
    from lit_adapt.launch.overview import read_overview
    from lit_adapt.report.overview import print_overview
    from lit_adapt.report.records import Results
    from lit_adapt.report.render import print_results
    from lit_adapt.report.storage import read_results

    if overview := read_overview(directory):
        runs = results.get("runs", {}) if results else {}
        print_overview(overview | {name: run | {"differs": False} for name, run in runs.items()})
    else:
        print_results(cast(Results, results) if results else read_results(directory))
    logger.info(escape_control_characters(f"The full report: {directory / 'report.html'}"))


def run_select(args: argparse.Namespace) -> None:
    """Select the domain texts that are most similar to a task."""
    from lit_adapt import api
    from lit_adapt.methods.selection.report import print_selection

    print_selection(api.select(*_split_settings(args), overwrite=args.overwrite))


def run_plan(args: argparse.Namespace) -> None:
    """List a comparison's stages, and which are cached."""
    from lit_adapt.config.runs import load_runs
    from lit_adapt.launch.plan_command import build_stage_table
    from lit_adapt.pipeline.runs import plan_runs
    from lit_adapt.report.render import print_table

    plans = plan_runs(load_runs(*_split_settings(args)), download=args.estimate)
    print_table(build_stage_table(plans, estimate=args.estimate))


def run_submit(args: argparse.Namespace) -> int:
    """Run a comparison as SLURM jobs."""
    from lit_adapt.config.runs import load_runs
    from lit_adapt.launch.ownership import check_no_local_run
    from lit_adapt.launch.slurm import submit as launcher
    from lit_adapt.launch.status import get_run_status
    from lit_adapt.pipeline.runs import plan_runs

    plans = plan_runs(load_runs(*_split_settings(args)), download=args.estimate or not args.dry_run)
    if not args.dry_run:
        check_no_local_run(plans)
    if not launcher.submit_runs(plans, dry_run=args.dry_run, estimate=args.estimate):
        print("Every stage is cached, so nothing is submitted.")
        return 0 if args.dry_run else run_train(args)
    if args.dry_run:
        return 0
    directory = plans.directory or plans.plans[""].run_dir
    print(f"Follow it with: lit-adapt status {shlex.quote(str(directory))}", flush=True)
    if not args.wait:
        return 0
    launcher.wait_for_runs(plans)
    runs = [get_run_status(plan.run_dir) for plan in plans.plans.values()]
    if any(stages[-1].state == "finished" for stages in runs):
        _print_run_results(directory)
    if all(stage.state == "finished" for stages in runs for stage in stages):
        return 0
    run_status(argparse.Namespace(run_dir=directory))
    return 1


def run_job(args: argparse.Namespace) -> None:
    """Run the stages of one submitted job."""
    from lit_adapt.launch.slurm import submit as launcher
    from lit_adapt.report.render import print_results

    with interrupts.handle_signals():
        if results := launcher.run_job(args.key, args.config):
            print_results(results)


def run_status(args: argparse.Namespace) -> None:
    """Show each stage's state, and why any failed."""
    from lit_adapt.launch.overview import find_started_runs, recover_runs
    from lit_adapt.launch.status import get_run_status
    from lit_adapt.report.formatting import Table
    from lit_adapt.report.render import print_lines, print_table

    recover_runs(args.run_dir)
    stages = [
        stage._replace(name=f"{run}: {stage.name}") if run else stage
        for run, directory in find_started_runs(args.run_dir).items()
        for stage in get_run_status(directory)
    ]
    rows = [
        [stage.name, stage.state, stage.progress, stage.job, stage.log and os.path.relpath(stage.log)]
        for stage in stages
    ]
    title = f"{sum(stage.state == 'finished' for stage in stages)} of {len(stages)} finished"
    print_table(Table(title, ["stage", "state", "progress", "job", "log"], rows))
    print_lines(
        [
            f"{stage.name}, {stage.state}: {stage.reason}"
            for stage in stages
            if stage.reason and stage.reason != "Dependency"
        ]
    )


def run_cancel(args: argparse.Namespace) -> None:
    """Cancel a submitted run's jobs. Submitting it again resumes from its checkpoints."""
    from lit_adapt.launch.overview import find_started_runs
    from lit_adapt.launch.status import cancel_run

    # In reverse order, because a run may depend on an earlier run's jobs.
    job_ids = [
        job_id
        for directory in reversed(find_started_runs(args.run_dir).values())
        for job_id in cancel_run(directory)
    ]
    print(f"Cancelled {len(job_ids)} jobs.")


def run_cache(args: argparse.Namespace) -> None:
    """List the stored stages by size, or prune them."""
    from lit_adapt.config.runs import load_runs
    from lit_adapt.launch.cache import list_cache, prune_cache
    from lit_adapt.pipeline.graph import resolve_directory
    from lit_adapt.report.formatting import Table
    from lit_adapt.report.render import print_table

    args.settings += [name for name in args.prune or () if "=" in name]
    config, *_ = load_runs(*_split_settings(args)).configs.values()
    cache_dir = resolve_directory(config.cache_dir, "cache_dir")
    if args.prune is not None:
        names = [name for name in args.prune if "=" not in name]
        removed_entries = prune_cache(cache_dir, names, remove_all=args.all, min_age_days=args.older_than)
        freed_bytes = sum(entry.size_bytes for entry in removed_entries)
        print(f"Removed {len(removed_entries)}, and freed {freed_bytes / 1e6:,.1f} MB.")
    elif args.all or args.older_than:
        raise UserError("--all and --older-than only apply to pruning. Add --prune.")
    entries = list_cache(cache_dir)
    rows = []
    for entry in entries:
        run_names = [*map(os.path.relpath, entry.run_dirs)]
        run_names += [f"{os.path.relpath(path)} (moved)" for path in entry.moved_run_dirs]
        megabytes = f"{entry.size_bytes / 1e6:,.1f}"
        rows.append(
            [entry.directory.name, entry.name, megabytes, f"{entry.age_days:.0f}", ", ".join(run_names)]
        )
    title = f"{sum(entry.size_bytes for entry in entries) / 1e6:,.1f} MB in {os.path.relpath(cache_dir)}"
    print_table(Table(title, ["stage", "name", "MB", "days old", "used by"], rows))
    if args.prune == [] and not args.all and any(entry.run_dirs or entry.moved_run_dirs for entry in entries):
        print("Add --all to remove the stages that finished runs use too. Their exported models stay.")


def run_doctor(args: argparse.Namespace) -> int:
    """Check this node's driver, GPU, file locks, SLURM and W&B login."""
    from lit_adapt.config.runs import load_runs
    from lit_adapt.launch import doctor

    config, *_ = load_runs(*_split_settings(args)).configs.values()
    return doctor.run_doctor(config)


def run_inspect(args: argparse.Namespace) -> None:
    """Show what is read from the data files."""
    from lit_adapt.config.runs import load_runs
    from lit_adapt.pipeline.inspection import inspect_inputs
    from lit_adapt.report.inputs import print_inputs

    configs = load_runs(*_split_settings(args)).configs
    config, *other_configs = configs.values()
    if other_configs:
        raise UserError(f"inspect shows one run. Add only=NAME, with one of {', '.join(configs)}.")
    if args.json:
        print(json.dumps(inspect_inputs(config), indent=2))
    else:
        print_inputs(inspect_inputs(config))


def run_domains(args: argparse.Namespace) -> None:
    """Compare corpora by vocabulary overlap and language-model loss."""
    from lit_adapt import api
    from lit_adapt.config.sources import check_repeated_keys
    from lit_adapt.methods.domain_similarity.report import DomainResults, print_domains

    check_repeated_keys(args.settings, ("model", "text"))  # a repeated corpus has a separate message
    results = api.domains(args.settings)
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        print_domains(cast(DomainResults, results))


def run_report(args: argparse.Namespace) -> None:
    """Show a finished run's results, and write its report again."""
    from lit_adapt.launch.overview import read_overview, recover_runs, write_overview
    from lit_adapt.launch.results import rewrite_report

    recover_runs(args.run_dir)
    _print_run_results(args.run_dir)
    if overview := read_overview(args.run_dir):
        for name in filter(overview.get, overview):
            rewrite_report(args.run_dir / name)
        write_overview(args.run_dir)
    else:
        rewrite_report(args.run_dir)


def run_predict(args: argparse.Namespace) -> None:
    """Predict each row of a file."""
    from lit_adapt.config.trainer import TrainerConfig
    from lit_adapt.predictors.files import predict_file

    trainer = TrainerConfig(accelerator=args.accelerator, precision=args.precision)
    entity_types = {
        name: description for name, _, description in (entry.partition("=") for entry in args.types)
    }
    predict_file(
        args.model_dir,
        args.file,
        args.out,
        args.text,
        trainer,
        entity_types,
        with_probabilities=args.probabilities,
        overwrite=args.overwrite,
    )


def run_evaluate(args: argparse.Namespace) -> None:
    """Score a model on a labelled file."""
    from lit_adapt import api
    from lit_adapt.config.loader import parse_overrides
    from lit_adapt.config.sources import merge_settings
    from lit_adapt.launch.evaluate_command import print_evaluation

    columns = {name: value for name, value in (("text", args.text), ("label", args.label)) if value}
    overrides = merge_settings(parse_overrides(args.settings), {"task": columns})
    results = api.evaluate(
        args.model_dir, args.file, overrides, accelerator=args.accelerator, precision=args.precision
    )
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        print_evaluation(results)


def run_export(args: argparse.Namespace) -> None:
    """Convert a model to ONNX, and check it against the original."""
    from lit_adapt import api
    from lit_adapt.methods.onnx.report import print_export

    results = api.export(
        args.model_dir,
        args.out,
        format=args.format,
        quantize=args.quantize,
        data=args.data,
        overwrite=args.overwrite,
    )
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        print_export(results)
