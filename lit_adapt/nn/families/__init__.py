"""The model families that the fast path supports, each as a forward pass over a `PackedBatch`.

A family calls only the model's own submodules, so the weights and the saved model are unchanged. Hidden
states are (tokens, hidden_size) throughout.
"""

from typing import Any

from lit_adapt.nn.families.base import Family
from lit_adapt.nn.families.decoders import Gpt2, Llama
from lit_adapt.nn.families.encoders import Bert, DistilBert, ModernBert, Roberta
from lit_adapt.nn.families.t5 import T5Encoder

_FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "t5": T5Encoder,
}


def get_family(model: Any) -> type[Family] | None:
    """Return the family of `model`, or None if it needs the padded path."""
    family = _FAMILIES.get(model.config.model_type)
    is_verified = getattr(model, "fast_path_matches", True)  # see `nn.forward.select_family`
    return family if family and family.supports_model(model) and is_verified else None
