"""Memory management in training: the micro-batch size, unused embeddings and the heap."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities import move_data_to_device

from lit_adapt.data.base import BaseDataModule, BatchDataset
from lit_adapt.nn.batch import MicroBatch
from lit_adapt.nn.embedding_subset import use_embedding_subset
from lit_adapt.nn.hardware import Hardware
from lit_adapt.training.module import BaseModule

_BYTES_PER_PARAMETER = 18  # its gradient, DDP's copy of that, Adam's two moments, and its bf16 copy
_ACTIVATION_HEADROOM = 2.5  # for the backward pass's temporaries, padded attention and fragmentation
_MAX_SUBSET_FRACTION = 0.75
_MAX_SUBSET_EXAMPLES = 200_000  # larger data sets use most of a vocabulary, and take seconds to scan
_TRIM_INTERVAL = 25  # the update after a trim is slower


class MallocTrimCallback(Callback):
    """Calls `trim_heap` periodically. A heap that retains freed memory fragments, and would keep growing."""

    def __init__(self, trim_heap: Callable[[], None]) -> None:
        self.trim_heap = trim_heap

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step % _TRIM_INTERVAL == 0:
            self.trim_heap()


def skip_unused_embeddings(module: BaseModule, data: BaseDataModule) -> AbstractContextManager:
    """Return a context in which `module` trains only the embedding rows that `data` uses.

    The context does nothing if they are more than `_MAX_SUBSET_FRACTION` of the table.
    """
    if (
        not module.uses_fast_path
        or module.reads_all_embeddings
        or len(data.train.store) > _MAX_SUBSET_EXAMPLES
    ):
        return nullcontext()
    embeddings = module.model.get_input_embeddings()
    if type(embeddings) is not torch.nn.Embedding or not embeddings.weight.requires_grad:
        return nullcontext()
    is_used = np.zeros(len(embeddings.weight), bool)
    for dataset in (data.train, data.validation):
        is_used[list(dataset.extra_token_ids)] = True
        for index in range(len(dataset.store)):
            is_used[dataset.store[index]] = True
    if is_used.mean() > _MAX_SUBSET_FRACTION:
        return nullcontext()
    return use_embedding_subset(module.model, torch.from_numpy(np.flatnonzero(is_used)))


def estimate_max_tokens(
    module: BaseModule, dataset: BatchDataset, hardware: Hardware, free_bytes: int
) -> int:
    """Return the largest micro-batch size, in tokens, whose saved activations fit in `free_bytes`.

    It is measured on the longest example of `dataset`. `free_bytes` excludes the weights of `module`.
    """
    longest_index = dataset.indices[dataset.lengths[dataset.indices].argmax()]
    one_example_bytes, two_example_bytes = (
        _measure_activation_bytes(module, dataset.collate(np.full(example_count, longest_index), 0), hardware)
        for example_count in (1, 2)
    )
    bytes_per_token = (two_example_bytes - one_example_bytes) / dataset.lengths[longest_index]
    parameter_count = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    fixed_bytes = 2 * one_example_bytes - two_example_bytes + _BYTES_PER_PARAMETER * parameter_count
    return max(1, int((0.9 * free_bytes - fixed_bytes) / (_ACTIVATION_HEADROOM * max(bytes_per_token, 1))))


def _measure_activation_bytes(module: BaseModule, micro_batch: MicroBatch, hardware: Hardware) -> int:
    """Return the bytes that autograd saves for the backward pass of `micro_batch`, excluding parameters."""
    parameter_addresses = {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}
    storages: dict[int, torch.UntypedStorage] = {}

    def record_storage(tensor: torch.Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with (
        torch.autograd.graph.saved_tensors_hooks(record_storage, lambda _: torch.empty(0)),
        hardware.autocast(),
    ):
        module.compute_loss_sum(move_data_to_device(micro_batch, hardware.device))
    return sum(
        storage.nbytes() for address, storage in storages.items() if address not in parameter_addresses
    )
