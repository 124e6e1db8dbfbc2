"""The stored scores of ensemble members, their weighted mean, and iPET's sampling of pseudo-labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import softmax

from lit_adapt.formats.files import read_versioned_json, write_json

_FORMAT = 1
_MEMBER_FILE = "member.json"
_SCORES_FILE = "scores.npy"
_MAX_TOP_CONFIDENCE_COUNT = 100
_TOP_CONFIDENCE_FRACTION = 0.1


class Member(NamedTuple):
    """The output of one pattern, before or after training."""

    prompt: dict[str, Any]
    """The keyword arguments of its `Prompt`."""
    accuracy: float
    """The zero-shot accuracy on the labelled examples, or 0 if there are none."""
    scores: np.ndarray  # (unlabelled texts, labels)

    def save(self, directory: Path) -> None:
        """Write this member to `directory`."""
        np.save(directory / _SCORES_FILE, self.scores)
        content = {"format": _FORMAT, "prompt": self.prompt, "accuracy": self.accuracy}
        write_json(directory / _MEMBER_FILE, content)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the member that `save` wrote to `directory`."""
        content = read_versioned_json(directory / _MEMBER_FILE, _FORMAT)
        return cls(content["prompt"], content["accuracy"], np.load(directory / _SCORES_FILE))


def average_scores(members: Sequence[Member], weighting: str) -> np.ndarray:
    """Return the mean of the scores (not the probabilities) of `members`, by `accuracy` or `uniform`."""
    accuracies = [member.accuracy for member in members]
    weights = accuracies if weighting == "accuracy" and any(accuracies) else None
    return np.average([member.scores for member in members], axis=0, weights=weights).astype(np.float32)


def sample_pseudo_labels(
    scores: np.ndarray, quotas: Sequence[int], rng: np.random.Generator, *, top_confidence_only: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training examples of iPET's next generation, as row indices of `scores` and label ids.

    Each label samples its quota from the texts predicted as that label, in proportion to confidence. With
    `top_confidence_only`, or if it is never predicted, it samples from the texts where it is most probable.
    Candidates are repeated if there are fewer than the quota.
    """
    probabilities = softmax(scores.astype(np.float64), axis=1) + 1e-30
    # The paper takes 100 of 10,000 texts per label. A smaller pool has fewer texts of that confidence.
    top_count = int(
        np.clip(_TOP_CONFIDENCE_FRACTION * len(scores) / len(quotas), 1, _MAX_TOP_CONFIDENCE_COUNT)
    )
    row_indices = []
    for label_id, quota in enumerate(quotas):
        candidates = np.flatnonzero(scores.argmax(axis=1) == label_id)
        if top_confidence_only or not len(candidates):
            candidates = np.argsort(-probabilities[:, label_id], kind="stable")[:top_count]
        repeat_count, remainder = divmod(quota, len(candidates))
        confidences = probabilities[candidates, label_id]
        row_indices += [candidates] * repeat_count
        row_indices.append(
            rng.choice(candidates, remainder, replace=False, p=confidences / confidences.sum())
        )
    return np.concatenate(row_indices), np.repeat(np.arange(len(quotas)), quotas)
