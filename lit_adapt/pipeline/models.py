"""Pretrained models, pinned to their content without loading them."""

import logging
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from lit_adapt.config.trust import is_remote_code_trusted
from lit_adapt.errors import UserError
from lit_adapt.formats.files import expand_user_path
from lit_adapt.pipeline.file_cache import FileCache
from lit_adapt.pipeline.stage import compute_digest

logger = logging.getLogger(__name__)

_METADATA_PATTERNS = ["*.json", "*.txt", "*.model", "*.spm", "*.codes"]
_WEIGHT_PATTERNS = (["model*.safetensors"], ["pytorch_model*.bin"])  # in order of preference


@dataclass(frozen=True)
class PretrainedModel:
    """A model that a chain starts from."""

    name: str
    identity: str
    """A hub commit, or a digest of a directory's files."""
    directory: Path | None = None
    file_cache: FileCache | None = None

    def fetch_path(self) -> Path:
        """Return the model's directory, after downloading it if necessary."""
        if self.directory and self.file_cache:
            if _digest_directory(self.directory, self.file_cache) != self.identity:
                raise UserError(f"{self.name} changed during the run. Run the command again.")
            return self.directory
        return _download_snapshot(self.name, self.identity)


@cache
def _download_snapshot(name: str, revision: str) -> Path:
    """Return the directory of the hub model `name` at `revision`, with one format of weights."""
    from huggingface_hub import snapshot_download

    for weight_patterns in _WEIGHT_PATTERNS:
        try:
            directory = snapshot_download(
                name,
                revision=revision,
                allow_patterns=_METADATA_PATTERNS
                + weight_patterns
                + (["*.py"] if is_remote_code_trusted() else []),
                ignore_patterns="*/*",
            )
        except OSError as error:
            raise _make_download_error(name, error) from error
        if _match_files(Path(directory), weight_patterns):
            break
    return Path(directory)


def find_model(name: str, file_cache: FileCache, *, download: bool) -> PretrainedModel:
    """Return the model in the directory `name`, or else on the hub. Only `download` allows network access.

    A hub model stays at the revision that is cached on this machine, so that planning needs no network.
    """
    directory = expand_user_path(name)
    if directory.is_dir():
        if not (directory / "config.json").is_file():
            raise UserError(
                f"Model directory {name} has no config.json. Give a directory made by save_pretrained()."
            )
        return PretrainedModel(
            name, _digest_directory(directory, file_cache), directory.resolve(), file_cache
        )

    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        config_path = try_to_load_from_cache(name, "config.json")
        if not isinstance(config_path, str):
            if not download:
                logger.warning("%s is not a directory, and has not been downloaded from the hub.", name)
                return PretrainedModel(name, f"{name}, not yet downloaded")
            logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
            config_path = hf_hub_download(name, "config.json")
    except HFValidationError as error:
        raise UserError(
            f"Unknown model {name}: there is no such directory, and it is not a hub name. Check the path, "
            f"which starts at {os.getcwd()}."
        ) from error
    except OSError as error:
        raise _make_download_error(name, error) from error
    return PretrainedModel(name, Path(config_path).parent.name)


def _digest_directory(directory: Path, file_cache: FileCache) -> str:
    """Return a digest of the weights, metadata and code in the model `directory`."""
    files = _match_files(
        directory,
        [*_METADATA_PATTERNS, "*.py", *(pattern for weights in _WEIGHT_PATTERNS for pattern in weights)],
    )
    return compute_digest({file.name: file_cache.get_digest(file) for file in files})


def _match_files(directory: Path, patterns: list[str]) -> list[Path]:
    return sorted(file for pattern in patterns for file in directory.glob(pattern) if file.is_file())


def _make_download_error(name: str, error: Exception) -> UserError:
    return UserError(
        f"Unknown model {name}: there is no such directory, and the Hugging Face hub did not return it "
        f"({type(error).__name__}). Check the name and the network; a private model needs `hf auth login`."
    )
