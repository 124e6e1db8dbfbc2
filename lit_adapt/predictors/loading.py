"""Loads a model directory of any kind, importing only the predictor class for that kind."""

from pathlib import Path
from pkgutil import resolve_name
from zipfile import BadZipFile

from safetensors import SafetensorError

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.errors import UserError
from lit_adapt.predictors.base import Predictor
from lit_adapt.predictors.layout import read_metadata
from lit_adapt.registry import get_predictors


def load_predictor(model_directory: Path, trainer: TrainerConfig) -> Predictor:
    """Return the predictor in `model_directory`, on the device and in the precision of `trainer`."""
    metadata = read_metadata(model_directory)
    # The directory only chooses among the registered classes, so it cannot name code to run.
    if (class_path := get_predictors().get(metadata["kind"])) is None:
        raise UserError(
            f"{model_directory} holds a model of an unknown kind, {metadata['kind']!r}. "
            "Upgrade lit-adapt, or install the plugin that trained it."
        )
    predictor_class = resolve_name(class_path)
    try:
        return predictor_class(model_directory, metadata, trainer)
    except (ValueError, KeyError, EOFError, BadZipFile, SafetensorError) as error:
        raise UserError(
            f"{model_directory} is damaged ({type(error).__name__}: {str(error)[:200]}). "
            "Copy it again from its run."
        ) from error
