"""Recipes and `key=value` arguments, as nested dictionaries of text.

No type is inferred here: the schema converts each value, so a column called `no` or a directory
called `01` stays as written.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from lit_adapt.config.saved import rebase_moved_recipe
from lit_adapt.errors import UserError, abbreviate_text, format_suggestion, format_value
from lit_adapt.formats import limits

_PACKAGE = Path(__file__).parents[1]
# An installed package contains conf/, and a checkout has it beside the package.
RECIPE_DIRECTORY = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_LABEL_KEYED_SETTINGS = ("verbalizer", "class_weights", "descriptions", "more_tests", "published")


def merge_values(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `overrides` applied recursively."""
    merged = dict(base)
    for key, value in overrides.items():
        both_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge_values(merged[key], value) if both_nested else value
    return merged


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings `base` with the later layer `overrides` applied. See `merge_step_values`."""
    merged = merge_values(base, overrides)
    mergers = {"steps": merge_step_values, "runs": merge_settings, "by_task_type": merge_settings}
    for section, merge_entry in mergers.items():
        if isinstance(base.get(section), Mapping) and isinstance(overrides.get(section), Mapping):
            for name, values in overrides[section].items():
                if isinstance(values, Mapping) and isinstance(base[section].get(name), Mapping):
                    merged[section][name] = merge_entry(base[section][name], values)
    return merged


def merge_step_values(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return one step's values `base` with the later layer `overrides` applied.

    A sweep in `overrides` replaces the one in `base`. Otherwise the overridden keys are removed from that
    sweep, which would ignore their values.
    """
    merged = merge_values(base, overrides)
    # With no sweep in either layer the key stays absent, since None would remove an inherited sweep.
    if "sweep" in overrides:
        merged["sweep"] = overrides["sweep"]
    elif "sweep" in base:
        merged["sweep"] = remove_swept_keys(base["sweep"], overrides)
    return merged


def remove_swept_keys(sweep: Any, values: Mapping[str, Any]) -> Any:
    """Return `sweep`, a grid or a list of trials, without the keys of the nested `values`."""
    if isinstance(sweep, list | tuple):
        return [remove_swept_keys(trial, values) for trial in sweep]
    if not isinstance(sweep, Mapping):
        return sweep
    remaining = {}
    for key, swept_value in nest_dotted_keys(sweep).items():
        if key not in values:
            remaining[key] = swept_value
            continue
        is_nested_step = isinstance(swept_value, Mapping) and isinstance(values[key], Mapping)
        if is_nested_step and (nested_values := remove_swept_keys(swept_value, values[key])):
            remaining[key] = nested_values
    return remaining


def nest_dotted_keys(values: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Return `values` with `{"a.b": 1}` as `{"a": {"b": 1}}`, at any depth. Labels are not split."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        segments = str(key).split(".")
        if label_indices := [
            index for index, segment in enumerate(segments) if segment in _LABEL_KEYED_SETTINGS
        ]:
            segments = str(key).split(".", label_indices[0] + 1)
        if depth + len(segments) > limits.MAX_NESTING_DEPTH:
            raise limits.make_nesting_error(f"The setting {str(key)[:40]}")
        value = (
            nest_dotted_keys(value, depth + len(segments))
            if isinstance(value, Mapping) and not label_indices
            else value
        )
        for segment in reversed(segments):
            value = {segment: value}
        # In place, because `values` may be a column with one key per row, as `DataFrame.to_dict()` gives.
        nested |= merge_values({segments[0]: nested.get(segments[0])}, value)
    return nested


class _TextLoader(yaml.SafeLoader):
    """Reads every unquoted scalar but null as text."""


_TextLoader.yaml_implicit_resolvers = {
    first_character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_yaml(path: Path) -> Any:
    """Return the YAML in `path`, as `parse_yaml` does."""
    if path.stat().st_size > limits.MAX_YAML_BYTES:
        raise UserError(
            f"{path} is over the limit of {limits.MAX_YAML_BYTES:,} bytes for YAML. Give data as task.train=."
        )
    return parse_yaml(path.read_bytes(), str(path))


def parse_yaml(content: str | bytes, source: str) -> Any:
    """Return `content` with every scalar but null as a string. Errors name `source`."""
    try:
        loader = _TextLoader(content)
        if (root := loader.get_single_node()) is None:
            return None
        _measure_node(root, source, {})
        return loader.construct_document(root)
    except RecursionError:
        raise limits.make_nesting_error(source) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).split())
        raise UserError(
            f"{source} is not valid YAML: {cause}. "
            "Indent with spaces, and quote values that hold * : # or {."
        ) from error


