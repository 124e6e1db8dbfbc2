"""Path and glob expansion for input files, and atomic writes."""

import glob
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lit_adapt.errors import UserError, abbreviate_text

_IGNORED_NAME = re.compile(r"\.|~\$|(__MACOSX|Thumbs\.db|desktop\.ini)$")
"""Hidden files, Office lock files and desktop metadata."""
_HUB_DATASET_ID = re.compile(r"[\w-]+/[\w-]+(:.+)?|[\w./-]+:\w.*")
_DATASET_DICT_FILE = "dataset_dict.json"


def expand_user_path(name: str | os.PathLike) -> Path:
    """Return `name` as a path, with a leading `~` expanded."""
    # Not Path.expanduser, which raises for a name such as `~draft.csv`.
    return Path(os.path.expanduser(name))


def require_path(name: str | Path, setting: str) -> Path:
    """Return the path of the file or directory `name`. Raise UserError, naming `setting`, if it is absent."""
    path = expand_user_path(name)
    if not (path.is_file() or path.is_dir()):
        raise UserError(f"{setting}: there is no file {_describe_missing_path(str(name))}")
    return path


def _describe_missing_path(name: str) -> str:
    """Return the end of the error for the missing path `name`: the name, and how to correct it."""
    message = f"{abbreviate_text(name)}. Check the path, which is relative to {Path.cwd()}."
    if _HUB_DATASET_ID.fullmatch(name):
        message += " For a data set on the hub, write hf://datasets/OWNER/NAME:SPLIT."
    return message


def require_file(name: str | Path, setting: str) -> Path:
    """Return the path of the file `name`. Raise UserError, naming `setting`, if it is not a regular file."""
    if (path := require_path(name, setting)).is_dir():
        raise UserError(f"{setting}: {name} is a directory. Name a file in it.")
    return path


def list_files(directory: Path) -> list[Path]:
    """Return the files under `directory`, recursively and sorted, except hidden files and desktop metadata.

    Of a saved `datasets.Dataset`, only the shards are returned.
    """

    def raise_error(error: OSError) -> None:
        raise error

    paths: list[Path] = []
    visited = set()
    for parent, subdirectories, file_names in os.walk(directory, onerror=raise_error, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited:  # symbolic links may form a cycle
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not _IGNORED_NAME.match(name))
        if not is_saved_dataset(Path(parent)):
            paths += (Path(parent, name) for name in sorted(file_names) if not _IGNORED_NAME.match(name))
        elif _DATASET_DICT_FILE not in file_names:
            paths += list_dataset_shards(Path(parent))
    return paths


def is_saved_dataset(directory: Path) -> bool:
    """Return whether `save_to_disk` of a `datasets.Dataset` or `DatasetDict` wrote `directory`."""
    has_state = (directory / "state.json").is_file() and (directory / "dataset_info.json").is_file()
    return has_state or (directory / _DATASET_DICT_FILE).is_file()


def list_dataset_shards(directory: Path) -> list[Path]:
    """Return the Arrow files, in order, of the `datasets.Dataset` that was saved to `directory`.

    They are listed in its state, because the directory may also contain the cache files of `Dataset.map` and
    the shards of a previous save. Raises UserError for a `DatasetDict`, which has several splits.
    """
    if (directory / _DATASET_DICT_FILE).is_file():
        splits = sorted(path.parent.name for path in directory.glob("*/state.json"))
        raise UserError(
            f"{directory} is a DatasetDict with the splits {', '.join(splits[:20])}. "
            f"Name one, as in {directory / next(iter(splits), 'train')}."
        )
    try:
        state = json.loads((directory / "state.json").read_text(encoding="utf-8"))
        shards = [directory / Path(entry["filename"]).name for entry in state["_data_files"]]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{directory / 'state.json'} is damaged. Call save_to_disk again.") from error
    if missing_names := [shard.name for shard in shards if not shard.is_file()]:
        raise UserError(
            f"{directory} lacks its shard {missing_names[0]}. Copy it, or call save_to_disk again."
        )
    return shards


def expand_pattern(pattern: str) -> list[Path]:
    """Return the files that `pattern`, a file, directory or glob, names.

    An existing name is literal, even if it contains `[` or `*`.
    """
    if os.path.isdir(pattern := os.path.expanduser(pattern)):
        return list_files(Path(pattern))
    names = [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))
    return [Path(name) for name in names if os.path.isfile(name)]


def expand_patterns(patterns: Iterable[str], setting: str) -> list[Path]:
    """Return the distinct files that `patterns` name. Each pattern of `setting` must match."""
    paths_by_target: dict[Path, Path] = {}
    for pattern in patterns:
        if not (paths := expand_pattern(pattern)):
            raise UserError(f"{setting}: no file matches {_describe_missing_path(pattern)}")
        paths_by_target.update((path.resolve(), path) for path in paths)
    return list(paths_by_target.values())


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield temporary_path
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` to `path` atomically, as indented JSON."""
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_versioned_json(path: Path, version: int) -> dict[str, Any]:
    """Return the JSON object in `path`. Raise UserError unless its `format` is `version`."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        stored_version = content["format"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"{path} is damaged or was not written by lit-adapt. Remove it and run again."
        ) from error
    if stored_version != version:
        raise UserError(
            f"{path} has format {stored_version}, and this version reads {version}. Upgrade lit-adapt."
        )
    return content
