"""A task: its splits and label set, their validation, the automatic dev split and few-shot sampling."""

import hashlib
import heapq
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from lit_adapt.datasets.fingerprints import compute_fingerprint
from lit_adapt.datasets.split import Split
from lit_adapt.datasets.targets import canonicalize_label
from lit_adapt.errors import UserError
from lit_adapt.formats.label_sets import normalize_label
from lit_adapt.formats.records import format_location

_DEFAULT_DEV_FRACTION = 0.15


@dataclass(frozen=True)
class Task:
    """The splits of a task, and its sorted label names."""

    train: Split
    dev: Split | None
    test: Split | None
    labels: list[str]
    dev_is_from_train: bool = False
    shots: int | None = None
    more_tests: dict[str, Split] = field(default_factory=dict)
    folds: list[list[int]] = field(default_factory=list)
    """With cross-validation, the indices in `train` of each fold's held-out rows. `dev` is then `train`."""

    @property
    def scored_split(self) -> Split:
        """The split on which the report's scores are computed. It is empty if there is no labelled file."""
        return self.test or self.dev or self.train.select_rows([])

    def sample_few_shot(self, seed: int) -> Split:
        """Return the training rows of the learners with `seed`: `shots` per label, or all without `shots`.

        A sample depends only on the texts and `seed`, and a larger sample contains a smaller one.
        """
        if self.shots is None:
            return self.train
        if not self.shots:
            return self.train.select_rows([])

        def hash_row(index: int) -> bytes:
            return hashlib.sha256(f"{seed} {self.train.row_keys[index]}".encode()).digest()

        indices: list[int] = []
        for candidates in self._distinct_rows_by_label.values():
            indices += heapq.nsmallest(self.shots, candidates, key=hash_row)
        return self.train.select_rows(dict.fromkeys(indices))  # a row can contain several entity types

    @cached_property
    def _distinct_rows_by_label(self) -> dict[str, list[int]]:
        indices_by_label: dict[str, dict[str, int]] = {label: {} for label in self.labels}
        for index, (key, labels) in enumerate(zip(self.train.row_keys, self.train.class_names, strict=True)):
            for label in labels:
                indices_by_label[label].setdefault(key, index)
        for label, indices in indices_by_label.items():
            # A rare entity type contributes all its rows.
            if len(indices) < (self.shots or 0) and self.train.type != "ner":
                raise UserError(
                    f"task.shots is {self.shots} per class, but {self.train.path} has {len(indices)} "
                    f"different texts labelled {label!r}. Decrease task.shots, or add rows."
                )
        return {label: list(indices.values()) for label, indices in indices_by_label.items()}


def make_task(
    train: Split | None,
    dev: Split | None,
    test: Split | None,
    dev_fraction: float | None,
    shots: int | None = None,
    described_types: Iterable[str] = (),
) -> Task:
    """Validate the labels of the splits, and return them as a task.

    Args:
        train: The training split. It may be None if `shots` is 0.
        dev: The dev split. If it and `shots` are None, one is held out from `train`.
        test: The test split.
        dev_fraction: The fraction of `train` to hold out, or None for the default.
        shots: The number of labelled rows per class, or None for all.
        described_types: Entity types that have a description, and so need not occur in `train`.

    Raises:
        UserError: If the labels are inconsistent, or there are no rows to evaluate on.
    """
    evaluation_splits = [split for split in (dev, test) if split]
    dev_fraction = _DEFAULT_DEV_FRACTION if dev_fraction is None else dev_fraction
    uses_all_rows = shots is not None or not dev_fraction
    if uses_all_rows and not evaluation_splits:
        cause = "task.dev_fraction=0" if shots is None else "task.shots"
        alternative = "" if train else ", or task.labels to skip evaluation"
        raise UserError(
            f"With {cause} no rows are held out for evaluation. Give task.test=FILE{alternative}."
        )
    described_types = {
        *described_types,
        *(name for split in (train, dev, test) if split for name in split.descriptions),
    }
    reference = train or evaluation_splits[0]
    check_labels(reference, evaluation_splits, described_types)
    labels = sorted({*_find_first_lines(reference), *described_types})
    train = train or reference.select_rows([])
    if dev or uses_all_rows:
        return Task(train, dev, test, labels, shots=shots)
    return Task(*_hold_out_dev_split(train, dev_fraction), test, labels, dev_is_from_train=True)


def make_unlabelled_task(labels: Sequence[str], task_type: str) -> Task:
    """Return a task of `task_type` that has `labels`, but no rows to train or evaluate on."""
    train = Split(Path("task.labels"), texts=[], labels=[], line_numbers=[], type=task_type)
    return add_declared_labels(Task(train, None, None, [], shots=0), labels)


