"""The plans of a recipe's runs."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from lit_adapt.config.runs import Runs
from lit_adapt.config.schema import Config
from lit_adapt.errors import UserError
from lit_adapt.pipeline.graph import Plan, make_plan, resolve_directory
from lit_adapt.pipeline.stage import compute_digest

RUNS_INDEX_FILE = "lit-adapt-runs.json"
"""Marks a directory of several runs, and names them."""


class Plans(NamedTuple):
    """The plans of a recipe, by run name."""

    plans: dict[str, Plan]
    directory: Path | None
    """The parent of each run's directory. None for a recipe without `runs`."""
    config_digests: dict[str, str]
    """A digest for each run of the recipe, whether or not it is planned."""


def plan_runs(runs: Runs, *, download: bool) -> Plans:
    """Return the plan of each of `runs`. `download` is as in `make_plan`."""
    if "" in runs.configs:
        return Plans({"": make_plan(runs.configs[""], download=download)}, None, {})
    config_digests = {
        name: _compute_config_digest(config) for name, config in (runs.configs | runs.excluded).items()
    }
    default_run_dir = f"runs/{compute_digest(sorted(config_digests.items()))[:8]}"
    directory = resolve_directory(runs.run_dir or default_run_dir, "run_dir")
    plans = {}
    if any(config.debug for config in runs.configs.values()):
        directory /= "debug"  # so that a full run's results are not replaced
    for path in (directory / name for name in ("report.md", "report.html", "tables")):
        if path.exists() and not (directory / RUNS_INDEX_FILE).exists():
            raise UserError(f"These runs would overwrite {path}. Choose another run_dir.")
    for name, config in runs.configs.items():
        try:
            plans[name] = make_plan(replace(config, run_dir=str(directory / name)), download=download)
        except UserError as error:
            raise UserError(f"runs.{name}: {error}") from None
    return Plans(plans, directory, config_digests)


def _compute_config_digest(config: Config) -> str:
    """Return a digest of `config` that does not depend on where it runs."""
    location_keys = ("run_dir", "cache_dir", "trainer", "slurm", "wandb")
    return compute_digest({key: value for key, value in asdict(config).items() if key not in location_keys})
