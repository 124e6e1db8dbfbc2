"""Converts NumPy values and in-memory data, which only Python callers can pass, to plain settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lit_adapt.config.saved import DATA_KEYS
from lit_adapt.config.schema import Config, TaskConfig
from lit_adapt.formats.files import expand_user_path
from lit_adapt.formats.in_memory import IN_MEMORY_DIRECTORY, is_in_memory_data, is_table, save_data

_ROW_DATA_KEYS = tuple(key for key in DATA_KEYS if key != "vectors")


def convert_to_builtin(value: Any) -> Any:
    """Return `value` with NumPy scalars, arrays and ranges replaced by numbers and lists, at any depth."""
    if isinstance(value, np.floating):
        return float(str(value))  # so that the float32 3e-5 gives the stage key of 3e-5
    if isinstance(value, np.ndarray) and not value.ndim:
        return convert_to_builtin(value[()])
    if isinstance(value, list | tuple | range | np.ndarray):
        return list(map(convert_to_builtin, value))
    if isinstance(value, Mapping):
        return {
            convert_to_builtin(key): convert_to_builtin(nested_value) for key, nested_value in value.items()
        }
    return value.tolist() if hasattr(value, "tolist") else value


def save_in_memory_data(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested settings `values` with each in-memory data set replaced by the path of its copy.

    The copies are in `cache_dir`, so other ranks, batch jobs and the saved `config.yaml` can read them.
    """
    cache_dir = str(values.get("cache_dir") or Config.cache_dir)
    data_dir = str(values.get("data_dir") or "")

    def convert_section(section: Any, prefix: str) -> Any:
        if not isinstance(section, Mapping):
            return section
        converted = dict(section)
        text_column = _get_text_column(section)
        for key in section.keys() & _ROW_DATA_KEYS:
            if key == "more_tests" and isinstance(section[key], Mapping):
                converted[key] = {
                    name: replace_data_with_paths(
                        value, cache_dir, f"{prefix}.{key}.{name}", text_column, data_dir
                    )
                    for name, value in section[key].items()
                }
            else:
                converted[key] = replace_data_with_paths(
                    section[key], cache_dir, f"{prefix}.{key}", text_column, data_dir
                )
        return converted

    converted = {key: convert_section(values[key], key) for key in ("task", "domain") if key in values}
    if isinstance(steps := values.get("steps"), Mapping):
        converted["steps"] = {name: convert_section(step, f"steps.{name}") for name, step in steps.items()}
    return {**values, **converted}


def replace_data_with_paths(
    value: Any, cache_dir: str | Path, setting: str, text_column: str, data_dir: str = ""
) -> Any:
    """Return `value`, the value of `setting`, with each data set in it replaced by a path in `cache_dir`.

    A row that is a bare string is stored in `text_column`. Relative paths start at `data_dir`.
    """
    if hasattr(value, "tolist") and not is_table(value):  # an array of paths or of texts
        value = value.tolist()
    if is_in_memory_data(value, data_dir):
        directory = expand_user_path(cache_dir).resolve() / IN_MEMORY_DIRECTORY
        return str(save_data(value, directory, setting, text_column))
    if isinstance(value, list | tuple):
        return [
            replace_data_with_paths(element, cache_dir, setting, text_column, data_dir) for element in value
        ]
    return value


def _get_text_column(section: Mapping[str, Any]) -> str:
    """Return the column of unlabelled text in the settings group `section`. For `qa` it is the context."""
    defaults = TaskConfig().get_implied_defaults({"type": str(section.get("type"))})
    columns = convert_to_builtin(section.get("text")) or defaults.get("text") or "text"
    return str(columns[-1] if isinstance(columns, list) else columns)
