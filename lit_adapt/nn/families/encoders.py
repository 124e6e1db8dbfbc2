"""Encoder families: BERT, RoBERTa, DistilBERT and ModernBERT."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lit_adapt.nn.attention import AttentionInputs
from lit_adapt.nn.batch import PackedBatch
from lit_adapt.nn.families.base import Family, apply_rotary_embedding
from lit_adapt.nn.linear import apply_linear


def _add_and_normalize(block: Any, inputs: Tensor, residual: Tensor) -> Tensor:
    """Apply BERT's sublayer output `block` to `inputs` and their `residual`."""
    return block.LayerNorm(block.dropout(apply_linear(inputs, block.dense)) + residual)


class Bert(Family):
    supports_cuda_graphs = True

    def get_position_ids(self) -> Tensor:
        return self.batch.positions

    def embed_tokens(self) -> Tensor:
        input_ids = self.batch.input_ids
        token_type_ids = self.batch.token_type_ids
        if token_type_ids is None:
            token_type_ids = torch.zeros_like(input_ids)
        return self.stack.embeddings(
            input_ids=input_ids[None],
            token_type_ids=token_type_ids[None],
            position_ids=self.get_position_ids()[None],
        ).squeeze(0)

    def get_layers(self) -> Sequence:
        return self.stack.encoder.layer

    def run_before_attention(self, layer: Any, hidden: Tensor) -> AttentionInputs:
        attention = layer.attention.self
        q, k, v = self.project_heads(hidden, attention.query, attention.key, attention.value)
        return AttentionInputs(q, k, v, attention.dropout.p)

    def run_after_attention(self, layer: Any, context: Tensor, hidden: Tensor) -> Tensor:
        hidden = _add_and_normalize(layer.attention.output, context, hidden)
        intermediate = layer.intermediate.intermediate_act_fn(apply_linear(hidden, layer.intermediate.dense))
        return _add_and_normalize(layer.output, intermediate, hidden)

    def apply_vocabulary_head(self, states: Tensor) -> Tensor:
        return self.model.cls.predictions(states)

    def apply_class_head(self, states: Tensor) -> Tensor:
        return self.model.classifier(self.model.dropout(self.stack.pooler(states[:, None])))


class Roberta(Bert):
    def get_position_ids(self) -> Tensor:
        # Position ids start after the padding index, and skip a literal "<pad>" in the text.
        batch = self.batch
        padding_idx = self.stack.embeddings.padding_idx
        is_padding = (batch.input_ids == padding_idx).long()
        padding_counts = is_padding.cumsum(0)
        padding_counts -= (padding_counts - is_padding)[batch.start_indices][batch.sequence_ids]
        return (batch.positions + 1 - padding_counts) * (1 - is_padding) + padding_idx

    def apply_vocabulary_head(self, states: Tensor) -> Tensor:
        return self.model.lm_head(states)

    def apply_class_head(self, states: Tensor) -> Tensor:
        if self.stack.pooler is not None:  # the multiple-choice head is BERT's
            return super().apply_class_head(states)
        return self.model.classifier(states[:, None])


class DistilBert(Family):
    supports_cuda_graphs = True

    def embed_tokens(self) -> Tensor:
        embeddings = self.stack.embeddings(
            self.batch.input_ids[None], position_ids=self.batch.positions[None]
        )
        return embeddings.squeeze(0)

    def get_layers(self) -> Sequence:
        return self.stack.transformer.layer

    def run_before_attention(self, layer: Any, hidden: Tensor) -> AttentionInputs:
        attention = layer.attention
        q, k, v = self.project_heads(hidden, attention.q_lin, attention.k_lin, attention.v_lin)
        return AttentionInputs(q, k, v, attention.dropout.p)

    def run_after_attention(self, layer: Any, context: Tensor, hidden: Tensor) -> Tensor:
        hidden = layer.sa_layer_norm(apply_linear(context, layer.attention.out_lin) + hidden)
        intermediate = layer.ffn.activation(apply_linear(hidden, layer.ffn.lin1))
        return layer.output_layer_norm(layer.ffn.dropout(apply_linear(intermediate, layer.ffn.lin2)) + hidden)

    def apply_vocabulary_head(self, states: Tensor) -> Tensor:
        model = self.model
        return model.vocab_projector(model.vocab_layer_norm(model.activation(model.vocab_transform(states))))

    def apply_class_head(self, states: Tensor) -> Tensor:
        return self.model.classifier(self.model.dropout(self.model.pre_classifier(states).relu()))


class ModernBert(Family):
    supports_cuda_graphs = True

    def __init__(self, model: Any, batch: PackedBatch) -> None:
        super().__init__(model, batch)
        self.pools_all_tokens = model.config.classifier_pooling == "mean"
        dtype_source = self.stack.final_norm.weight
        self.rotations = {
            layer_type: self.stack.rotary_emb(dtype_source, batch.positions[None], layer_type)
            for layer_type in set(model.config.layer_types)
        }

    def embed_tokens(self) -> Tensor:
        return self.stack.embeddings(input_ids=self.batch.input_ids)

    def get_layers(self) -> Sequence:
        return self.stack.layers

    def run_before_attention(self, layer: Any, hidden: Tensor) -> AttentionInputs:
        q, k, v = self.project_heads(layer.attn_norm(hidden), layer.attn.Wqkv)
        q, k = (apply_rotary_embedding(heads, *self.rotations[layer.attention_type]) for heads in (q, k))
        window_size = (
            self.model.config.sliding_window if layer.attention_type == "sliding_attention" else None
        )
        return AttentionInputs(q, k, v, layer.attn.attention_dropout, window_size)

    def run_after_attention(self, layer: Any, context: Tensor, hidden: Tensor) -> Tensor:
        hidden = hidden + layer.attn.out_drop(apply_linear(context, layer.attn.Wo))
        intermediate, gate = apply_linear(layer.mlp_norm(hidden), layer.mlp.Wi).chunk(2, dim=-1)
        return hidden + apply_linear(layer.mlp.drop(layer.mlp.act(intermediate) * gate), layer.mlp.Wo)

    def normalize_output(self, hidden: Tensor) -> Tensor:
        return self.stack.final_norm(hidden)

    def apply_vocabulary_head(self, states: Tensor) -> Tensor:
        return self.model.decoder(self.model.head(states))

    def get_class_indices(self) -> Tensor | None:
        return None if self.pools_all_tokens else self.batch.start_indices

    def apply_class_head(self, states: Tensor) -> Tensor:
        states = self.batch.average_tokens(states) if self.pools_all_tokens else states
        return self.model.classifier(self.model.drop(self.model.head(states)))
