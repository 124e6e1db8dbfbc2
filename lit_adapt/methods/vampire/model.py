"""VAMPIRE (Gururangan et al. 2019): a variational autoencoder over bags of words, and its classifier.

A batch holds each text's word ids, so the input is never dense. There are two departures from the reference.
The background log-frequency is added after batch norm, which would otherwise cancel it. The encoder's input
counts are divided by the square root of the text's length, so that long documents do not cause overflow.

Parameter and buffer names are keys of stored weights.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_adapt.nn.batch import PackedBatch
from lit_adapt.nn.kernels.onednn import matmul

_MAX_LOG_VARIANCE = 4.6  # a standard deviation of 10
_BATCH_NORM_EPSILON = 1e-3
_BATCH_NORM_MOMENTUM = 0.05
_ROW_CHUNK_SIZE = 128
_WORD_EMBEDDING_SIZE = 50


class EncoderOutput(NamedTuple):
    """The encoder's hidden layers h1 and h2 and the posterior's parameters. Each is (texts, topics)."""

    first_hidden: Tensor
    second_hidden: Tensor
    mean: Tensor
    log_variance: Tensor

    def stack_layers(self) -> Tensor:
        """Return h1, h2 and theta, shaped (texts, topics, 3)."""
        return torch.stack([self.first_hidden, self.second_hidden, self.mean.softmax(dim=-1)], dim=-1)

    def compute_kl_divergence(self) -> Tensor:
        """Return each text's KL divergence of the posterior from a standard normal, shaped (texts,)."""
        return (self.mean**2 + self.log_variance.exp() - self.log_variance - 1).sum(dim=-1) / 2


