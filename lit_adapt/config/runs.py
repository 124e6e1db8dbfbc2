"""Recipes with `runs`: several comparisons, such as one for each task, that make one table."""

import re
from functools import reduce
from typing import NamedTuple

from lit_adapt.config.loader import Overrides, Recipe, get_section, make_config, read_layers
from lit_adapt.config.schema import Config
from lit_adapt.config.sources import expand_run_bases, merge_settings
from lit_adapt.errors import UserError, format_suggestion


class Runs(NamedTuple):
    """The settings of each run in a recipe."""

    configs: dict[str, Config]
    """By name. The one run of a recipe without `runs` has the name ``""``."""
    run_dir: str | None
    excluded: dict[str, Config]
    """The runs that `only` does not name."""


def load_runs(recipe: Recipe | None = None, overrides: Overrides | None = None) -> Runs:
    """Return the runs of `recipe`, with `overrides` applied to each."""
    values, override_values = read_layers(recipe, overrides)
    override_values = expand_run_bases(override_values)
    recipe_runs, overridden_runs = (
        get_section(layer.pop("runs", None), "runs") for layer in (values, override_values)
    )
    selected_names = merge_settings(values, override_values).get("only")
    values, override_values = (
        {key: value for key, value in layer.items() if key != "only"} for layer in (values, override_values)
    )
    names = list({**recipe_runs, **overridden_runs})
    for name in (
        selected_names := [selected_names] if isinstance(selected_names, str) else list(selected_names or ())
    ):
        if name not in names:
            raise UserError(f"only names no run of the recipe: {name}. {format_suggestion(str(name), names)}")
    for name in overridden_runs if recipe_runs else ():
        if name not in recipe_runs:
            raise UserError(f"Unknown run runs.{name}. {format_suggestion(name, recipe_runs)}")
        if overridden_runs[name] is None:
            raise UserError(f"runs.{name}=null has no effect. To exclude a run, list the others in only=.")
    if not names:
        config = make_config(values, override_values)
        return Runs({"": config}, config.run_dir, {})
    configs = {}
    for name in names:
        if not re.fullmatch(r"\w[\w-]*", name) or name in ("tables", "debug"):
            raise UserError(
                f"A run cannot be called {name!r}. Use letters, digits, _ and -, and not tables or debug."
            )
        run_values, run_overrides = (
            get_section(layer.get(name), f"runs.{name}") for layer in (recipe_runs, overridden_runs)
        )
        if "run_dir" in run_values | run_overrides:
            raise UserError(
                f"runs.{name}.run_dir cannot be set: its directory is run_dir/{name}. Set run_dir."
            )
        bases = [layer.pop("extends", {}) for layer in (run_values, run_overrides)]
        try:
            configs[name] = make_config(
                reduce(merge_settings, [*bases, values, run_values]),
                merge_settings(override_values, run_overrides),
            )
        except UserError as error:
            raise UserError(f"runs.{name}: {error}") from None
    run_dir = merge_settings(values, override_values).get("run_dir")
    selected_configs = {name: configs.pop(name) for name in dict.fromkeys(selected_names or names)}
    return Runs(selected_configs, run_dir and str(run_dir), configs)
