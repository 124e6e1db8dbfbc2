"""Builds a `Config` from defaults, a recipe and overrides, and validates it against the typed schema."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any, cast, get_origin

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lit_adapt.config.python_values import convert_to_builtin, save_in_memory_data
from lit_adapt.config.saved import DATA_KEYS
from lit_adapt.config.schema import Config, TaskConfig
from lit_adapt.config.sources import (
    RECIPE_DIRECTORY,
    check_repeated_keys,
    merge_settings,
    merge_step_values,
    merge_values,
    nest_dotted_keys,
    parse_override,
    read_recipe,
    remove_swept_keys,
)
from lit_adapt.config.steps import UNKEYED, Step
from lit_adapt.config.sweep import make_swept_step
from lit_adapt.errors import UserError, format_suggestion, format_value
from lit_adapt.metrics.scores import METRICS
from lit_adapt.registry import StepDefinition, get_steps, load_builtin_methods

type Overrides = Sequence[str] | Mapping[str, Any]
"""`key=value` arguments, or a dictionary with nested or dotted keys."""
type Recipe = str | os.PathLike | Overrides
"""A YAML file, the name of a shipped recipe, or settings in the form of overrides."""
SAVED_HEADER = "# Written by lit-adapt, which replaces this file. Copy it before editing.\n"
_LIST_KEYS = ("arms", "seeds", "only", "text", "labels", "label_columns", "patterns", "c", "options", "setup")


def load_config(recipe: Recipe | None = None, overrides: Overrides | None = None) -> Config:
    """Return the settings of `recipe`, a file or a shipped recipe's name, with `overrides` applied."""
    return make_config(*read_layers(recipe, overrides))


