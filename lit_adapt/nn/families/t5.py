"""The encoder and decoder stacks of T5."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lit_adapt.nn.attention import AttentionInputs
from lit_adapt.nn.batch import PackedBatch
from lit_adapt.nn.families.base import Family


class T5Encoder(Family):
    def __init__(self, model: Any, batch: PackedBatch, stack_name: str = "encoder") -> None:
        super().__init__(model, batch)
        self.stack = getattr(model, stack_name)
        max_seqlen = max(batch.lengths)
        # All layers use the relative position bias of the first.
        self.bias = (
            self.stack.block[0].layer[0].SelfAttention.compute_bias(max_seqlen, max_seqlen)[0].contiguous()
        )

    @staticmethod
    def supports_model(model: Any) -> bool:
        return not hasattr(model, "classification_head")

    def embed_tokens(self) -> Tensor:
        return self.stack.dropout(self.stack.embed_tokens(self.batch.input_ids))

    def get_layers(self) -> Sequence:
        return self.stack.block

    def project_qkv(self, attention: Any, queries: Tensor, keys: Tensor) -> AttentionInputs:
        q, k, v = map(self.split_heads, (attention.q(queries), attention.k(keys), attention.v(keys)))
        return AttentionInputs(q, k, v, attention.dropout, scale=1.0)

    def run_before_attention(self, layer: Any, hidden: Tensor) -> AttentionInputs:
        normalized = layer.layer[0].layer_norm(hidden)
        inputs = self.project_qkv(layer.layer[0].SelfAttention, normalized, normalized)
        return inputs._replace(is_causal=self.stack.is_decoder, bias=self.bias)

    def run_after_attention(self, layer: Any, context: Tensor, hidden: Tensor) -> Tensor:
        sublayer = layer.layer[0]
        feed_forward = layer.layer[-1]
        hidden = hidden + sublayer.dropout(sublayer.SelfAttention.o(context))
        return feed_forward(self.apply_cross_attention(layer, hidden))

    def apply_cross_attention(self, layer: Any, hidden: Tensor) -> Tensor:
        return hidden

    def normalize_output(self, hidden: Tensor) -> Tensor:
        return self.stack.dropout(self.stack.final_layer_norm(hidden))

    def make_decoder(self, batch: PackedBatch, encoder_states: Tensor) -> Family:
        return T5Decoder(self.model, batch, self.batch, encoder_states)


class T5Decoder(T5Encoder):
    def __init__(self, model: Any, batch: PackedBatch, source: PackedBatch, encoder_states: Tensor) -> None:
        super().__init__(model, batch, "decoder")
        self.source = source
        self.encoder_states = encoder_states

    def apply_cross_attention(self, layer: Any, hidden: Tensor) -> Tensor:
        sublayer = layer.layer[1]
        inputs = self.project_qkv(sublayer.EncDecAttention, sublayer.layer_norm(hidden), self.encoder_states)
        return hidden + sublayer.dropout(sublayer.EncDecAttention.o(self.attend(inputs, self.source)))

    def apply_vocabulary_head(self, states: Tensor) -> Tensor:
        config = self.model.config
        return self.model.lm_head(states * config.d_model**-0.5 if config.scale_decoder_outputs else states)
