"""The interface between the fast path and a model family."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lit_adapt.nn.attention import AttentionInputs, select_attention
from lit_adapt.nn.batch import PackedBatch
from lit_adapt.nn.linear import apply_linear


class Family(ABC):
    """One forward pass of one stack of transformer layers of `model` over `batch`."""

    supports_cuda_graphs = False
    """Whether it can run on FlashAttention alone, and never synchronises with the host."""

    def __init__(self, model: Any, batch: PackedBatch) -> None:
        self.model = model
        self.stack = model.base_model
        self.batch = batch

    @staticmethod
    def supports_model(model: Any) -> bool:
        """Return whether this family implements the configuration and the head of `model`."""
        return not getattr(model.config, "is_decoder", False)

    def split_heads(self, hidden: Tensor) -> Tensor:
        """Reshape `hidden` to (tokens, heads, head_size)."""
        return hidden.unflatten(-1, (self.model.config.num_attention_heads, -1))

    def project_heads(self, hidden: Tensor, *layers: Any) -> tuple[Tensor, ...]:
        """Return the query, key and value heads of `hidden`, from one or three `layers` in one product."""
        head_count = self.model.config.num_attention_heads
        return apply_linear(hidden, *layers).unflatten(-1, (3, head_count, -1)).unbind(1)

    def attend(self, inputs: AttentionInputs, key_batch: PackedBatch | None = None) -> Tensor:
        """Return the attention output as (tokens, hidden_size). `key_batch` is for cross-attention."""
        inputs = inputs if self.model.training else inputs._replace(dropout=0.0)
        return select_attention(inputs.query.device)(inputs, self.batch, key_batch or self.batch).flatten(1)

    @abstractmethod
    def embed_tokens(self) -> Tensor:
        """Return the input of the first layer."""

    @abstractmethod
    def get_layers(self) -> Sequence:
        """Return the transformer layers."""

    @abstractmethod
    def run_before_attention(self, layer: Any, hidden: Tensor) -> AttentionInputs:
        """Return the attention inputs of `layer`, whose input is `hidden`."""

    @abstractmethod
    def run_after_attention(self, layer: Any, context: Tensor, hidden: Tensor) -> Tensor:
        """Return the output of `layer` from its attention output `context` and its input `hidden`."""

    def normalize_output(self, hidden: Tensor) -> Tensor:
        """Return the base model's output, which the heads read, from the last layer's output `hidden`."""
        return hidden

    def make_decoder(self, batch: PackedBatch, encoder_states: Tensor) -> "Family":
        """Return the decoder pass over `batch`. Only encoder-decoders implement it."""
        raise NotImplementedError

    def apply_vocabulary_head(self, states: Tensor) -> Tensor:
        """Return the language-model logits for `states`."""
        return self.model.lm_head(states)

    def get_class_indices(self) -> Tensor | None:
        """Return the token index that the classification head reads in each sequence, or None for all."""
        return self.batch.start_indices

    def apply_class_head(self, states: Tensor) -> Tensor:
        """Return the class logits for `states`. Without it, `supports_model` must reject classifiers."""
        raise NotImplementedError


def apply_rotary_embedding(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate `heads` by the angles whose `cos` and `sin` are (1, tokens, head_size)."""
    first_half, second_half = heads.chunk(2, dim=-1)
    rotated = torch.cat((-second_half, first_half), dim=-1)
    return (heads * cos[0, :, None] + rotated * sin[0, :, None]).to(heads.dtype)
