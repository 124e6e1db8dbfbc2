"""Cross-entropy over a vocabulary without copying the logits. torch's makes three float32 copies."""

from typing import Any

import torch
from torch import Tensor

# On a CPU a chunk fits in the cache. On a GPU it is large enough to hide its kernels' launch time.
_LOGIT_CHUNK_SIZES = {"cpu": 2**19, "cuda": 2**27}
_DEFAULT_LOGIT_CHUNK_SIZE = 2**25


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        chunk_size = _LOGIT_CHUNK_SIZES.get(logits.device.type, _DEFAULT_LOGIT_CHUNK_SIZE)
        ctx.row_count = max(1, chunk_size // logits.shape[1])
        is_target = targets[:, None] >= 0
        target_ids = targets[:, None].clamp(min=0)
        ctx.save_for_backward(logits, target_ids, is_target)
        chunks = zip(logits.split(ctx.row_count), target_ids.split(ctx.row_count), strict=True)
        log_probabilities = [
            chunk_logits.log_softmax(1, dtype=torch.float32).gather(1, chunk_ids)
            for chunk_logits, chunk_ids in chunks
        ]
        return -(torch.cat(log_probabilities) * is_target).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        logits, target_ids, is_target = ctx.saved_tensors
        logits = logits.detach()
        chunks = (tensor.split(ctx.row_count) for tensor in (logits, target_ids, gradient * is_target))
        for chunk_logits, chunk_ids, scales in zip(*chunks, strict=True):
            probabilities = chunk_logits.softmax(1, dtype=torch.float32)
            torch.mul(
                probabilities.scatter_(1, chunk_ids, probabilities.gather(1, chunk_ids) - 1),
                scales,
                out=chunk_logits,
            )
        return logits, None


def compute_vocabulary_loss_sum(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the summed cross-entropy of (targets, vocab_size) `logits`, ignoring negative `targets`.

    The backward pass overwrites `logits` with their gradient.
    """
    return _ChunkedCrossEntropy.apply(logits, targets)
