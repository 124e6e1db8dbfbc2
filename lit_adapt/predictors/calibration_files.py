"""The files in which an evaluation stage stores a calibration, and their application to an exported model.

The learner's cached model is never changed or copied. The evaluation stage stores the calibration and, for
a transformers classifier, its final linear layer with the calibration folded in. Exporting writes that
layer over the original's bytes, which needs no torch and no second copy of the weights in the cache.
"""

import json
import struct
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import safe_open

from lit_adapt.formats.files import read_versioned_json, write_json
from lit_adapt.predictors.base import LabelPredictor
from lit_adapt.predictors.calibration import Calibration

_FORMAT = 1
_CALIBRATION_FILE = "calibration.json"
_OUTPUT_LAYER_FILE = "output_layer.safetensors"


def install_calibration(
    predictor: LabelPredictor, calibration: Calibration, model_directory: Path, stage_directory: Path
) -> None:
    """Apply `calibration` to `predictor` exactly as its export will, and store it in `stage_directory`.

    `model_directory` is the directory from which `predictor` was loaded.
    """
    parameters = predictor.get_output_parameters()
    tensors = _read_tensors(model_directory, set(parameters))
    is_folded = bool(parameters) and tensors.keys() == parameters.keys()
    if is_folded:
        from safetensors.torch import save_file  # most predictors need no torch

        for name, tensor in tensors.items():
            is_bias = tensor.ndim == 1
            offsets = tensor.new_tensor(calibration.offsets) if is_bias and calibration.offsets else 0
            tensors[name] = (tensor - offsets) / calibration.temperature
            parameters[name].copy_(tensors[name])
        save_file(tensors, stage_directory / _OUTPUT_LAYER_FILE)
    else:
        predictor.calibration = calibration
    fields = asdict(calibration) | {"folded": is_folded}
    write_json(stage_directory / _CALIBRATION_FILE, {"format": _FORMAT, "calibration": fields})


def read_calibration_metadata(stage_directory: Path) -> dict[str, Any]:
    """Return the entry for a model's metadata that describes the calibration in `stage_directory`, if any."""
    path = stage_directory / _CALIBRATION_FILE
    return {"calibration": read_versioned_json(path, _FORMAT)["calibration"]} if path.is_file() else {}


def patch_output_layer(weights_path: Path, stage_directory: Path) -> None:
    """Overwrite the tensors of the safetensors file `weights_path` that `stage_directory` has calibrated."""
    layer_path = stage_directory / _OUTPUT_LAYER_FILE
    layer_bytes = layer_path.read_bytes()
    byte_ranges = _read_byte_ranges(weights_path)
    with weights_path.open("r+b") as file:
        for name, (start, end) in _read_byte_ranges(layer_path).items():
            if name in byte_ranges:  # otherwise another shard has it
                file.seek(byte_ranges[name][0])
                file.write(layer_bytes[start:end])


def _read_tensors(model_directory: Path, names: set[str]) -> dict[str, Any]:
    """Return those of `names` that the weight files in `model_directory` have, in their stored dtype."""
    tensors: dict[str, Any] = {}
    for path in model_directory.glob("*.safetensors") if names else ():
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in names.intersection(file.keys())}
    return tensors


def _read_byte_ranges(path: Path) -> dict[str, tuple[int, int]]:
    """Return the start and end offset of each tensor in the safetensors file `path`."""
    with path.open("rb") as file:
        (header_size,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(header_size))
        data_start = file.tell()
    header.pop("__metadata__", None)
    return {
        name: (data_start + entry["data_offsets"][0], data_start + entry["data_offsets"][1])
        for name, entry in header.items()
    }
