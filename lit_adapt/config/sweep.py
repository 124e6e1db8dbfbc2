"""`steps.NAME.sweep`: expands a grid of settings into trials, and applies a trial to its step."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from lit_adapt.config.sources import nest_dotted_keys
from lit_adapt.config.steps import Step
from lit_adapt.errors import UserError

type TrialSettings = dict[str, Any]
"""The values that one trial gives to its step's settings, by dotted key."""
MAX_TRIAL_COUNT = 500
_UNSWEEPABLE_FIELDS = ("like", "sweep")


def make_swept_step(
    name: str, values: Mapping[str, Any], make_step: Callable[[dict[str, Any]], Step]
) -> Step:
    """Return the step `name`, with the `sweep` in its `values` as a list of distinct, validated trials.

    `make_step` converts and validates nested values. A trial also lists the defaults that its values imply,
    so that saved settings, in which no default is implied any more, give the same trials.
    """
    fixed_values = {key: value for key, value in values.items() if key != "sweep"}
    step = make_step(fixed_values)
    step_values = _flatten_values(dataclasses.asdict(step), step)
    for key, value in step_values.items():
        if key.endswith(".sweep") and value is not None:
            raise UserError(
                f"steps.{name}.{key} cannot be set. Use dotted keys in the step's own sweep, as in "
                f"steps.{name}.sweep={{{key.removesuffix('sweep')}lr: [3e-5, 1e-4]}}."
            )
    trials: list[TrialSettings] = []
    for combination in _list_combinations(f"steps.{name}.sweep", values.get("sweep"), step):
        try:
            trial_step = make_step(_set_dotted_values(fixed_values, combination))
        except UserError as error:
            raise UserError(f"steps.{name}.sweep: {error}") from None
        trial_values = _flatten_values(dataclasses.asdict(trial_step), step)
        implied_keys = [key for key, value in trial_values.items() if value != step_values[key]]
        trial = {key: trial_values[key] for key in (*combination, *implied_keys)}
        if trial not in trials:
            trials.append(trial)
    return dataclasses.replace(step, sweep=trials) if any(trials) else step


def apply_trial[Settings: Step](step: Settings, trial: TrialSettings) -> Settings:
    """Return `step` with the values of `trial`, and without its sweep."""
    overrides: dict[str, Any] = {"sweep": None}
    nested_trials: dict[str, TrialSettings] = {}
    for key, value in trial.items():
        field_name, separator, nested_key = key.partition(".")
        if separator:
            nested_trials.setdefault(field_name, {})[nested_key] = value
        else:
            overrides[field_name] = value
    for field_name, nested_trial in nested_trials.items():
        overrides[field_name] = apply_trial(getattr(step, field_name), nested_trial)
    return dataclasses.replace(step, **overrides)


def _list_combinations(setting: str, sweep: Any, step: Step) -> list[TrialSettings]:
    """Return the unconverted values of each trial in `sweep`, the value of `setting`, for `step`."""
    if sweep is None:
        return []
    if isinstance(sweep, Mapping):
        grid = {
            key: list(candidates) if isinstance(candidates, list | tuple) else [candidates]
            for key, candidates in _flatten_values(sweep, step).items()
        }
        for key in (key for key, candidates in grid.items() if not candidates):
            raise UserError(f"{setting}.{key} is an empty list. Give at least one value, or remove the key.")
        _check_trial_count(setting, math.prod(map(len, grid.values())))
        combinations = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    elif isinstance(sweep, list | tuple) and all(isinstance(entry, Mapping) for entry in sweep):
        _check_trial_count(setting, len(sweep))
        combinations = [_flatten_values(nest_dotted_keys(entry), step) for entry in sweep]
    else:
        raise UserError(
            f"{setting} cannot be {sweep!r}. Give a grid, as in '{setting}={{lr: [3e-5, 1e-4]}}', "
            f"or a list of trials, as in '{setting}=[{{lr: 3e-5}}, {{lr: 1e-4, epochs: 5}}]'."
        )
    for key in itertools.chain(*combinations):
        if key.rpartition(".")[2] in _UNSWEEPABLE_FIELDS or isinstance(getattr(step, key, None), Step):
            raise UserError(f"{setting} cannot vary {key}. Remove that key.")
    return combinations


def _check_trial_count(setting: str, trial_count: int) -> None:
    """Raise a `UserError` that names `setting` if `trial_count` exceeds `MAX_TRIAL_COUNT`."""
    if trial_count > MAX_TRIAL_COUNT:
        raise UserError(
            f"{setting} has {trial_count:,} trials, over the limit of {MAX_TRIAL_COUNT}. Give fewer values."
        )


def _flatten_values(values: Mapping[str, Any], step: Step) -> dict[str, Any]:
    """Return the nested `values` by dotted key. Only the steps that are nested in `step` are flattened."""
    flat_values: dict[str, Any] = {}
    for name, value in values.items():
        nested_step = getattr(step, name, None)
        if isinstance(nested_step, Step) and isinstance(value, Mapping):
            flat_values |= {
                f"{name}.{key}": nested_value
                for key, nested_value in _flatten_values(value, nested_step).items()
            }
        else:
            flat_values[name] = value
    return flat_values


def _set_dotted_values(values: Mapping[str, Any], overrides: TrialSettings) -> dict[str, Any]:
    """Return the nested `values` with `overrides`, which are by dotted key, replacing whole values."""
    values = dict(values)
    for key, value in overrides.items():
        name, separator, nested_key = key.partition(".")
        values[name] = _set_dotted_values(values.get(name) or {}, {nested_key: value}) if separator else value
    return values
