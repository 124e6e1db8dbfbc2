"""Removes users' texts, labels and paths from results, for the outputs that are shared."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, cast

from lit_adapt.config.steps import ENUMERATED_SETTINGS
from lit_adapt.report.records import ArmResult, Results, StageRecord, TaskRecord

# Allow-lists, so that a field that a new stage adds is private by default. Numbers are always retained.
_SHAREABLE_STAGE_FIELDS = ("name", "step", "curve", "validations", "truncated")
_SHAREABLE_TASK_FIELDS = ("type", "rows", "more_tests_seen")
_PRIVATE_ARM_FIELDS = ("types", "models", "predictions")


def redact_results(results: Results) -> Results:
    """Return a copy of `results` with only numbers, and the names of arms, steps, stages and test sets."""
    redacted = results.copy()
    redacted["arms"] = {name: _redact_arm(name, arm) for name, arm in results["arms"].items()}
    redacted["stages"] = list(map(_redact_stage, results["stages"]))
    redacted["failures"] = [
        {"stage": failure["stage"], "error": "results.json has the message."}
        for failure in results["failures"]
    ]
    redacted["run_dir"] = ""
    if "task" in results:
        redacted["task"] = cast(TaskRecord, _select_fields(results["task"], _SHAREABLE_TASK_FIELDS))
        redacted["task"]["labels"] = [f"label {index + 1}" for index in range(len(results["task"]["labels"]))]
    return redacted


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with a placeholder for each value that could be a path, a label or a pattern.

    Numbers and lists of numbers are retained, as are the values of enumerated settings, such as `cosine`.
    """

    def is_shareable(name: str, value: Any) -> bool:
        if isinstance(value, str):
            return name.rpartition(".")[2] in ENUMERATED_SETTINGS
        return all(map(_is_number, value)) if isinstance(value, list) else _is_number(value)

    return {
        name: value if is_shareable(name, value) else "(see results.json)" for name, value in settings.items()
    }


def _redact_arm(name: str, arm: ArmResult) -> ArmResult:
    redacted = cast(ArmResult, {key: value for key, value in arm.items() if key not in _PRIVATE_ARM_FIELDS})
    redacted["model"] = arm["model"] and f"models/{name}"
    if base_model := arm.get("base_model"):
        redacted["base_model"] = "a local model" if PurePath(base_model).is_absolute() else base_model
    if sweep := arm.get("sweep"):
        redacted["sweep"] = {
            "selected": redact_settings(sweep["selected"]),
            "trials": [trial | {"settings": redact_settings(trial["settings"])} for trial in sweep["trials"]],
        }
    return redacted


def _redact_stage(stage: StageRecord) -> StageRecord:
    redacted = cast(StageRecord, _select_fields(stage, _SHAREABLE_STAGE_FIELDS))
    redacted["patterns"] = [
        scores | {"pattern": f"pattern {index + 1}"} for index, scores in enumerate(stage.get("patterns", []))
    ]
    return redacted


def _select_fields(record: Mapping[str, object], allowed_keys: tuple[str, ...]) -> dict[str, object]:
    return {key: value for key, value in record.items() if key in allowed_keys or _is_number(value)}


def _is_number(value: object) -> bool:
    """Return whether `value` is a number, a boolean or None."""
    return isinstance(value, int | float | None)