def read_layers(recipe: Recipe | None, overrides: Overrides | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the values of `recipe` and of `overrides`, as nested dictionaries.

    Settings that are given instead of a recipe's name count as overrides, and so apply after a site's.
    """
    if isinstance(recipe, str | os.PathLike):
        return read_recipe(os.fspath(recipe)) if recipe else {}, parse_overrides(overrides)
    return {}, merge_settings(parse_overrides(recipe), parse_overrides(overrides))


def parse_overrides(overrides: Overrides | None) -> dict[str, Any]:
    """Return `overrides` as a nested dictionary."""
    if isinstance(overrides, Mapping):
        return nest_dotted_keys(overrides)
    arguments = [] if overrides is None else [overrides] if isinstance(overrides, str) else overrides
    if not isinstance(arguments, Sequence) or not all(isinstance(argument, str) for argument in arguments):
        raise UserError(
            f"Settings must be a dictionary or a list of key=value, got {format_value(overrides)}. "
            'Give data as {"task.train": data}.'
        )
    check_repeated_keys(arguments, (*DATA_KEYS, *_LIST_KEYS))
    return reduce(merge_values, map(parse_override, arguments), {})


def make_config(values: dict[str, Any], overrides: dict[str, Any]) -> Config:
    """Return a recipe's `values`, then its site's, then `overrides`, as validated settings."""
    values = _apply_task_type_defaults(values, overrides)
    if site := merge_settings(values, overrides).get("site"):
        values = merge_settings(values, read_recipe(str(site), shipped_directory=RECIPE_DIRECTORY / "sites"))
    # Once applied, the site is dropped, or it would override the saved settings when they are read again.
    values = merge_settings(values, overrides) | {"site": None}
    values = convert_to_builtin(save_in_memory_data(values))
    step_values = get_section(values.pop("steps", None), "steps")
    config = apply_values(Config(), values, "")
    resolver = _StepResolver(get_steps(config.task.type), step_values, config.arms)
    return dataclasses.replace(config, steps={name: resolver.make_step(name) for name in resolver.names})


def _apply_task_type_defaults(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe `values` merged over its `by_task_type` section for the run's `task.type`."""
    values = dict(values)
    sections = get_section(values.pop("by_task_type", None), "by_task_type")
    if extra_keys := sorted(sections.keys() - METRICS.keys()):
        raise UserError(
            f"by_task_type.{extra_keys[0]} is not a task type. {format_suggestion(extra_keys[0], METRICS)}"
        )
    task_type = get_section(merge_settings(values, overrides).get("task"), "task").get(
        "type", TaskConfig.type
    )
    return merge_settings(get_section(sections.get(str(task_type)), f"by_task_type.{task_type}"), values)


def to_yaml(config: Config) -> str:
    """Return every setting in `config`, as a recipe that repeats the run."""
    values = dataclasses.asdict(config)
    # An unused plugin's steps are omitted, so that the run still opens where the plugin is not installed.
    builtin_names = {name for method in load_builtin_methods().values() for name in method.steps}
    definitions = get_steps(config.task.type)
    for name in definitions.keys() - builtin_names - _list_arm_steps(config.arms):
        # A step that no arm names may be another step's teacher, so settings that were changed are saved.
        if config.steps.get(name) == definitions[name].defaults:
            del values["steps"][name]
    return SAVED_HEADER + yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def get_builtin_name(name: str, steps: Mapping[str, Step]) -> str:
    """Return the name of the registered step that `steps[name]` is, or is a copy of."""
    while (original := steps[name].like) is not None:
        name = original
    return name


def _list_arm_steps(arms: Sequence[str]) -> set[str]:
    """Return the names of the steps in `arms`, including optional ones."""
    return {step.strip().removesuffix("?") for arm in arms for step in arm.split("+")}


@dataclasses.dataclass(frozen=True)
class _StepResolver:
    """Combines each step's defaults with the values given to it, to its original and to its parent."""

    definitions: Mapping[str, StepDefinition]
    values_by_step: Mapping[str, Any]
    arms: Sequence[str]

    @property
    def names(self) -> list[str]:
        return list({**self.definitions, **self.values_by_step})

    def make_step(self, name: str) -> Step:
        """Return the settings of the step `name`."""
        definition, values = self._resolve_copy(name)
        defaults = definition.defaults
        parent = definition.inherits_from
        if defaults.parent_field:
            parent = self._choose_parent(name, defaults, values.get(defaults.parent_field))
            values[defaults.parent_field] = parent
        if parent:
            values = merge_step_values(self._get_inherited_values(name, defaults, parent), values)
        return make_swept_step(name, values, partial(apply_values, defaults, prefix=f"steps.{name}."))

    def _get_inherited_values(self, name: str, defaults: Step, parent: str) -> dict[str, Any]:
        """Return the values of the step `parent`, and the part of its sweep, that `name` has fields for."""
        definition, parent_values = self._resolve_copy(parent)
        unshared_keys = dict.fromkeys(vars(definition.defaults).keys() - vars(defaults).keys() | {"like"})
        sweep = parent_values.get("sweep")
        shared_sweep = remove_swept_keys(sweep, unshared_keys)
        # Unkeyed settings determine the parent's data, which a matched control reads from the fixed values.
        data_keys = {
            field.name: None for field in dataclasses.fields(definition.defaults) if field.metadata == UNKEYED
        }
        is_matched = defaults.parent_field and name in _list_arm_steps(self.arms)
        if is_matched and remove_swept_keys(sweep, data_keys) != remove_swept_keys(sweep, {}):
            raise UserError(
                f"{name} is the control for {parent}, and cannot match what steps.{parent}.sweep selects. "
                f"Sweep only the training settings of {parent}, or remove {name} from the arms."
            )
        inherited = {key: value for key, value in parent_values.items() if key in vars(defaults)}
        return {key: value for key, value in inherited.items() if key != "like"} | {"sweep": shared_sweep}

    def _resolve_copy(
        self, name: str, visited: tuple[str, ...] = ()
    ) -> tuple[StepDefinition, dict[str, Any]]:
        """Follow `like` from `name`. Return the definition at the end, and the merged values on the path."""
        values = get_section(self.values_by_step.get(name), f"steps.{name}")
        original = values.get("like")
        if name in self.definitions:
            if original is not None:
                raise UserError(
                    f"steps.{name} is built in, so it cannot be like {original}. Give the copy a new name."
                )
            return self.definitions[name], values
        if original is None:
            raise UserError(
                f"Unknown step steps.{name}. {format_suggestion(name, self.definitions)} "
                f"A new step needs steps.{name}.like=STEP."
            )
        if name == "base" or not re.fullmatch(r"\w[\w-]*", name):
            raise UserError(
                f"A step cannot be called {name!r}. Use letters, digits, _ and -, and not 'base'."
            )
        if name in visited:
            raise UserError(f"steps.{name}.like forms a loop. End it at a built-in step.")
        if str(original) not in self.names:
            suggestion = format_suggestion(str(original), self.definitions)
            raise UserError(f"steps.{name}.like names no step: {original}. {suggestion}")
        definition, original_values = self._resolve_copy(original, (*visited, name))
        return definition, merge_step_values(original_values, values)

    def _choose_parent(self, name: str, defaults: Step, requested: Any) -> str | None:
        """Return `requested` if `name` can inherit from it. Default: the first such step in an arm."""
        candidates = [
            step_name
            for step_name in self.names
            if defaults.can_inherit_from(self._resolve_copy(step_name)[0].defaults)
        ]
        if requested is None:
            return next(
                (step_name for step_name in candidates if step_name in _list_arm_steps(self.arms)), None
            )
        if requested not in candidates:
            raise UserError(
                f"steps.{name}.{defaults.parent_field} cannot be {requested}. "
                f"{format_suggestion(str(requested), candidates)}"
            )
        return requested


def get_section(values: Any, key: str) -> dict[str, Any]:
    """Return `values` as a dictionary, or raise a `UserError` if the group `key` was given a scalar."""
    if values is not None and not isinstance(values, Mapping):
        raise UserError(f"{key} is a group of settings, got {format_value(values)}. Write {key}.NAME=value.")
    return dict(values or {})


def apply_values[Settings](defaults: Settings, values: Mapping[str, Any], prefix: str) -> Settings:
    """Return the dataclass `defaults` with `values` converted to its fields' types. Errors name `prefix`."""
    if not values:
        return defaults
    fields = {field.name: field for field in dataclasses.fields(cast(Any, defaults))}
    converter = OmegaConf.structured(type(defaults))
    OmegaConf.set_readonly(converter, False)
    overrides: dict[str, Any] = {}
    for name, value in values.items():
        if name not in fields:
            valid_keys = [prefix + key for key in list_setting_keys(defaults)]
            raise UserError(f"Unknown setting {prefix}{name}. {format_suggestion(prefix + name, valid_keys)}")
        if dataclasses.is_dataclass(default_value := getattr(defaults, name)):
            overrides[name] = apply_values(
                default_value, get_section(value, prefix + name), f"{prefix}{name}."
            )
            continue
        if get_origin(fields[name].type) is list and not isinstance(value, list | tuple):
            value = [] if value is None else [value]
        if fields[name].type in (Any, list[Any]):  # validated by the code that has the task
            overrides[name] = json.loads(json.dumps(value, default=str))
            continue
        try:
            OmegaConf.update(converter, name, _escape_interpolation(value), merge=False)
            converted = converter[name]
            overrides[name] = list(converted) if OmegaConf.is_list(converted) else converted
        except OmegaConfBaseException:  # not chained, because its message has the complete value
            expected_type = re.sub(r"<class '(.*)'>", r"\1", str(fields[name].type))
            raise UserError(
                f"{prefix}{name} cannot be {format_value(value)}. Give a value of type {expected_type}."
            ) from None
    if hasattr(defaults, "get_implied_defaults"):
        overrides = defaults.get_implied_defaults(overrides) | overrides
    try:
        return dataclasses.replace(cast(Any, defaults), **overrides)
    except UserError as error:
        raise UserError(f"{prefix}{error}") from None


def list_setting_keys(settings: Any) -> list[str]:
    """Return the dotted names of all fields of the dataclass `settings`, at any depth."""
    keys = []
    for name, value in vars(settings).items():
        keys.append(name)
        if dataclasses.is_dataclass(value):
            keys += [f"{name}.{key}" for key in list_setting_keys(value)]
    return keys


def _escape_interpolation(value: Any) -> Any:
    """Escape `${` in `value`, so that OmegaConf does not interpolate a file or column name."""
    if isinstance(value, list | tuple):
        return [_escape_interpolation(element) for element in value]
    if isinstance(value, str | os.PathLike):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", os.fspath(value))
    return value
