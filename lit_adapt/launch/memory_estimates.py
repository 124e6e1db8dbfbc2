"""The device memory that a training stage needs, from its model's `config.json` and without torch."""

import json
import os
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

from lit_adapt.config.steps import TransformerStep
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.errors import UserError
from lit_adapt.pipeline.models import PretrainedModel
from lit_adapt.pipeline.stage import Stage

_PROCESS_BYTES = 1e9  # the libraries in RAM, or the CUDA context
_OPTIMIZER_BYTES_PER_PARAMETER = 12  # the gradient and Adam's two moments
_CPU_MICRO_BATCH_TOKENS = 1024
_DEFAULT_MAX_LENGTH = 512


class ModelSize(NamedTuple):
    """A transformer's parameter counts and activation size."""

    embedding_parameters: int
    layer_parameters: int
    layer_count: int
    activations_per_token: int
    """The values that one layer saves for the backward pass."""


class MemoryEstimate(NamedTuple):
    """The bytes that a training stage requires on each device."""

    state_bytes: float
    """Weights, gradients and the optimizer's moments, which no smaller batch reduces."""
    total_bytes: float


class Device(NamedTuple):
    """The type and the total memory of the device that trains."""

    is_gpu: bool
    memory_bytes: float


def compute_model_size(config: dict[str, Any]) -> ModelSize | None:
    """Return the size of the transformer that `config` describes, or None if its keys are unknown."""

    def get_value(*keys: str, default: int = 0) -> int:
        return next((config[key] for key in keys if isinstance(config.get(key), int)), default)

    hidden_size = get_value("hidden_size", "dim", "n_embd", "d_model")
    layer_count = get_value("num_hidden_layers", "n_layers", "n_layer", "num_layers", "encoder_layers")
    head_count = get_value("num_attention_heads", "n_heads", "n_head", "num_heads", "encoder_attention_heads")
    if not (hidden_size and layer_count and head_count):
        return None
    intermediate_size = (
        get_value("intermediate_size", "hidden_dim", "n_inner", "d_ff", "encoder_ffn_dim") or 4 * hidden_size
    )
    is_gated = (
        config.get("hidden_act") == "silu"
        or config.get("model_type") == "modernbert"
        or "gated" in str(config.get("feed_forward_proj"))
    )
    head_size = get_value("head_dim", "d_kv", default=hidden_size // head_count)
    attention_parameters = (
        2 * hidden_size * head_size * (head_count + get_value("num_key_value_heads", default=head_count))
    )
    feed_forward_parameters = (
        (2 + is_gated) * hidden_size * intermediate_size * get_value("num_local_experts", default=1)
    )
    # ALBERT's layers share their weights.
    layer_parameters = get_value("num_hidden_groups", default=layer_count) * (
        attention_parameters + feed_forward_parameters
    )
    if config.get("is_encoder_decoder"):
        decoder_layer_count = get_value("num_decoder_layers", "decoder_layers", default=layer_count)
        layer_parameters += decoder_layer_count * (2 * attention_parameters + feed_forward_parameters)
    table_count = 1 if config.get("tie_word_embeddings", True) else 2
    embedding_parameters = (
        table_count * get_value("vocab_size") * get_value("embedding_size", default=hidden_size)
    )
    return ModelSize(
        embedding_parameters,
        layer_parameters,
        layer_count,
        10 * hidden_size + (2 + 2 * is_gated) * intermediate_size,
    )


@cache
def read_model_size(model: PretrainedModel) -> ModelSize | None:
    """Return the size of `model`, or None if its config is not on this machine or cannot be read."""
    if model.directory:
        path: object = str(model.directory / "config.json")
    else:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(model.name, "config.json")
    with suppress(ValueError):  # loading the model reports a damaged config
        config = json.loads(Path(path).read_bytes()) if isinstance(path, str) else None
        return compute_model_size(config) if isinstance(config, dict) else None
    return None


def estimate_memory(stage: Stage, trainer: TrainerConfig, *, is_gpu: bool) -> MemoryEstimate | None:
    """Return the per-device memory of `stage`, or None if it trains no transformer of a known size.

    On a GPU the micro-batch grows to fill the memory, so the estimate is for the smallest: one example.
    """
    settings = stage.training_settings
    if not isinstance(settings, TransformerStep) or not isinstance(stage.base_model, PretrainedModel):
        return None
    if (model_size := read_model_size(stage.base_model)) is None:
        return None
    value_bytes = 2 if is_gpu and trainer.precision in ("auto", "bf16-mixed") else 4
    if settings.lora_rank:
        state_bytes = 4.0 * model_size.embedding_parameters + value_bytes * model_size.layer_parameters
    else:
        frozen_fraction = getattr(settings, "freeze", 0)
        # A learner trains only the embedding rows that its task uses.
        trains_embeddings = not (frozen_fraction or settings.is_learner)
        trainable_parameters = (
            1 - frozen_fraction
        ) * model_size.layer_parameters + trains_embeddings * model_size.embedding_parameters
        weight_bytes = 4 * (model_size.embedding_parameters + model_size.layer_parameters)
        state_bytes = weight_bytes + _OPTIMIZER_BYTES_PER_PARAMETER * trainable_parameters
    default_tokens = (settings.max_length or _DEFAULT_MAX_LENGTH) if is_gpu else _CPU_MICRO_BATCH_TOKENS
    saved_layer_count = 2 if trainer.gradient_checkpointing else model_size.layer_count
    activation_count = (
        (trainer.micro_batch_tokens or default_tokens) * saved_layer_count * model_size.activations_per_token
    )
    return MemoryEstimate(state_bytes, state_bytes + value_bytes * activation_count + _PROCESS_BYTES)


def detect_device(trainer: TrainerConfig) -> Device:
    """Return this machine's largest GPU if `trainer` would use one, and else its RAM and swap."""
    import psutil

    if trainer.accelerator != "cpu" and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
            mebibytes = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=30).split()
            return Device(True, 2**20 * max(map(int, mebibytes)))
    return Device(False, psutil.virtual_memory().total + psutil.swap_memory().total)


def describe_insufficient_memory(stage: Stage, trainer: TrainerConfig, device: Device) -> str | None:
    """Return why `stage` cannot fit on `device` at any batch size, with the fix, or None if it may fit."""
    estimate = estimate_memory(stage, trainer, is_gpu=device.is_gpu)
    if estimate is None or estimate.state_bytes <= device.memory_bytes:
        return None
    model = cast(PretrainedModel, stage.base_model)
    has_lora = cast(TransformerStep, stage.training_settings).lora_rank
    fix = "Use" if has_lora else f"Set steps.{stage.step}.lora_rank=8, or use"
    return (
        f"{stage.name} cannot fit: training {model.name} needs {estimate.state_bytes / 1e9:,.0f} GB "
        f"for weights and optimizer state, and this machine's {'GPU' if device.is_gpu else 'RAM'} has "
        f"{device.memory_bytes / 1e9:,.0f} GB. {fix} a smaller model or a larger device."
    )


def check_memory(stages: list[Stage], trainer: TrainerConfig) -> None:
    """Raise `UserError` if one of `stages` cannot fit on this machine."""
    device = detect_device(trainer)
    for stage in stages:
        if memory_error := describe_insufficient_memory(stage, trainer, device):
            raise UserError(memory_error)
