"""Measurement of a model's speed on this hardware, from a few passes over random tokens."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch

from lit_adapt.config.steps import TrainingStep
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.data.tokenizing import tokenize_without_special_tokens
from lit_adapt.errors import UserError
from lit_adapt.nn.allocator import retain_freed_memory
from lit_adapt.nn.batch import PackedBatch, pack_sequences
from lit_adapt.nn.dropout import prepare_dropout
from lit_adapt.nn.forward import compute_token_states, enable_gradient_checkpointing
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.pretrained import get_default_max_length, load_encoder, load_tokenizer, resolve_objective
from lit_adapt.training.optimizer import make_optimizer


class ThroughputProfiler:
    """Estimates the time of training and inference for the model in `model_directory`, on one device."""

    def __init__(self, model_directory: Path, trainer: TrainerConfig) -> None:
        start_time = time.perf_counter()
        hardware = choose_hardware(trainer)
        self.tokenizer = load_tokenizer(model_directory)
        self.model = load_encoder(model_directory).to(hardware.device)
        self.hardware = hardware.select_training_precision(self.model)
        self.load_seconds = time.perf_counter() - start_time
        self.max_length = get_default_max_length(self.model)
        self.objective = resolve_objective(self.model.config)
        embedding_size = self.model.get_input_embeddings().weight.numel()
        self._relative_head_cost = embedding_size / (self.model.num_parameters() - embedding_size)
        """The arithmetic of a token's vocabulary projection, relative to that of its layers."""
        self._optimizer = make_optimizer(self.model, TrainingStep(), fused=True)
        self._get_training_seconds = cache(self._measure_training)
        self._get_inference_seconds = cache(self._measure_inference)
        prepare_dropout(self.model)
        if trainer.gradient_checkpointing:
            enable_gradient_checkpointing(self.model)

    def measure_tokenization(self, texts: Sequence[str]) -> tuple[np.ndarray, float]:
        """Return the token count of each of `texts`, and the mean seconds to tokenize one."""
        start_time = time.perf_counter()
        sequences = tokenize_without_special_tokens(self.tokenizer, list(texts))
        lengths = np.array([len(token_ids) + 2 for token_ids in sequences])
        return lengths, (time.perf_counter() - start_time) / len(texts)

    def estimate_update_seconds(
        self, example_count: float, length: float, target_fraction: float = 0
    ) -> float:
        """Estimate one update on `example_count` examples of `length` tokens.

        `target_fraction` of the tokens go through the vocabulary projection.
        """
        token_count = example_count * length
        micro_batch_tokens = min(token_count, self.hardware.micro_batch_tokens)
        token_seconds, optimizer_seconds = self._get_training_seconds(
            _round_to_power_of_two(micro_batch_tokens), _round_to_power_of_two(length)
        )
        return optimizer_seconds + token_seconds * token_count * (
            1 + target_fraction * self._relative_head_cost
        )

    def estimate_inference_seconds(self, example_count: float, length: float) -> float:
        """Estimate the inference on `example_count` examples of `length` tokens."""
        return self._get_inference_seconds(_round_to_power_of_two(length)) * example_count * length

    def _measure_training(self, token_count: int, length: int) -> tuple[float, float]:
        """Return the seconds per token of the forward and backward passes, and the optimizer's seconds."""
        batch = self._make_random_batch(token_count, length)

        def compute_gradients() -> None:
            self._optimizer.zero_grad()
            with self.hardware.autocast():
                loss = compute_token_states(self.model.train(), batch).mean()
            loss.backward()

        try:
            with retain_freed_memory(self.hardware.device):
                token_seconds = self._measure_seconds(compute_gradients) / len(batch.input_ids)
                return token_seconds, self._measure_seconds(self._optimizer.step)
        except torch.OutOfMemoryError:
            if len(batch.lengths) == 1:
                raise UserError(
                    "The model's training state does not fit in memory. Omit --estimate."
                ) from None
        return self._measure_training(token_count // 2, length)

    def _measure_inference(self, length: int) -> float:
        """Return the seconds per token for examples of `length` tokens."""
        batch = self._make_random_batch(self.hardware.micro_batch_tokens, length)
        with torch.no_grad(), self.hardware.autocast():
            seconds = self._measure_seconds(lambda: compute_token_states(self.model.eval(), batch))
        return seconds / len(batch.input_ids)

    def _make_random_batch(self, token_count: int, length: int) -> PackedBatch:
        length = min(length, self.max_length)
        shape = (max(1, token_count // length), length)
        token_ids = np.random.default_rng(0).integers(len(self.tokenizer), size=shape)
        return pack_sequences(list(token_ids)).to(self.hardware.device)

    def _measure_seconds(self, function: Callable[[], object]) -> float:
        """Return the median time of `function`, excluding its first call."""
        durations: list[float] = []
        while len(durations) < 2 or (sum(durations) < 1 and len(durations) < 10):
            start_time = time.perf_counter()
            function()
            if self.hardware.device.type != "cpu":
                torch.accelerator.synchronize()
            durations.append(time.perf_counter() - start_time)
        return float(np.median(durations[1:]))


def _round_to_power_of_two(count: float) -> int:
    """Round `count`, so that similar stages share a measurement."""
    return 2 ** round(np.log2(count))
