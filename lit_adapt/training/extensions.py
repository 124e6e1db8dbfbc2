"""The user's Lightning callbacks and loggers, which `lit_adapt.train` passes to every training stage."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

from lit_adapt.config.runs import Runs
from lit_adapt.errors import UserError


class TrainerExtensions(NamedTuple):
    callbacks: tuple[Any, ...] = ()
    loggers: tuple[Any, ...] = ()


_extensions: ContextVar[TrainerExtensions | None] = ContextVar("trainer_extensions", default=None)


def get_trainer_extensions() -> TrainerExtensions:
    """Return the callbacks and loggers of the enclosing `use_trainer_extensions`, if any."""
    return _extensions.get() or TrainerExtensions()


@contextmanager
def use_trainer_extensions(callbacks: Any = None, logger: Any = None) -> Iterator[None]:
    """Add `callbacks` and `logger`, each one object or a list, to every `fit` in this thread."""
    token = _extensions.set(TrainerExtensions(_to_tuple(callbacks), _to_tuple(logger)))
    try:
        yield
    finally:
        _extensions.reset(token)


def apply_trainer_extensions(runs: Runs) -> Runs:
    """Return `runs` with the current callbacks in their stage keys, and without parallel stages.

    Callbacks and loggers exist only in this process.
    """
    callbacks_key = _compute_callbacks_key(get_trainer_extensions().callbacks)
    configs = {}
    for name, config in runs.configs.items():
        if config.trainer.world_size > 1 or config.trainer.parallel_stages not in ("auto", 1):
            raise UserError(
                "callbacks and logger need all stages in this process. Set trainer.devices, "
                "trainer.num_nodes and trainer.parallel_stages to 1, or log with trainer.logger instead."
            )
        trainer = replace(config.trainer, parallel_stages=1, callbacks_key=callbacks_key)
        configs[name] = replace(config, trainer=trainer)
    return runs._replace(configs=configs)


def _compute_callbacks_key(callbacks: tuple[Any, ...]) -> str | None:
    """Return a digest of the classes and scalar attributes of `callbacks`, or None if there are none."""
    descriptions = [
        (
            type(callback).__module__,
            type(callback).__qualname__,
            {name: value for name, value in vars(callback).items() if isinstance(value, int | float | str)},
        )
        for callback in callbacks
    ]
    return hashlib.sha256(json.dumps(descriptions).encode()).hexdigest()[:20] if callbacks else None


def _to_tuple(items: Any) -> tuple:
    if not items:
        return ()
    return tuple(items) if isinstance(items, list | tuple) else (items,)
