"""Text generation with an encoder-decoder, in batches of similar length."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from transformers import GenerationConfig
from transformers.modeling_outputs import BaseModelOutput

from lit_adapt.nn.batch import group_by_tokens, pack_sequences
from lit_adapt.nn.forward import compute_token_states, select_kernels
from lit_adapt.nn.pretrained import silence_transformers

_TOKEN_BUDGET_FACTOR = 8  # generation saves no activations, and decodes one token per text at a time


def configure_generation(model: Any, max_target_length: int, beams: int) -> None:
    """Set the `max_target_length` and `beams` of `model`.

    Of its own generation config only the special tokens are retained, as the lengths were for another task.
    """
    special_token_ids = {
        name: token_id
        for name, token_id in model.generation_config.to_dict().items()
        if name.endswith("_token_id")
    }
    model.generation_config = GenerationConfig(
        **special_token_ids, max_new_tokens=max_target_length, num_beams=beams
    )


def add_prefix(prefix: str, examples: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """Return `examples` with `prefix` and a space before the first text of each."""
    instruction = f"{prefix.rstrip()} " if prefix else ""
    return [(instruction + texts[0], *texts[1:]) for texts in examples]


@torch.no_grad()
def generate_texts(
    model: Any, tokenizer: Any, sources: Sequence[np.ndarray], micro_batch_tokens: int
) -> list[str]:
    """Return the text that `model` generates for each token id array of `sources`, in their order."""
    config = model.generation_config
    texts = [""] * len(sources)
    lengths = np.array([len(source) for source in sources]) + (config.max_new_tokens or 0)
    lengths *= config.num_beams or 1
    for indices in group_by_tokens(lengths, _TOKEN_BUDGET_FACTOR * micro_batch_tokens):
        batch = pack_sequences([sources[index] for index in indices]).to(model.device)
        encoder_outputs = BaseModelOutput(
            cast(torch.FloatTensor, batch.pad(compute_token_states(model, batch)))
        )
        with silence_transformers(), select_kernels(model):
            output_ids = model.generate(
                encoder_outputs=encoder_outputs, attention_mask=batch.make_padding_mask().long()
            )
        for index, text in zip(
            indices, tokenizer.batch_decode(output_ids, skip_special_tokens=True), strict=True
        ):
            texts[index] = text.strip()
    return texts
