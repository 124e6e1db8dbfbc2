"""The layout of a model directory: its metadata file, and the location of a backbone.

A transformer that is not itself the classifier is stored in a subdirectory. At the top level, transformers
would load it as a classifier with a randomly initialized head. With a subdirectory, that attempt fails.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lit_adapt.errors import UserError
from lit_adapt.formats.files import read_versioned_json, write_json

METADATA_FILE = "lit_adapt.json"
BACKBONE_DIRECTORY = "backbone"
READER_SETTINGS = ("label", "labels", "label_columns", "separator", "offsets", "tags", "answer_format")
"""The `task` settings that an export records under `task`, so that `evaluate` reads files as training did."""
METADATA_FORMAT = 1
_TOP_LEVEL_FILES = {
    "frozen": (METADATA_FILE, "layer_mix.safetensors"),
    "zero_shot": (METADATA_FILE, "prompts.json"),
}
"""For each kind of model that has a backbone, the files that are not part of the backbone."""

PredictorMetadata = dict[str, Any]
"""The content of `METADATA_FILE`: `kind`, `type`, the `text` columns and fields specific to the kind."""


def write_metadata(
    model_directory: Path,
    kind: str,
    text_columns: Sequence[str],
    task_type: str = "classification",
    **extra_fields: Any,
) -> None:
    """Write the metadata file of `model_directory`. `kind` names the predictor class in the registry."""
    metadata = {"format": METADATA_FORMAT, "kind": kind, "type": task_type, "text": list(text_columns)}
    write_json(model_directory / METADATA_FILE, metadata | extra_fields)


def read_metadata(model_directory: Path) -> PredictorMetadata:
    """Return the metadata of `model_directory`.

    A plain transformers classifier has no metadata file, and accepts single texts or pairs.
    """
    if (model_directory / METADATA_FILE).is_file():
        metadata = read_versioned_json(model_directory / METADATA_FILE, METADATA_FORMAT)
        if not isinstance(metadata.get("kind"), str) or "text" not in metadata:
            raise UserError(f"{model_directory / METADATA_FILE} lacks kind or text. Copy it from its run.")
        return metadata
    if (model_directory / "config.json").is_file():
        return {"kind": "transformer", "text": None}
    raise UserError(f"{model_directory} is not a model directory. Specify one such as RUN_DIR/models/ARM.")


def find_backbone(model_directory: Path) -> Path:
    """Return the transformers directory of `model_directory`. Older exports have no subdirectory."""
    backbone_directory = model_directory / BACKBONE_DIRECTORY
    return backbone_directory if backbone_directory.is_dir() else model_directory


def get_export_path(kind: str | None, name: Path) -> Path:
    """Return the path in an export of the file `name` of a cached model of `kind`, in either layout."""
    if kind not in _TOP_LEVEL_FILES or name.parts[0] in (BACKBONE_DIRECTORY, *_TOP_LEVEL_FILES[kind]):
        return name
    return BACKBONE_DIRECTORY / name
