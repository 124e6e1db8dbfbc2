"""LoRA (Hu et al. 2021) through peft. Layers are replaced in place, so the fast path runs the adapters."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

from transformers.pytorch_utils import Conv1D

from lit_adapt.nn.linear import find_projections
from lit_adapt.nn.pretrained import is_class_head


def add_lora(
    model: Any, rank: int, alpha: int | None, *, new_head: bool = False, new_tokens: Sequence[int] = ()
) -> Callable[[bool], Any]:
    """Add adapters of `rank` to every projection in the layers of `model`, and freeze its weights.

    Newly initialised weights stay trainable: a classification head, with `new_head` a language-model head,
    and the embeddings of `new_tokens`. Returns a function that merges the adapters, in place or in a copy.
    """
    import peft  # slow to import

    projections = find_projections(model)
    head_parameters = [weight for name, weight in model.named_parameters() if is_class_head(name)]
    if new_head:
        head_parameters += set(model.parameters()) - set(model.base_model.parameters())
    embeddings = [model.get_input_embeddings()]
    output_embeddings = model.get_output_embeddings()
    if output_embeddings is not None and output_embeddings.weight is not embeddings[0].weight:
        embeddings.append(output_embeddings)
    token_indices = {name: list(new_tokens) for name, module in model.named_modules() if module in embeddings}
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        target_modules=list(projections),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in projections.values()),
        trainable_token_indices=token_indices if new_tokens else None,
    )
    peft_model = peft.get_peft_model(model, config)
    for weight in head_parameters:
        weight.requires_grad_()

    def merge_adapters(in_place: bool) -> Any:
        model_to_merge = peft_model if in_place else deepcopy(peft_model).cpu()
        # Frozen weights may be stored in bf16, whose rounding would erase most of a small update.
        return model_to_merge.float().merge_and_unload().requires_grad_()

    return merge_adapters
