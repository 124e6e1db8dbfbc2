"""Labelled examples inside a pattern, with unlabelled examples for the auxiliary masked-LM loss."""

from collections.abc import Sequence

import numpy as np
import torch

from lit_adapt.data.base import BaseDataModule
from lit_adapt.data.masking import MaskedLMDataset, Masker
from lit_adapt.methods.classification.data import LabelledDataset, MaskedLMSampler
from lit_adapt.methods.pet.config import PETStep
from lit_adapt.methods.pet.encoding import ClozeStore
from lit_adapt.methods.pet.prompt import Prompt
from lit_adapt.nn.batch import MicroBatch
from lit_adapt.nn.hardware import CPU_MICRO_BATCH_TOKENS


class ClozeDataset(LabelledDataset):
    """Clozes with label ids, packed as `prompt` scores them."""

    store: ClozeStore

    def __init__(
        self,
        prompt: Prompt,
        store: ClozeStore,
        label_ids: Sequence[int],
        micro_batch_tokens: int,
        masked_lm_sampler: MaskedLMSampler | None = None,
    ) -> None:
        super().__init__(
            store, np.asarray(label_ids, np.int64), micro_batch_tokens, masked_lm_sampler=masked_lm_sampler
        )
        self.prompt = prompt
        self.lengths = prompt.get_packed_lengths(store)

    def collate(self, indices: np.ndarray, epoch: int) -> MicroBatch:
        batch, mask_indices = self.prompt.pack_batch(self.store, indices)
        return MicroBatch(batch, torch.from_numpy(self.labels[indices]), mask_indices)


class PETDataModule(BaseDataModule):
    """The data of one ensemble member. The pattern's own mask is never a masked-LM target.

    Args:
        prompt: The member's prompt.
        train: The result of `prompt.encode` for the labelled rows, and their label ids.
        unlabelled: The result of `prompt.encode` for the texts of the masked-LM loss.
        settings: Supplies `batch_size`, `alpha` and `mlm_ratio`.
        dev: The validation examples, in the same form as `train`.
        seed: Determines the order of examples and the masks.
        micro_batch_tokens: The maximum number of tokens in one forward pass.
        num_workers: The number of DataLoader worker processes.
    """

    def __init__(
        self,
        prompt: Prompt,
        train: tuple[ClozeStore, Sequence[int]],
        unlabelled: ClozeStore | None = None,
        settings: PETStep | None = None,
        *,
        dev: tuple[ClozeStore, Sequence[int]] | None = None,
        seed: int = 0,
        micro_batch_tokens: int = CPU_MICRO_BATCH_TOKENS,
        num_workers: int = 0,
    ) -> None:
        settings = settings or PETStep()
        sampler = None
        if unlabelled and settings.alpha:
            dataset = MaskedLMDataset(unlabelled, None, micro_batch_tokens, Masker(prompt.tokenizer), seed)
            sampler = MaskedLMSampler(dataset, settings.mlm_ratio)
        super().__init__(
            ClozeDataset(prompt, *train, micro_batch_tokens, sampler),
            ClozeDataset(prompt, *dev, micro_batch_tokens) if dev else None,
            batch_size=settings.batch_size,
            seed=seed,
            num_workers=num_workers,
        )
