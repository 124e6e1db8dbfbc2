"""Steps, predictors and selectors by name, from the built-in methods and from installed plugins.

A method is a package that defines a `Method`. A plugin names its own in the entry point group
`lit_adapt.methods`. Definitions are imported on first use and must not import torch, so they refer to the
code that does by `module:name` strings.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from lit_adapt.errors import UserError

if TYPE_CHECKING:
    from lit_adapt.config.schema import Config
    from lit_adapt.config.steps import Step
    from lit_adapt.pipeline.chain import Chain, Planner

ENTRY_POINT_GROUP = "lit_adapt.methods"
_BUILTIN_METHODS = (
    "lit_adapt.methods.pretraining.plan:METHOD",
    "lit_adapt.methods.selection.plan:METHOD",
    "lit_adapt.methods.classification.plan:METHOD",
    "lit_adapt.methods.frozen.plan:METHOD",
    "lit_adapt.methods.self_training.plan:METHOD",
    "lit_adapt.methods.pet.plan:METHOD",
    "lit_adapt.methods.linear.plan:METHOD",
    "lit_adapt.methods.vampire.plan:METHOD",
    "lit_adapt.methods.onnx.plan:METHOD",
    "lit_adapt.methods.seq2seq.plan:METHOD",
    "lit_adapt.methods.spans.plan:METHOD",
    "lit_adapt.methods.multiple_choice.plan:METHOD",
)


@dataclass(frozen=True)
class StepDefinition:
    """A step that arms can name."""

    defaults: Step
    plan: Callable[[Planner, Chain, str], Chain]
    """Takes the planner, a chain and the step's name, and returns the chain with the step's stages added."""
    inherits_from: str | None = None
    """The step that this one is compared with. Settings given to that step also apply to this one."""
    description: str = ""
    """A short noun phrase that explains the step in the report."""
    is_applicable: Callable[[Config, str], bool] = lambda config, step: True
    """Takes the settings and the step's name, and returns whether the run has the data that the step needs.
    Otherwise an arm omits the step if it is marked as optional."""


@dataclass(frozen=True, kw_only=True)
class Method:
    """What one package adds to lit-adapt."""

    steps: Mapping[str, StepDefinition] = field(default_factory=dict)
    steps_by_task_type: Mapping[str, Mapping[str, StepDefinition]] = field(default_factory=dict)
    """For each `task.type`, replacements of steps that some method defines, such as `finetune`."""
    predictors: Mapping[str, str] = field(default_factory=dict)
    """The `module:name` of a `Predictor` subclass for each `kind` in a model's `lit_adapt.json`."""
    selectors: Mapping[str, Any] = field(default_factory=dict)
    """A `methods.selection.plan.Selector` for each value of `steps.knn.method`."""


@cache
def load_builtin_methods() -> dict[str, Method]:
    """Return the built-in methods by their `module:name`."""
    return {reference: resolve_name(reference) for reference in _BUILTIN_METHODS}


@cache
def load_methods() -> dict[str, Method]:
    """Return the built-in methods and those of the installed plugins, by their `module:name`."""
    plugins = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry_point: entry_point.value)
    return load_builtin_methods() | {entry_point.value: _load_plugin(entry_point) for entry_point in plugins}


def get_steps(task_type: str | None = None) -> dict[str, StepDefinition]:
    """Return every step's definition by name, with the replacements for `task_type`."""
    replacements = _merge_entries("step", lambda method: method.steps_by_task_type.get(task_type or "", {}))
    return _merge_entries("step", lambda method: method.steps) | replacements


def get_predictors() -> dict[str, str]:
    """Return the `module:name` of each predictor class, by kind."""
    return _merge_entries("predictor", lambda method: method.predictors)


def get_selectors() -> dict[str, Any]:
    """Return each selector by name."""
    return _merge_entries("selector", lambda method: method.selectors)


def _load_plugin(entry_point: EntryPoint) -> Method:
    package = entry_point.dist.name if entry_point.dist else entry_point.name
    try:
        method = entry_point.load()
    except Exception as error:
        raise UserError(
            f"The plugin {entry_point.value} cannot be imported ({type(error).__name__}: {error}). "
            f"Upgrade or uninstall {package}."
        ) from error
    if not isinstance(method, Method):
        raise UserError(
            f"The plugin {entry_point.value} is not a lit_adapt.registry.Method. Fix or uninstall {package}."
        )
    return method


def _merge_entries[Entry](
    entry_type: str, get_entries: Callable[[Method], Mapping[str, Entry]]
) -> dict[str, Entry]:
    """Return the union of `get_entries(method)` over all methods. A name may occur only once."""
    entries: dict[str, Entry] = {}
    origins: dict[str, str] = {}
    for reference, method in load_methods().items():
        for name, entry in get_entries(method).items():
            if name in entries:
                raise UserError(
                    f"{origins[name]} and {reference} both define the {entry_type} {name}. "
                    "Uninstall the plugin."
                )
            entries[name] = entry
            origins[name] = reference
    return entries
