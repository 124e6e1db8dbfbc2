"""Divides labelled rows into the folds of a cross-validation.

scikit-learn's `StratifiedGroupKFold` depends on the order of rows and on its own version, either of which
would change stage keys. This assignment depends only on the rows' content.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from lit_adapt.datasets.fingerprints import to_duplicate_key
from lit_adapt.datasets.split import Split
from lit_adapt.datasets.task import Task
from lit_adapt.errors import UserError


def add_folds(task: Task, fold_count: int) -> Task:
    """Return `task` with its training rows divided into `fold_count` stratified folds.

    Each row is held out once, so `dev` is the whole training split. Raises `UserError` if there are too few
    distinct texts.
    """
    train = task.train
    strata = _compute_strata(train, fold_count)
    # Rows about one sentence or passage stay together, unless there are too few such groups.
    groups = _group_rows(list(map(to_duplicate_key, train.passages)))
    if len(groups) < fold_count or _find_single_group_label(train, groups) is not None:
        groups = _group_rows(train.row_keys)
    if len(groups) < fold_count:
        raise UserError(
            f"task.folds is {fold_count}, but {train.path} has only {len(groups)} different texts. "
            "Decrease task.folds, or add rows."
        )
    folds = _assign_groups(groups, strata, fold_count)
    if (label := _find_single_group_label(train, folds)) is not None:
        raise UserError(
            f"With task.folds, all rows labelled {label!r} in {train.path} are in one fold, whose model "
            "could not learn that label. Add rows with other texts for it, or remove it."
        )
    return replace(task, dev=train, folds=folds)


def select_fold(task: Task, fold_index: int) -> Task:
    """Return the task of one fold of `task`, whose held-out rows are its test split.

    It has no dev split: selecting a checkpoint on a few held-out rows would inflate their score.
    """
    held_out = task.folds[fold_index]
    train_indices = sorted(set(range(len(task.train))).difference(held_out))
    return Task(task.train.select_rows(train_indices), None, task.train.select_rows(held_out), task.labels)


def _compute_strata(split: Split, fold_count: int) -> Sequence[str | int]:
    """Return each row's rarest label, or for regression its bin of `fold_count` similar targets."""
    if split.type != "regression":
        return split.strata
    order = sorted(range(len(split)), key=lambda index: (split.labels[index], split.row_keys[index]))
    bins = {index: rank // fold_count for rank, index in enumerate(order)}
    return [bins[index] for index in range(len(split))]


def _group_rows(keys: Sequence[str]) -> list[list[int]]:
    """Return the row indices of each distinct value in `keys`, ordered by the value's hash."""
    indices_by_key: dict[str, list[int]] = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    ordered_keys = sorted(indices_by_key, key=lambda key: hashlib.sha256(key.encode()).digest())
    return [indices_by_key[key] for key in ordered_keys]


def _find_single_group_label(split: Split, groups: list[list[int]]) -> str | None:
    """Return a class of a classification `split` that occurs in only one of `groups`, if there is one."""
    if split.type != "classification":
        return None
    group_counts = Counter(label for group in groups for label in {split.labels[index] for index in group})
    return min((label for label, group_count in group_counts.items() if group_count == 1), default=None)


def _assign_groups(groups: list[list[int]], strata: Sequence[str | int], fold_count: int) -> list[list[int]]:
    """Return each fold's sorted row indices. A group joins the fold with the fewest rows of its strata."""
    folds: list[list[int]] = [[] for _ in range(fold_count)]
    stratum_counts = [Counter[str | int]() for _ in range(fold_count)]
    # Groups are assigned in descending size, so that the small groups balance the fold sizes.
    for group in sorted(groups, key=lambda group: (-len(group), min(strata[index] for index in group))):
        group_strata = [strata[index] for index in group]
        loads = [
            (sum(counts[stratum] for stratum in group_strata), len(fold))
            for counts, fold in zip(stratum_counts, folds, strict=True)
        ]
        fold_index = loads.index(min(loads))
        folds[fold_index] += group
        stratum_counts[fold_index].update(group_strata)
    return list(map(sorted, folds))