def _measure_node(node: yaml.Node, source: str, sizes_by_id: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Return the value count and depth that `node` would have with its aliases expanded."""
    if isinstance(node, yaml.ScalarNode):
        if not node.tag.endswith((":null", ":merge")):
            node.tag = "tag:yaml.org,2002:str"
        return 1 + len(node.value) // 100, 0
    if id(node) not in sizes_by_id:
        children = node.value
        if isinstance(node, yaml.MappingNode):
            seen_keys = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen_keys and key.value != "<<":
                    raise UserError(
                        f"{source}, line {key.start_mark.line + 1}: {key.value} is set twice. Merge them."
                    )
                seen_keys.add(key.value)
            children = [child for pair in node.value for child in pair]
        sizes = [_measure_node(child, source, sizes_by_id) for child in children]
        sizes_by_id[id(node)] = (
            1 + sum(value_count for value_count, _ in sizes),
            1 + max((depth for _, depth in sizes), default=0),
        )
    value_count, depth = sizes_by_id[id(node)]
    if value_count > limits.MAX_YAML_VALUES:
        raise UserError(
            f"{source} expands to over the limit of {limits.MAX_YAML_VALUES:,} values. Use fewer aliases."
        )
    if depth > limits.MAX_NESTING_DEPTH:
        raise limits.make_nesting_error(source)
    return value_count, depth


def parse_override(argument: str) -> dict[str, Any]:
    """Return the `key=value` in `argument` as a nested dictionary."""
    key, separator, value = argument.partition("=")
    if not separator or not key:
        raise UserError(
            f"{format_value(argument)} is not a setting. Write key=value; only a recipe comes without a key."
        )
    is_yaml = value.startswith(("[", "{", '"', "'")) or value in ("", "null")
    return nest_dotted_keys({key.strip(): parse_yaml(value, format_value(argument)) if is_yaml else value})


def check_repeated_keys(arguments: Sequence[str], names: Collection[str]) -> None:
    """Reject adjacent `key=value` arguments with one key, which a shell's expansion of `key={a,b}` gives.

    Only keys with a segment in `names` are checked. Otherwise the last value applies, so that arguments
    can be added to a fixed list.
    """
    for key, group in groupby(arguments, lambda argument: argument.partition("=")[0].strip()):
        values = list(dict.fromkeys(argument.partition("=")[2] for argument in group))
        has_yaml_value = any(value.startswith(("[", "{")) or value == "null" for value in values)
        is_expansion = len(values) > 1 and not has_yaml_value
        if is_expansion and not set(key.split(".")).isdisjoint(names):
            raise UserError(
                f"{key} is repeated, with {len(values)} values. A shell expands {key}={{A,B}} that way. "
                f"Give it once, or as a quoted list if it takes several: '{key}=[{','.join(values)}]'."
            )


def read_recipe(
    name: str,
    base_directory: Path = Path(),
    visited: tuple[Path, ...] = (),
    shipped_directory: Path = RECIPE_DIRECTORY,
) -> dict[str, Any]:
    """Return the YAML file or shipped recipe `name`, merged over the recipes that it `extends`."""
    candidates = (base_directory / os.path.expanduser(name), shipped_directory / f"{name}.yaml")
    path = next((path.resolve() for path in candidates if path.is_file()), None)
    if path is None:
        shipped_names = sorted(
            path.relative_to(shipped_directory).with_suffix("").as_posix()
            for path in shipped_directory.rglob("*.yaml")
        )
        raise UserError(
            f"{abbreviate_text(name)} is neither a YAML file nor one in conf/. "
            + format_suggestion(name, shipped_names)
        )
    if path in visited:
        raise UserError(f"{path} extends itself. Remove one `extends` from the loop.")
    content = read_yaml(path) or {}
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
        raise UserError(
            f"{path} is not a recipe. Write settings as `key: value`, and give data as task.train=."
        )
    values = rebase_moved_recipe(path, nest_dotted_keys(content))
    visited = (*visited, path)
    base = _read_bases(values.pop("extends", None), path.parent, visited, shipped_directory)
    return merge_settings(base, expand_run_bases(values, path.parent, visited))


def _read_bases(
    names: Any, base_directory: Path, visited: tuple[Path, ...], shipped_directory: Path = RECIPE_DIRECTORY
) -> dict[str, Any]:
    """Return the merged recipes `names`, the value of an `extends` key."""
    names = names if isinstance(names, list) else [names] if names else []
    return reduce(
        merge_settings,
        (read_recipe(str(name), base_directory, visited, shipped_directory) for name in names),
        {},
    )


def expand_run_bases(
    values: dict[str, Any], base_directory: Path = Path(), visited: tuple[Path, ...] = ()
) -> dict[str, Any]:
    """Replace each run's `extends` in `values` with the settings it names, which shared ones override."""
    for run in values["runs"].values() if isinstance(values.get("runs"), dict) else ():
        if isinstance(run, dict) and "extends" in run:
            run["extends"] = _read_bases(run["extends"], base_directory, visited)
    return values
