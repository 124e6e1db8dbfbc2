"""The files that settings name."""

import glob
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lit_adapt.config.saved import DATA_KEYS
from lit_adapt.config.schema import Config
from lit_adapt.formats.downloads import resolve_local_path
from lit_adapt.formats.files import expand_pattern, expand_user_path


def resolve_input_files(config: Config, *, refresh: bool) -> Config:
    """Return `config` with `data_dir` applied and each URL replaced by its download's path.

    Jobs then need no network, and saved settings hold no secret. `refresh` checks for newer versions.
    """
    cache_dir = expand_user_path(config.cache_dir).resolve()
    data_dir = config.data_dir
    config = _map_file_names(
        config, lambda name: resolve_local_path(_join_data_dir(data_dir, name), cache_dir, refresh=refresh)
    )
    return replace(config, data_dir=None)  # otherwise the saved settings would apply it twice


def _join_data_dir(data_dir: str | None, name: str) -> str:
    """Return the path or glob `name` relative to `data_dir`. A URL is unchanged."""
    if not data_dir or "://" in name:
        return name
    is_pattern = glob.has_magic(name) and not os.path.exists(expand_user_path(os.path.join(data_dir, name)))
    return os.path.join(glob.escape(data_dir) if is_pattern else data_dir, os.path.expanduser(name))


def list_input_files(config: Config) -> list[Path]:
    """Return the existing data files that `config` names."""
    paths: list[Path] = []

    def collect_paths(name: str) -> str:
        paths.extend(expand_pattern(name))
        return name

    _map_file_names(config, collect_paths)
    return paths


def _map_file_names(config: Config, convert_name: Callable[[str], str]) -> Config:
    """Return `config` with `convert_name` applied to every data file's name."""

    def convert_value(file_names: Any) -> Any:
        if isinstance(file_names, int):  # a step's `unlabelled` is a row count
            return file_names
        if isinstance(file_names, dict):
            return {key: convert_name(name) for key, name in file_names.items()}
        return (
            list(map(convert_name, file_names)) if isinstance(file_names, list) else convert_name(file_names)
        )

    def convert_section(settings: Any) -> Any:
        converted = {
            key: convert_value(names) for key in DATA_KEYS if (names := getattr(settings, key, None))
        }
        if trials := getattr(settings, "sweep", None):
            converted["sweep"] = [
                trial | {key: convert_value(trial[key]) for key in DATA_KEYS if trial.get(key)}
                for trial in trials
            ]
        return replace(settings, **converted) if converted else settings

    return replace(
        config,
        steps={name: convert_section(step) for name, step in config.steps.items()},
        task=convert_section(config.task),
        domain=convert_section(config.domain),
    )
