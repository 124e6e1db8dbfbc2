"""`debug=true`: every stage on a few batches, in this process, with a separate store."""

from collections import Counter
from dataclasses import replace

from lit_adapt.config.schema import Config
from lit_adapt.datasets.split import Split
from lit_adapt.datasets.task import Task
from lit_adapt.formats.files import expand_user_path

DEBUG_CACHE_DIRECTORY = ".debug-cache"
"""In `run_dir`, where it marks the results as a debug run's until a full run starts there."""
MAX_DEBUG_TEXTS = 64
"""The maximum number of texts that are read from each corpus file."""
_MAX_TRAIN_ROWS_PER_LABEL = 4
_MAX_EVALUATION_ROWS = 8


def shrink_config(config: Config) -> Config:
    """Return `config` with one seed, one device, a few updates per step and its own cache."""
    run_directory = expand_user_path(config.run_dir or "runs/debug")
    has_run = any((run_directory / name).exists() for name in ("config.yaml", "run-status.json"))
    if has_run and not (run_directory / DEBUG_CACHE_DIRECTORY).exists():
        run_directory /= "debug"  # so that a full run's results are not replaced
    return replace(
        config,
        run_dir=str(run_directory),
        cache_dir=str(run_directory / DEBUG_CACHE_DIRECTORY),
        task=replace(
            config.task, shots=config.task.shots and min(config.task.shots, 2), folds=config.task.folds and 2
        ),
        seeds=config.seeds[:1],
        steps={name: step.shrink_for_debug() for name, step in config.steps.items()},
        trainer=replace(config.trainer, devices=1, num_nodes=1, num_workers=0),
        wandb=replace(config.wandb, project=None),
    )


def shrink_task(task: Task) -> Task:
    """Return `task` with the first few training rows of each label, and the first few evaluation rows."""
    label_counts = Counter[str]()
    train_indices = []
    for index, label in enumerate(task.train.strata):
        label_counts[label] += 1
        if label_counts[label] <= _MAX_TRAIN_ROWS_PER_LABEL:
            train_indices.append(index)
    return replace(
        task,
        train=task.train.select_rows(train_indices),
        dev=_truncate_split(task.dev) if task.dev else None,
        test=_truncate_split(task.test) if task.test else None,
        more_tests={name: _truncate_split(split) for name, split in task.more_tests.items()},
    )


def _truncate_split(split: Split) -> Split:
    return split.select_rows(range(min(len(split), _MAX_EVALUATION_ROWS)))
