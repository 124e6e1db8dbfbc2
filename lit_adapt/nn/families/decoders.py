"""Decoder families: GPT-2, and the models with Llama's architecture."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lit_adapt.nn.attention import AttentionInputs
from lit_adapt.nn.batch import PackedBatch
from lit_adapt.nn.families.base import Family, apply_rotary_embedding
from lit_adapt.nn.linear import apply_linear


class Decoder(Family):
    """A causal model, whose classifier reads the last token."""

    @staticmethod
    def supports_model(model: Any) -> bool:
        return not getattr(model.config, "add_cross_attention", False)

    def get_class_indices(self) -> Tensor:
        return self.batch.find_last_tokens(self.model.config.pad_token_id)

    def apply_class_head(self, states: Tensor) -> Tensor:
        return self.model.score(states)


class Gpt2(Decoder):
    supports_cuda_graphs = True

    def embed_tokens(self) -> Tensor:
        return self.stack.drop(self.stack.wte(self.batch.input_ids) + self.stack.wpe(self.batch.positions))

    def get_layers(self) -> Sequence:
        return self.stack.h

    def run_before_attention(self, layer: Any, hidden: Tensor) -> AttentionInputs:
        attention = layer.attn
        config = self.model.config
        q, k, v = self.project_heads(layer.ln_1(hidden), attention.c_attn)
        scale = q.shape[-1] ** -0.5 if config.scale_attn_weights else 1.0
        scale /= attention.layer_idx + 1 if config.scale_attn_by_inverse_layer_idx else 1
        return AttentionInputs(q, k, v, attention.attn_dropout.p, is_causal=True, scale=scale)

    def run_after_attention(self, layer: Any, context: Tensor, hidden: Tensor) -> Tensor:
        hidden = hidden + layer.attn.resid_dropout(layer.attn.c_proj(context))
        mlp = layer.mlp
        intermediate = mlp.c_fc(layer.ln_2(hidden))
        # The same function in one kernel instead of transformers' eight.
        is_tanh_gelu = self.model.config.activation_function == "gelu_new"
        intermediate = F.gelu(intermediate, approximate="tanh") if is_tanh_gelu else mlp.act(intermediate)
        return hidden + mlp.dropout(mlp.c_proj(intermediate))

    def normalize_output(self, hidden: Tensor) -> Tensor:
        return self.stack.ln_f(hidden)


class Llama(Decoder):
    def __init__(self, model: Any, batch: PackedBatch) -> None:
        super().__init__(model, batch)
        self.rotation = self.stack.rotary_emb(self.stack.norm.weight, batch.positions[None])

    def embed_tokens(self) -> Tensor:
        return self.stack.embed_tokens(self.batch.input_ids)

    def get_layers(self) -> Sequence:
        return self.stack.layers

    def run_before_attention(self, layer: Any, hidden: Tensor) -> AttentionInputs:
        attention = layer.self_attn
        config = self.model.config
        normalized = layer.input_layernorm(hidden)
        heads = apply_linear(normalized, attention.q_proj, attention.k_proj, attention.v_proj)
        head_counts = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        q, k, v = heads.unflatten(-1, (-1, attention.head_dim)).split(head_counts, dim=1)
        q, k = apply_rotary_embedding(q, *self.rotation), apply_rotary_embedding(k, *self.rotation)
        k, v = (heads.repeat_interleave(attention.num_key_value_groups, dim=1) for heads in (k, v))
        # Qwen2 has a sliding window per layer, and Mistral one for all layers. Llama ignores the option.
        sliding_window = getattr(
            config if config.model_type == "mistral" else attention, "sliding_window", None
        )
        # `sliding_window` includes the query token, and `window_size` does not.
        window_size = (
            sliding_window - 1 if sliding_window and sliding_window < max(self.batch.lengths) else None
        )
        return AttentionInputs(q, k, v, attention.attention_dropout, window_size, is_causal=True)

    def run_after_attention(self, layer: Any, context: Tensor, hidden: Tensor) -> Tensor:
        hidden = hidden + apply_linear(context, layer.self_attn.o_proj)
        normalized = layer.post_attention_layernorm(hidden)
        mlp = layer.mlp
        intermediate = mlp.act_fn(apply_linear(normalized, mlp.gate_proj)) * apply_linear(
            normalized, mlp.up_proj
        )
        return hidden + apply_linear(intermediate, mlp.down_proj)

    def normalize_output(self, hidden: Tensor) -> Tensor:
        return self.stack.norm(hidden)
