"""A run's own `config.yaml`, whose paths are rebased if the run directory has moved."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_adapt.errors import UserError
from lit_adapt.formats.files import expand_user_path, read_versioned_json
from lit_adapt.storage.relocation import rebase_path

_RESULTS_FORMAT = 1
DATA_KEYS = (
    "train",
    "dev",
    "test",
    "more_tests",
    "unlabelled",
    "files",
    "exclude",
    "vectors",
    "teacher_labels",
    "entity_lists",
)
"""The last key segments of the settings that name data files."""
_PATH_KEYS = ("run_dir", "cache_dir", *DATA_KEYS)


def rebase_moved_recipe(path: Path, values: dict[str, Any]) -> dict[str, Any]:
    """Return the `values` of the recipe at `path`, rebased to its directory if it is a moved run's."""
    run_dir = values.get("run_dir")
    if path.name != "config.yaml" or not isinstance(run_dir, str):
        return values
    if expand_user_path(run_dir).resolve() == path.parent or not _matches_recorded_run_dir(
        run_dir, path.parent
    ):
        return values
    return _rebase_values(values, run_dir, path.parent)


def _matches_recorded_run_dir(run_dir: str, directory: Path) -> bool:
    """Return whether the results in `directory` were made with `run_dir`, as opposed to a later edit."""
    with suppress(UserError, OSError, KeyError):
        results = read_versioned_json(directory / "results.json", _RESULTS_FORMAT)
        # Older results record only the resolved path, of which a relative setting is a suffix.
        recorded_path = Path(results.get("run_dir_setting") or results["run_dir"])
        components = Path(run_dir).parts
        is_suffix = recorded_path.is_absolute() and recorded_path.parts[-len(components) :] == components
        return recorded_path.parts == components or is_suffix
    return False


def _rebase_values(value: Any, old_root: str, new_root: Path, key: str = "") -> Any:
    """Return `value` with each path setting that lies in `old_root` moved to `new_root`."""
    if isinstance(value, dict):
        return {
            name: _rebase_values(nested_value, old_root, new_root, key if key in _PATH_KEYS else name)
            for name, nested_value in value.items()
        }
    if isinstance(value, list):
        return [_rebase_values(nested_value, old_root, new_root, key) for nested_value in value]
    return rebase_path(value, old_root, new_root) if key in _PATH_KEYS and isinstance(value, str) else value
