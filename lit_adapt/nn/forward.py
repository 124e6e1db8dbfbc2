"""Forward passes of a transformers model over a `PackedBatch`.

A model of a known family takes the fast path, which has no padding. Any other model is called on padded
inputs.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial, wraps
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lit_adapt.nn.batch import PackedBatch, pack_sequences
from lit_adapt.nn.families import Family, get_family
from lit_adapt.nn.linear import use_onednn_matmul

_FP16_OVERFLOW_MODEL_TYPES = ("t5", "mt5", "umt5", "longt5")
"""Model types whose activations exceed fp16's range, as they were pretrained in bf16."""
_PROBE_LENGTHS = (11, 4)


@contextmanager
def select_kernels(model: Any) -> Iterator[None]:
    """Run `model` on the fastest matrix kernel, and in float32 if fp16 autocast would overflow."""
    device_type = model.device.type
    overflows = (
        model.config.model_type in _FP16_OVERFLOW_MODEL_TYPES
        and torch.amp.is_autocast_available(device_type)
        and torch.get_autocast_dtype(device_type) == torch.float16
    )
    with torch.autocast(device_type, enabled=False) if overflows else nullcontext(), use_onednn_matmul():
        yield


def _with_selected_kernels[Forward: Callable](forward: Forward) -> Forward:
    @wraps(forward)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        with select_kernels(model):
            return forward(model, *args, **kwargs)

    return cast(Forward, wrapper)


def select_family(model: Any) -> type[Family] | None:
    """Return the family of `model`, or None if it needs the padded path.

    The first call compares both paths on a few tokens, so that a config option which the family does not
    implement selects the padded path instead of changing the results.
    """
    family_class = get_family(model)
    if family_class and not hasattr(model, "fast_path_matches") and model.device.type != "meta":
        # transformers' other attention kernels may not run in float32 or on this device.
        can_compare = model.config._attn_implementation in ("sdpa", "eager")
        model.fast_path_matches = not can_compare or _matches_padded_path(family_class, model)
    return get_family(model)


@torch.no_grad()
def _matches_padded_path(family_class: type[Family], model: Any) -> bool:
    length_limit = getattr(model.config, "max_position_embeddings", max(_PROBE_LENGTHS) + 2) - 2
    sequences = [torch.arange(2, 2 + min(length, length_limit)) for length in _PROBE_LENGTHS]
    batch = pack_sequences([token_ids % model.config.vocab_size for token_ids in sequences]).to(model.device)
    training_modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.autocast(model.device.type, enabled=False):
            expected = batch.unpad(_run_padded(_get_first_stack(model), batch, use_cache=False)[0]).float()
            actual = _run_stack(family_class(model, batch)).float()
    finally:
        for module, is_training in training_modes.items():
            module.training = is_training
    # The tolerance allows for TF32 or half-precision weights, if the user has chosen them.
    backend: Any = torch.backends.cuda if model.device.type == "cuda" else torch.backends.mkldnn
    is_exact = model.dtype == torch.float32 and backend.matmul.fp32_precision in ("none", "ieee")
    return not (actual - expected).norm() > (1e-4 if is_exact else 5e-2) * expected.norm()


@_with_selected_kernels
def compute_vocabulary_logits(
    model: Any, batch: PackedBatch, indices: Tensor, source: PackedBatch | None = None
) -> Tensor:
    """Return the logits of language model `model` at the token `indices` of `batch`: (indices, vocab_size).

    For an encoder-decoder, `source` is the encoder's input and `batch` the decoder's.
    """
    if (family_class := select_family(model)) is None:
        extra_inputs = {"decoder_input_ids": _pad_input_ids(model, batch)} if source else {}
        logits = _run_padded(model, source or batch, **extra_inputs).logits
        return logits[batch.sequence_ids[indices], batch.positions[indices]]
    family = family_class(model, source or batch)
    if source:
        family = family.make_decoder(batch, _run_stack(family))
        return family.apply_vocabulary_head(_run_stack(family)[indices])
    with _use_sparse_tied_embeddings(model):
        return family.apply_vocabulary_head(_run_stack(family, indices))


@contextmanager
def _use_sparse_tied_embeddings(model: Any) -> Iterator[None]:
    """On a CPU, give tied embeddings a sparse lookup gradient, which is added to the head's dense one."""
    embeddings = model.get_input_embeddings()
    embeddings.sparse = embeddings.weight.is_cpu and embeddings.weight is model.get_output_embeddings().weight
    try:
        yield
    finally:
        embeddings.sparse = False


@_with_selected_kernels
def compute_class_logits(model: Any, batch: PackedBatch) -> Tensor:
    """Return the logits of sequence classifier `model` for `batch`: (sequences, num_labels)."""
    if (family_class := select_family(model)) is None:
        return _compute_padded_class_logits(model, batch)
    family = family_class(model, batch)
    return family.apply_class_head(_run_stack(family, family.get_class_indices()))


def _compute_padded_class_logits(model: Any, batch: PackedBatch) -> Tensor:
    if not model.config.is_encoder_decoder:
        return _run_padded(model, batch).logits
    # BART's and T5's classifiers reject a batch whose sequences have different numbers of EOS tokens.
    eos_counts = batch.pad(batch.input_ids == model.config.eos_token_id, False).sum(dim=1)
    input_ids = _pad_input_ids(model, batch)
    mask = batch.make_padding_mask().long()
    groups = [(eos_counts == eos_count).nonzero()[:, 0] for eos_count in eos_counts.unique()]
    logits = [model(input_ids=input_ids[rows], attention_mask=mask[rows]).logits for rows in groups]
    return torch.cat(logits)[torch.cat(groups).argsort()]