def add_declared_labels(task: Task, declared_labels: Sequence[str]) -> Task:
    """Return `task` with all of `declared_labels`. Each must occur in its training rows, if it has any."""
    present_labels = set(map(canonicalize_label, task.labels))
    missing_labels = [
        label
        for label in map(normalize_label, declared_labels)
        if canonicalize_label(label) not in present_labels
    ]
    if missing_labels and task.train:
        raise UserError(
            f"task.labels lists {missing_labels[0]!r}, which never occurs in {task.train.path}. "
            "Add training rows for it, or remove it from task.labels."
        )
    return replace(task, labels=sorted({*task.labels, *missing_labels}))


def _find_first_lines(split: Split) -> dict[str, int]:
    """Return the line number of each label's first occurrence in `split`."""
    first_lines: dict[str, int] = {}
    for names, line in zip(split.class_names, split.line_numbers, strict=True):
        for name in names:
            first_lines.setdefault(name, line)
    return first_lines


def check_label_variants(train: Split) -> None:
    """Raise UserError if two labels of `train` differ only in case, spacing, width or a final full stop."""
    labels_by_key: dict[str, str] = {}
    for label, line in _find_first_lines(train).items():
        folded_label = unicodedata.normalize("NFKC", canonicalize_label(label)).casefold()
        key = " ".join(folded_label.split()).removesuffix(".")
        if (first_variant := labels_by_key.setdefault(key, label)) != label:
            raise UserError(
                f"{format_location(train.path, line)}: label {label!r} differs from {first_variant!r} "
                "only in case, spacing or notation. Write them identically, or give them distinct names."
            )


def check_labels(
    train: Split, evaluation_splits: Sequence[Split], described_types: Iterable[str] = ()
) -> None:
    """Raise UserError unless `train` is learnable and has each label of `evaluation_splits`.

    `described_types` need not occur in `train`.
    """
    check_label_variants(train)
    valid_labels = {*_find_first_lines(train), *described_types}
    if train.type in ("ner", "qa") and not any(train.labels):
        raise UserError(f"No row of {train.path} has a span. Check task.label=.")
    if train.type in ("multilabel", "regression") and len(set(train.labels)) < 2:
        raise UserError(f"All rows of {train.path} have the same label. Check task.label=.")
    if train.type == "classification" and len(valid_labels) < 2:
        raise UserError(
            f"{train.path} has only one class, {train.labels[0]!r}, and classification needs two. "
            "Add rows of another label, or check task.label=."
        )
    hint = "describe it with task.descriptions.TYPE=" if train.type == "ner" else "add training rows for it"
    for split in evaluation_splits:
        for label, line in _find_first_lines(split).items():
            if label not in valid_labels:
                raise UserError(
                    f"{format_location(split.path, line)}: label {label[:100]!r} never occurs in "
                    f"{train.path}, which has {', '.join(name[:100] for name in sorted(valid_labels)[:20])}. "
                    f"Correct it, or {hint}."
                )


def _hold_out_dev_split(train: Split, fraction: float) -> tuple[Split, Split]:
    """Divide `train` into a training split and a dev split with about `fraction` of its rows."""
    # Rows about one sentence or passage stay together, unless there are too few such groups.
    passage_keys = [str(compute_fingerprint(passage)) for passage in train.passages]
    dev_indices = _choose_dev_rows(train, fraction, passage_keys)
    if not 0.5 <= len(dev_indices) / (fraction * len(train)) <= 2:
        dev_indices = _choose_dev_rows(train, fraction, train.row_keys)
    if not dev_indices:
        raise UserError(
            f"{train.path} has too few different texts per label to hold out a dev split. "
            "Add rows, check that task.label= names the right column, or give task.dev=."
        )
    train_indices = (index for index in range(len(train)) if index not in dev_indices)
    return train.select_rows(train_indices), train.select_rows(sorted(dev_indices))


def _choose_dev_rows(train: Split, fraction: float, group_keys: Sequence[str]) -> set[int]:
    """Return the indices of about `fraction` of each label's rows in `train`, but never of all its rows.

    Rows with equal `group_keys` stay together. Groups are visited in the order of their digests, so the
    result depends on no seed, library version or row order.
    """
    indices_by_group: dict[str, list[int]] = defaultdict(list)
    for index, key in enumerate(group_keys):
        indices_by_group[key].append(index)
    total_counts = Counter(train.strata)
    dev_counts = Counter[str]()
    dev_indices: set[int] = set()
    for key in sorted(indices_by_group, key=lambda key: hashlib.sha256(key.encode()).digest()):
        group_counts = Counter(train.strata[index] for index in indices_by_group[key])
        if all(
            dev_counts[label] < max(1, round(fraction * total_counts[label]))
            and dev_counts[label] + row_count < total_counts[label]
            for label, row_count in group_counts.items()
        ):
            dev_counts.update(group_counts)
            dev_indices.update(indices_by_group[key])
    return dev_indices
