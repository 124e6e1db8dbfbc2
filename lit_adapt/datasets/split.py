"""A split: the labelled rows of one file, in memory."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from lit_adapt.datasets.decontamination import find_overlapping_texts
from lit_adapt.datasets.fingerprints import to_duplicate_key
from lit_adapt.datasets.targets import canonicalize_label
from lit_adapt.formats.choices import OPTION_LETTERS


@dataclass(frozen=True, repr=False)
class Split:
    """Labelled rows. Each has one text, two for a pair, or a passage, a question and its joined options."""

    path: Path
    texts: list[tuple[str, ...]]
    labels: list[Any]
    """Each row's target, as `datasets.targets` describes, its spans, or its correct option's letter."""
    line_numbers: list[int]
    type: str = "classification"
    descriptions: dict[str, str] = field(default_factory=dict)
    """The description of each entity type, if the file has them."""

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def identity(self) -> str:
        """A digest of the rows, independent of the file's name, format and other columns."""
        return hashlib.sha256(json.dumps([self.texts, self.labels, self.type]).encode()).hexdigest()

    @cached_property
    def row_keys(self) -> list[str]:
        """A key for each row, equal for rows whose texts differ only in case and spacing."""
        return ["\t".join(map(to_duplicate_key, row)) for row in self.texts]

    @cached_property
    def passages(self) -> list[str]:
        """The text that each row is about, which several rows may share: its passage, or its longest text."""
        if self.type == "multiple_choice":
            return [passage or question for passage, question, _ in self.texts]
        return [max(row, key=len) for row in self.texts]

    @cached_property
    def class_names(self) -> list[tuple[str, ...]]:
        """The label names of each row. They are empty if the target is a number or a text."""
        if self.type == "classification":
            return [(label,) for label in self.labels]
        if self.type == "ner":
            return [tuple(span.label for span in spans) for spans in self.labels]
        return self.labels if self.type == "multilabel" else [()] * len(self)

    @cached_property
    def strata(self) -> list[str]:
        """The least frequent label of each row, or an empty string for a row with none."""
        label_counts = Counter(name for names in self.class_names for name in names)
        return [min(names, key=label_counts.__getitem__, default="") for names in self.class_names]

    def select_rows(self, indices: Iterable[int]) -> Self:
        """Return a split with the rows at `indices`, in that order."""
        indices = list(indices)
        return replace(
            self,
            texts=[self.texts[index] for index in indices],
            labels=[self.labels[index] for index in indices],
            line_numbers=[self.line_numbers[index] for index in indices],
        )

    def get_label_ids(self, label_names: Sequence[str]) -> list[int]:
        """Return the index in `label_names` of each row's label."""
        label_ids = {name: label_id for label_id, name in enumerate(label_names)}
        return [label_ids[label] for label in self.labels]

    def encode_targets(self, label_names: Sequence[str]) -> np.ndarray:
        """Return the targets as an array, in which a label is represented by its index in `label_names`.

        It has label ids for `classification`, (rows, labels) flags for `multilabel`, (rows, 1) values for
        `regression`, and option indices for `multiple_choice`.
        """
        if self.type == "classification":
            return np.array(self.get_label_ids(label_names), int)
        if self.type == "multiple_choice":
            return np.array(self.get_label_ids(OPTION_LETTERS), int)
        if self.type == "regression":
            return np.array(self.labels, float)[:, None]
        label_ids = {name: label_id for label_id, name in enumerate(label_names)}
        flags = np.zeros((len(self), len(label_names)), bool)
        for index, labels in enumerate(self.labels):
            flags[index, [label_ids[label] for label in labels]] = True
        return flags

    def align_labels(self, reference: "Split") -> Self:
        """Return the split with numeric and boolean labels in the notation of `reference`'s format."""
        if self.type != "classification":
            return self
        reference_labels = {canonicalize_label(label): label for label in set(reference.labels)}
        aligned = {
            label: reference_labels.get(canonicalize_label(label), label) for label in set(self.labels)
        }
        return replace(self, labels=[aligned[label] for label in self.labels])

    def find_overlaps(self, reference: "Split") -> list[bool]:
        """Return, for each row, whether its text is also in `reference`, as decontamination defines overlap.

        Both texts of a pair must overlap, so a new question about a training passage does not count.
        """
        if reference.identity not in self._overlap_cache:
            views = zip(self._get_text_views(), reference._get_text_views(), strict=False)
            flags = np.all([find_overlapping_texts(texts, references) for texts, references in views], axis=0)
            self._overlap_cache[reference.identity] = flags.tolist()
        return self._overlap_cache[reference.identity]

    @cached_property
    def _overlap_cache(self) -> dict[str, list[bool]]:
        return {}

    def _get_text_views(self) -> list[Sequence[str]]:
        """Return the rows as single texts and, for pairs, each column too."""
        columns = list(zip(*self.texts, strict=True))
        return [list(map(" ".join, self.texts)), *(columns if len(columns) > 1 else ())]