@_with_selected_kernels
def compute_token_states(model: Any, batch: PackedBatch, indices: Tensor | None = None) -> Tensor:
    """Return the base model's output at the token `indices` of `batch`, or at all: (tokens, hidden_size).

    For an encoder-decoder, this is the encoder's output.
    """
    if (family_class := select_family(model)) is None:
        states = batch.unpad(_run_padded(_get_first_stack(model), batch).last_hidden_state)
        return states if indices is None else states[indices]
    return _run_stack(family_class(model, batch), indices)


def apply_token_head(model: Any, states: Tensor) -> Tensor:
    """Return the tag logits, or the start and end logits, of `model` for token `states`."""
    # Each family has a subset of these submodules, in this order.
    for name in ("head", "drop", "dropout", "classifier", "qa_outputs"):
        states = getattr(model, name)(states) if hasattr(model, name) else states
    return states


def compute_mean_states(model: Any, batch: PackedBatch) -> Tensor:
    """Return the base model's output, averaged over each sequence of `batch`: (sequences, hidden_size)."""
    return batch.average_tokens(compute_token_states(model, batch))


@_with_selected_kernels
def compute_layer_means(model: Any, batch: PackedBatch) -> Tensor:
    """Return the mean embedding and layer outputs per sequence: (sequences, 1 + layers, hidden_size)."""
    if (family_class := select_family(model)) is None:
        padded_states = _run_padded(_get_first_stack(model), batch, output_hidden_states=True).hidden_states
        means = [batch.average_tokens(batch.unpad(padded).float()) for padded in padded_states]
        return torch.stack(means, dim=1)
    family = family_class(model, batch)
    means = []
    for hidden in _iterate_hidden_states(family):
        means.append(batch.average_tokens(hidden.float()))
    means[-1] = batch.average_tokens(family.normalize_output(hidden).float())
    return torch.stack(means, dim=1)


def enable_gradient_checkpointing(model: Any) -> None:
    """Make `model` save only each layer's input, and recompute the layer in the backward pass."""
    if select_family(model):
        model.recomputes_layers = True
    else:
        # transformers renamed this method within the supported versions.
        enable_checkpointing = (
            getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        )
        enable_checkpointing(
            {"use_reentrant": False, "context_fn": lambda: (nullcontext(), use_onednn_matmul())}
        )


def compile_layers(model: Any, is_enabled: bool = True) -> None:
    """Set whether the fast path trains the layers of `model` through `torch.compile`."""
    model.compiles_layers = is_enabled


@cache
def _compile_function(function: Callable) -> Any:
    """Compile `function` once for all layers and token counts."""
    return torch.compile(function, dynamic=True)


def _iterate_hidden_states(family: Family, output_indices: Tensor | None = None) -> Iterator[Tensor]:
    """Yield the embeddings and each layer's output. The last output is only at `output_indices`, if given."""

    def run_layer(layer: Any, hidden: Tensor, indices: Tensor | None) -> Tensor:
        context = family.attend(run_before_attention(family, layer, hidden))
        if indices is not None:
            indices = indices.to(hidden.device)
            context = context.index_select(0, indices)
            hidden = hidden.index_select(0, indices)
        return run_after_attention(family, layer, context, hidden)

    run_before_attention = type(family).run_before_attention
    run_after_attention = type(family).run_after_attention
    if family.model.training and getattr(family.model, "compiles_layers", False):
        # Attention is not compiled, as it depends on each batch's sequence lengths.
        run_before_attention = _compile_function(run_before_attention)
        run_after_attention = _compile_function(run_after_attention)
    forward: Callable = run_layer
    if family.model.training and getattr(family.model, "recomputes_layers", False):
        # Recomputation happens in the backward pass, outside the caller's `select_kernels`.
        forward = partial(checkpoint, use_onednn_matmul()(run_layer), use_reentrant=False)
    hidden = family.embed_tokens()
    layers = family.get_layers()
    for layer in layers:
        yield hidden
        # Tokens do not interact after the last attention, so only those that are read are computed.
        hidden = forward(layer, hidden, output_indices if layer is layers[-1] else None)
    yield hidden


def _run_stack(family: Family, output_indices: Tensor | None = None) -> Tensor:
    return family.normalize_output(deque(_iterate_hidden_states(family, output_indices), maxlen=1).pop())


def _get_first_stack(model: Any) -> Any:
    return model.get_encoder() if model.config.is_encoder_decoder else model.base_model


def _pad_input_ids(model: Any, batch: PackedBatch) -> Tensor:
    return batch.pad(batch.input_ids, getattr(model.config, "pad_token_id", None) or 0)


def _run_padded(model: Any, batch: PackedBatch, **inputs: Any) -> Any:
    if batch.token_type_ids is not None:
        inputs["token_type_ids"] = batch.pad(batch.token_type_ids)
    attention_mask = batch.make_padding_mask().long()
    return model(input_ids=_pad_input_ids(model, batch), attention_mask=attention_mask, **inputs)
