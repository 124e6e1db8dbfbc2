"""Generates the reference in settings.md from the settings dataclasses. `make docs` runs it."""

import ast
import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lit_adapt.config.schema import Config
from lit_adapt.config.steps import Step, TrainingStep
from lit_adapt.registry import load_builtin_methods

PAGE = Path(__file__).with_name("settings.md")
MARKER = "<!-- `make docs` writes the rest from lit_adapt/config. -->\n"
SECTION_TITLES = {
    "task": "The task",
    "domain": "The domain",
    "trainer": "Hardware",
    "slurm": "SLURM",
    "wandb": "Weights & Biases",
}
TABLE_HEADER = ["Key", "Default", "Meaning"]


@cache
def read_field_docstrings(settings_class: type) -> dict[str, str]:
    """Return the docstring of each field that `settings_class` itself documents."""
    body = ast.parse(inspect.getsource(settings_class)).body[0].body
    return {
        field.target.id: " ".join(docstring.value.value.split())
        for field, docstring in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(docstring, ast.Expr)
    }


def format_default(value: Any) -> str:
    """Return `value` as a recipe would write it, or nothing if it is empty."""
    if dataclasses.is_dataclass(value) or value in (None, "", [], {}):
        return ""
    if isinstance(value, list):
        return f"[{', '.join(map(format_default, value))}]"
    if isinstance(value, float):
        return np.format_float_scientific(value, trim="-", exp_digits=1) if 0 < value < 0.01 else f"{value:g}"
    return f"`{value}`" if isinstance(value, str) else str(value).lower()


def render_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def render_section(settings: Any, prefix: str) -> str:
    """Return the table of the dataclass `settings`, with `prefix` before each key."""
    rows = [
        [f"`{prefix}{key}`", format_default(value), read_field_docstrings(type(settings))[key]]
        for key, value in vars(settings).items()
        if not dataclasses.is_dataclass(value)
    ]
    return render_table(TABLE_HEADER, rows)


def iterate_steps() -> Iterator[tuple[str, Step]]:
    """Yield the formatted name and the defaults of each built-in step, nested step and task type's step."""
    for method in load_builtin_methods().values():
        for name, definition in method.steps.items():
            yield f"`{name}`", definition.defaults
            for key, value in vars(definition.defaults).items():
                if isinstance(value, Step):
                    yield f"`{name}.{key}`", value
        for task_type, definitions in method.steps_by_task_type.items():
            for name, definition in definitions.items():
                yield f"`{name}` ({task_type})", definition.defaults


def find_documenting_class(step: Step, key: str) -> type:
    """Return the most general base class of `step` that documents the field `key`."""
    if key == "max_length":  # steps that do not train declare it too, with the same meaning
        return TrainingStep
    return next(cls for cls in reversed(type(step).__mro__[:-1]) if key in read_field_docstrings(cls))


def format_group_title(module_name: str) -> str:
    """Return the heading for the settings classes in the module `module_name`."""
    *_, parent, package, _ = module_name.split(".")
    return f"Method `{package}`" if parent == "methods" else "Shared settings"


def render_steps() -> Iterator[str]:
    """Yield the Markdown blocks for all steps' settings: the shared ones, then each method's."""
    steps = dict(iterate_steps())
    defaults_by_class = defaultdict(lambda: defaultdict(dict))
    for name, step in steps.items():
        for key, value in vars(step).items():
            defaults_by_class[find_documenting_class(step, key)][key][name] = format_default(value)
    classes_by_title = defaultdict(list)
    for settings_class in defaults_by_class:
        classes_by_title[format_group_title(settings_class.__module__)].append(settings_class)
    for title, classes in classes_by_title.items():
        yield f"### {title}"
        for settings_class in classes:
            names = [name for name, step in steps.items() if isinstance(step, settings_class)]
            yield from render_class(settings_class, defaults_by_class[settings_class], names)


def render_class(
    settings_class: type, defaults: dict[str, dict[str, str]], names: list[str]
) -> Iterator[str]:
    """Yield the tables of `settings_class` for the steps `names`. `defaults` is by key, then by step."""
    varying_keys = [
        key for key, defaults_by_step in defaults.items() if len(set(defaults_by_step.values())) > 1
    ]
    yield "For all steps:" if settings_class is Step else f"For {', '.join(names)}:"
    docstrings = read_field_docstrings(settings_class)
    rows = [
        [f"`{key}`", "by step" if key in varying_keys else defaults_by_step[names[0]], docstrings[key]]
        for key, defaults_by_step in defaults.items()
    ]
    yield render_table(TABLE_HEADER, rows)
    if varying_keys:
        names_by_defaults = defaultdict(list)
        for name in names:
            names_by_defaults[tuple(defaults[key][name] for key in varying_keys)].append(name)
        header = ["Step", *(f"`{key}`" for key in varying_keys)]
        yield render_table(
            header, [[", ".join(group), *values] for values, group in names_by_defaults.items()]
        )


def render_page() -> str:
    """Return settings.md with everything after `MARKER` regenerated."""
    config = Config()
    introduction = PAGE.read_text("utf-8").partition(MARKER)[0]
    blocks = [f"{introduction}{MARKER}\n## The comparison", render_section(config, "")]
    for key, title in SECTION_TITLES.items():
        blocks += [f"## {title}", render_section(getattr(config, key), f"{key}.")]
    blocks += ["## Steps", "Write these as `steps.NAME.KEY`.", *render_steps()]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
