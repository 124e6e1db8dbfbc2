"""The part of a stage's arguments that may be sent to W&B. Any other value may hold the user's text."""

import dataclasses
from typing import Any

from lit_adapt.config.steps import ENUMERATED_SETTINGS
from lit_adapt.formats.files import expand_user_path

_OMITTED = object()


def select_loggable_values(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the numbers, option names and content digests in `arguments` and in their settings."""
    values = {name: _convert_value(name, value) for name, value in arguments.items()}
    return {name: value for name, value in values.items() if value is not _OMITTED}


def format_model_name(model: str) -> str:
    """Return a hub name unchanged, and only the last component of a directory's path."""
    path = expand_user_path(model)
    return path.resolve().name if path.is_absolute() or path.is_dir() else model


def _convert_value(name: str, value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str):
        return value if name in ENUMERATED_SETTINGS else _OMITTED
    if hasattr(value, "identity"):
        return value.identity
    if dataclasses.is_dataclass(value):
        fields = (field for field in dataclasses.fields(value) if field.metadata.get("keyed", True))
        return select_loggable_values({field.name: getattr(value, field.name) for field in fields})
    if isinstance(value, list):
        items = [_convert_value(name, item) for item in value]
        return _OMITTED if any(item is _OMITTED for item in items) else items
    return _OMITTED