class Vampire(nn.Module):
    """The autoencoder. `word_counts` holds each vocabulary word's frequency in the corpus."""

    background: Tensor
    running_mean: Tensor
    running_covariance: Tensor

    def __init__(
        self, word_counts: Tensor, topics: int = 81, activation: str = "none", dropout: float = 0.49
    ) -> None:
        super().__init__()
        vocabulary_size = len(word_counts)
        self.architecture = {"words": vocabulary_size, "topics": topics, "activation": activation}
        self.words = nn.EmbeddingBag(vocabulary_size, topics, mode="sum")
        nn.init.xavier_uniform_(self.words.weight)
        self.bias = nn.Parameter(torch.zeros(topics))
        self.hidden = nn.Linear(topics, topics)
        self.mean = nn.Linear(topics, topics)
        self.log_variance = nn.Linear(topics, topics)
        self.activation = nn.ReLU() if activation == "relu" else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.topic_words = nn.Parameter(nn.init.xavier_uniform_(torch.empty(topics, vocabulary_size)))
        self.shift = nn.Parameter(torch.zeros(vocabulary_size))
        self.register_buffer("background", (word_counts / word_counts.sum()).clamp(min=1e-12).log())
        self.register_buffer("running_mean", torch.full((topics,), 1 / topics))
        self.register_buffer("running_covariance", torch.zeros(topics, topics))

    def encode(self, batch: PackedBatch) -> EncoderOutput:
        """Encode the word ids in `batch`. Ids outside the vocabulary are ignored."""
        is_known = (batch.input_ids < self.words.num_embeddings).float()
        lengths = is_known.new_zeros(len(batch.start_indices)).index_add(0, batch.sequence_ids, is_known)
        weights = is_known * lengths.clamp(min=1).rsqrt()[batch.sequence_ids]
        embedding_sums = self.words(batch.input_ids * is_known.long(), batch.start_indices, weights)
        first_hidden = self.activation(embedding_sums + self.bias)
        second_hidden = self.activation(self.hidden(first_hidden))
        log_variance = self.log_variance(second_hidden).clamp(max=_MAX_LOG_VARIANCE)
        return EncoderOutput(first_hidden, second_hidden, self.mean(second_hidden), log_variance)

    def forward(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """Return the reconstruction loss and the KL divergence, each summed over the texts of `batch`."""
        with torch.autocast(batch.input_ids.device.type, enabled=False):  # variances need float32
            output = self.encode(batch)
            latent = output.mean
            if self.training:
                latent = latent + torch.randn_like(latent) * (output.log_variance / 2).exp()
            theta = self.dropout(latent).softmax(dim=-1)
            return self.compute_reconstruction_loss(theta, batch), output.compute_kl_divergence().sum()

    def compute_reconstruction_loss(self, theta: Tensor, batch: PackedBatch) -> Tensor:
        """Return the negative log-probability of all words of `batch` under batch_norm(theta B) + background.

        The logits are linear in `theta`, so their batch statistics follow from `theta`'s. The normalization
        is folded into B, which saves several passes over a (texts, vocabulary) matrix.
        """
        mean, covariance = self.running_mean, self.running_covariance
        if self.training and len(theta) > 1:
            mean, covariance = theta.mean(dim=0), theta.T.cov(correction=0)
            self.running_mean.lerp_(mean.detach(), _BATCH_NORM_MOMENTUM)
            self.running_covariance.lerp_(covariance.detach(), _BATCH_NORM_MOMENTUM)
        variance = torch.linalg.vecdot(covariance @ self.topic_words, self.topic_words, dim=0)
        weights = self.topic_words * (variance.clamp(min=0) + _BATCH_NORM_EPSILON).rsqrt()
        weights = torch.cat([weights, (self.shift + self.background)[None]])
        return _BagOfWordsLoss.apply(F.pad(theta - mean, (0, 1), value=1), weights, batch)


class _BagOfWordsLoss(torch.autograd.Function):
    """Summed cross-entropy of the logits `inputs @ weights`, with each word of a text as a target of its row.

    The gradient is computed in the forward pass, in chunks of rows, so that the logits stay in the CPU cache.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weights: Tensor, batch: PackedBatch) -> Tensor:
        loss = inputs.new_zeros(())
        grad_inputs = torch.zeros_like(inputs)
        grad_weights = torch.zeros_like(weights)
        token_offset = 0
        for start in range(0, len(inputs), _ROW_CHUNK_SIZE):
            row_slice = slice(start, start + _ROW_CHUNK_SIZE)
            token_slice = slice(token_offset, token_offset + sum(batch.lengths[row_slice]))
            token_offset = token_slice.stop
            rows = batch.sequence_ids[token_slice] - start
            word_ids = batch.input_ids[token_slice]
            logits = matmul(inputs[row_slice], weights)
            target_logits = logits.sub_(logits.amax(dim=1, keepdim=True))[rows, word_ids]
            normalizers = logits.exp_().sum(dim=1)[rows]
            loss += (normalizers.log() - target_logits).sum()
            if any(ctx.needs_input_grad):
                row_scales = logits.new_zeros(len(logits)).index_add(0, rows, 1 / normalizers)
                grad_logits = logits.mul_(row_scales[:, None])
                grad_logits.index_put_((rows, word_ids), -torch.ones_like(normalizers), accumulate=True)
                grad_inputs[row_slice] = matmul(grad_logits, weights.T)
                grad_weights += matmul(inputs[row_slice].T, grad_logits)
        ctx.save_for_backward(grad_inputs, grad_weights)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple:
        return *(gradient * grad_output for gradient in ctx.saved_tensors), None


class VampireClassifier(nn.Module):
    """A linear layer on mean word embeddings and a scalar mix of a frozen `vampire`'s layers."""

    def __init__(self, vocabulary_size: int, label_count: int, vampire: Vampire | None) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(vocabulary_size, _WORD_EMBEDDING_SIZE, mode="mean")
        nn.init.xavier_uniform_(self.words.weight)
        self.vampire = vampire.requires_grad_(False) if vampire else None
        if vampire:
            self.mix = nn.Parameter(torch.tensor([1.0, -20.0, 1.0]))
            self.gain = nn.Parameter(torch.ones(()))
        self.feature_dropout = nn.Dropout(0.5)
        self.dropout = nn.Dropout(0.3)
        self.output = nn.Linear(_WORD_EMBEDDING_SIZE + (len(vampire.bias) if vampire else 0), label_count)

    def forward(self, batch: PackedBatch) -> Tensor:
        """Return (texts, labels) logits for the word ids in `batch`."""
        features = [self.words(batch.input_ids, batch.start_indices)]
        if self.vampire:
            mixed_layers = self.gain * self.vampire.encode(batch).stack_layers() @ self.mix.softmax(dim=0)
            features.append(self.feature_dropout(mixed_layers))
        return self.output(self.dropout(torch.cat(features, dim=1)))
