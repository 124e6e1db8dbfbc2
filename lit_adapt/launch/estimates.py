"""Each stage's time on this machine, from its size and a short measurement of its model."""

import logging
import math
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from lit_adapt.config.steps import Overflow, TransformerStep, ValidatedStep
from lit_adapt.launch.workload import sample_texts, uses_ddp
from lit_adapt.pipeline.graph import Plan
from lit_adapt.pipeline.models import PretrainedModel
from lit_adapt.pipeline.stage import Work

if TYPE_CHECKING:
    from lit_adapt.training.throughput import ThroughputProfiler

logger = logging.getLogger(__name__)


def estimate_seconds(plan: Plan) -> dict[str, float]:
    """Return the time of each unfinished stage in `plan` that describes its work, by key."""
    from lit_adapt.training.throughput import ThroughputProfiler  # imports torch

    @cache
    def get_profiler(model: PretrainedModel) -> ThroughputProfiler:
        logger.info("Measuring %s.", model.name)
        return ThroughputProfiler(model.fetch_path(), plan.config.trainer)

    trainer = plan.config.trainer
    seconds_by_key = {}
    for stage in plan.list_unfinished_stages():
        work = stage.arguments.describe_work()
        if work is None or stage.base_model is None or not (texts := sample_texts(stage)):
            continue
        profiler = get_profiler(stage.base_model)
        if work.settings and profiler.objective == "span_corruption":
            continue  # the profiler times a single stack of layers, and an encoder-decoder has two
        text_lengths, seconds_per_text = profiler.measure_tokenization(texts)
        seconds = profiler.load_seconds + work.tokenized_text_count * seconds_per_text
        if work.settings:
            device_count = trainer.world_size if uses_ddp(stage, trainer) else 1
            seconds += _estimate_model_seconds(
                work, work.settings, stage.text_count or 1, text_lengths, profiler, device_count
            )
        seconds_by_key[stage.key] = seconds
    return seconds_by_key


def _estimate_model_seconds(
    work: Work,
    settings: TransformerStep,
    text_count: int,
    text_lengths: np.ndarray,
    profiler: "ThroughputProfiler",
    device_count: int,
) -> float:
    """Return the time of the updates on `text_count` texts and of the forward passes in `work`."""
    max_length = settings.max_length or profiler.max_length
    example_length, examples_per_text = _measure_examples(text_lengths, max_length, settings.overflow)
    examples_per_text *= work.examples_per_text
    predicted_count = work.predicted_text_count * examples_per_text
    training_seconds = 0.0
    if work.is_training:
        example_count = math.ceil(text_count * examples_per_text)
        update_count = settings.count_updates(example_count)
        batch_size = work.batch_multiplier * example_count / settings.count_updates_per_epoch(example_count)
        is_causal = work.vocabulary_fraction and profiler.objective == "causal"
        update_seconds = profiler.estimate_update_seconds(
            batch_size / device_count, example_length, 1 if is_causal else work.vocabulary_fraction
        )
        training_seconds = min(update_count * update_seconds, settings.max_seconds or math.inf)
        predicted_count += min(work.predicted_token_count / example_length, 2 * example_count)
        if isinstance(settings, ValidatedStep):
            validation_count = math.ceil(update_count / settings.get_validation_interval(example_count))
            predicted_count += validation_count * work.validation_text_count * examples_per_text
    return training_seconds + profiler.estimate_inference_seconds(
        predicted_count / device_count, example_length
    )


def _measure_examples(text_lengths: np.ndarray, max_length: int, overflow: Overflow) -> tuple[float, float]:
    """Return the mean length of an example, and the mean number of examples per text."""
    if overflow == "truncate":
        return np.minimum(text_lengths, max_length).mean(), 1
    example_counts = text_lengths / max_length if overflow == "blocks" else np.ceil(text_lengths / max_length)
    return text_lengths.sum() / example_counts.sum(), example_counts.mean()
