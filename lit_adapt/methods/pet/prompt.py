"""A pattern with its verbalizer, and the label scores that a masked LM computes from them.

A word's score is its logit at the mask, and a label's is the mean over its words. If any word has several
tokens, each word gets as many masks as it has tokens, and scores their mean log-probability in one pass.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_adapt.errors import UserError
from lit_adapt.methods.pet.encoding import ClozeEncoder, ClozeStore
from lit_adapt.methods.pet.patterns import make_verbalizer, parse_pattern
from lit_adapt.nn.batch import PackedBatch, pack_sequences
from lit_adapt.nn.forward import compute_vocabulary_logits
from lit_adapt.nn.hardware import Hardware
from lit_adapt.nn.inference import run_in_batches


def tokenize_word(tokenizer: Any, word: str) -> tuple[int, ...]:
    """Return the token ids of `word` after a space, without a separate space token (as before Chinese)."""
    token_ids = tokenizer(f" {word}", add_special_tokens=False, split_special_tokens=True)["input_ids"]
    starts_with_space = len(token_ids) > 1 and not tokenizer.decode(token_ids[:1]).strip()
    return tuple(token_ids[1:] if starts_with_space else token_ids)


class Prompt:
    """A pattern and a verbalizer for one tokenizer. `encode(rows)` tokenizes rows of texts in the pattern.

    Args:
        tokenizer: The tokenizer of a masked LM.
        pattern: A format string with one `{mask}`, fields from `columns` and at most one `{sep}`.
        verbalizer: A word or a list of words for each label. Its order defines the label ids.
        columns: The names of the texts in a row.
        max_length: The maximum number of tokens per sequence.
        offsets: Calibration values that are subtracted from the label scores.

    Raises:
        UserError: If `pattern` or `verbalizer` is invalid, or `tokenizer` has no mask token.
    """

    def __init__(
        self,
        tokenizer: Any,
        pattern: str,
        verbalizer: Mapping[str, Any],
        *,
        columns: Sequence[str] = ("text",),
        max_length: int = 512,
        offsets: Sequence[float] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.labels = list(verbalizer)
        self.offsets = torch.tensor(offsets or [0.0] * len(self.labels))
        word_labels = _tokenize_verbalizer(tokenizer, make_verbalizer(verbalizer, self.labels))
        self._word_lengths = sorted({len(word) for word in word_labels})
        mask_starts = dict(
            zip(self._word_lengths, np.cumsum([0, *self._word_lengths]).tolist(), strict=False)
        )
        # `_mask_indices`, `_token_ids` and `_label_weights` have one row for each token of each word.
        self._mask_indices = torch.tensor(
            [mask_starts[len(word)] + offset for word in word_labels for offset in range(len(word))]
        )
        self._token_ids = torch.tensor([token_id for word in word_labels for token_id in word])
        weights = torch.tensor(
            [
                [(label == word_label) / len(word) for label in self.labels]
                for word, word_label in word_labels.items()
                for _ in word
            ]
        )
        self._label_weights = weights / weights.sum(dim=0)
        self.encode = ClozeEncoder(
            tokenizer, parse_pattern(pattern, columns), max_length - self._word_lengths[-1] + 1
        )

    def pack_batch(self, store: ClozeStore, indices: np.ndarray) -> tuple[PackedBatch, Tensor]:
        """Pack the clozes at `indices` once per word length. Return the batch and its mask indices."""
        sequences = []
        token_types = []
        mask_indices: list[int] = []
        offset = 0
        for cloze in (store.clozes[index] for index in indices):
            for word_length in self._word_lengths:
                repeats = np.where(np.arange(len(cloze.token_ids)) == cloze.mask_index, word_length, 1)
                sequences.append(cloze.token_ids.repeat(repeats))
                token_types.append(cloze.token_type_ids.repeat(repeats))
                mask_indices += range(offset + cloze.mask_index, offset + cloze.mask_index + word_length)
                offset += len(sequences[-1])
        batch = pack_sequences(sequences, token_types if store.has_token_types else None)
        return batch, torch.tensor(mask_indices)

    def get_packed_lengths(self, store: ClozeStore) -> np.ndarray:
        """Return the number of tokens that `pack_batch` produces for each cloze in `store`."""
        return (store.lengths - 1) * len(self._word_lengths) + sum(self._word_lengths)

    def compute_scores(self, model: Any, batch: PackedBatch, mask_indices: Tensor) -> Tensor:
        """Return (examples, labels) scores for the `batch` and `mask_indices` from `pack_batch`."""
        logits = compute_vocabulary_logits(model, batch, mask_indices)
        if self._word_lengths != [1]:
            logits = logits.float().log_softmax(dim=-1)
        logits = logits.unflatten(0, (-1, sum(self._word_lengths)))
        token_scores = logits[:, self._mask_indices, self._token_ids].float()
        device = token_scores.device
        with torch.autocast(device.type, enabled=False):
            return token_scores @ self._label_weights.to(device) - self.offsets.to(device)

    def predict_scores(
        self, model: Any, store: ClozeStore, hardware: Hardware, progress_title: str | None = None
    ) -> np.ndarray:
        """Return (examples, labels) scores for all of `store`, without gradients."""
        if not len(store):
            return np.empty((0, len(self.labels)), np.float32)

        def score_batch(indices: np.ndarray) -> Tensor:
            batch, mask_indices = self.pack_batch(store, indices)
            return self.compute_scores(model, batch.to(hardware.device), mask_indices.to(hardware.device))

        return run_in_batches(score_batch, self.get_packed_lengths(store), hardware, progress_title).numpy()


def _tokenize_verbalizer(tokenizer: Any, verbalizer: Mapping[str, list[str]]) -> dict[tuple[int, ...], str]:
    """Return a map from the token ids of each word in `verbalizer` to its label."""
    word_labels: dict[tuple[int, ...], str] = {}
    for label, words in verbalizer.items():
        for word in words:
            token_ids = tokenize_word(tokenizer, word)
            if not token_ids or set(token_ids) & set(tokenizer.all_special_ids):
                raise UserError(
                    f"The tokenizer cannot encode {word!r}. Give {label!r} another word in the verbalizer."
                )
            if word_labels.setdefault(token_ids, label) != label:
                raise UserError(
                    f"The tokens of {word!r} map to both {word_labels[token_ids]!r} and {label!r}. "
                    "Give these labels different words in the verbalizer."
                )
    return word_labels
