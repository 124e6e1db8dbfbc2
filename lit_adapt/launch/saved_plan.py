"""The files from which a DDP rank or a SLURM job plans the same stages as the command that started it."""

from pathlib import Path
from typing import NamedTuple

from lit_adapt.config.loader import to_yaml
from lit_adapt.formats.files import read_versioned_json, write_json, write_text
from lit_adapt.pipeline.graph import Plan

CONFIG_FILE = "config.yaml"
_ROUND_FILE = "round.json"
_FORMAT = 1


class Round(NamedTuple):
    """The state of a plan's sweeps that its settings and the store do not determine."""

    plan_key: str | None = None
    attempted_keys: frozenset[str] = frozenset()
    """The keys of the earlier rounds' stages."""
    stage_keys: frozenset[str] = frozenset()
    """The keys of all stages, up to and including this round's."""


def save_plan(plan: Plan, directory: Path) -> None:
    """Write the settings of `plan` to `directory`, and its round if it has a sweep."""
    write_text(directory / CONFIG_FILE, to_yaml(plan.config))
    if plan.sweeps:
        content = {
            "format": _FORMAT,
            "plan_key": plan.key,
            "attempted_keys": sorted(plan.attempted_keys),
            "stage_keys": [stage.key for stage in plan.stages],
        }
        write_json(directory / _ROUND_FILE, content)


def read_round(directory: Path) -> Round:
    """Return the round that `save_plan` wrote to `directory`, or an empty one for a plan without a sweep."""
    if not (directory / _ROUND_FILE).exists():
        return Round()
    content = read_versioned_json(directory / _ROUND_FILE, _FORMAT)
    return Round(content["plan_key"], frozenset(content["attempted_keys"]), frozenset(content["stage_keys"]))
