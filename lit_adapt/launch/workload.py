"""The size of a training stage, estimated from the plan alone, and whether it trains with DDP.

Nothing here depends on torch, the tokenizer or the machine, so a login node and a compute node agree.
"""

from collections.abc import Iterator
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from lit_adapt.config.steps import TransformerStep
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.span_sources import SpanSource
from lit_adapt.datasets.split import Split
from lit_adapt.pipeline.stage import Output, Stage

_TEXT_SAMPLE_SIZE = 300
_BYTES_PER_TOKEN = 4
_DEFAULT_MAX_LENGTH = 512
# With fewer tokens, the gradient all-reduce and the kernel launches take longer than the arithmetic.
_MIN_DDP_TOKENS_PER_DEVICE = 2048
# With fewer tokens, the ranks' start-up time exceeds the time that DDP saves.
_MIN_DDP_TOTAL_TOKENS = 10_000_000


class Workload(NamedTuple):
    """The number and size of a stage's updates."""

    update_count: int
    tokens_per_update: float

    @property
    def token_count(self) -> float:
        return self.update_count * self.tokens_per_update


def estimate_workload(stage: Stage) -> Workload | None:
    """Return the workload of `stage`, or None if it does not train a transformer."""
    settings = stage.training_settings
    if not isinstance(settings, TransformerStep) or not (texts := sample_texts(stage)):
        return None
    text_length = 2 + fmean(len(text.encode(errors="replace")) for text in texts) / _BYTES_PER_TOKEN
    max_length = settings.max_length or _DEFAULT_MAX_LENGTH
    example_length = max_length if settings.overflow == "blocks" else min(text_length, max_length)
    example_count = stage.text_count or 1
    if settings.overflow != "truncate":
        example_count = max(1, round(example_count * text_length / example_length))
    tokens_per_update = min(settings.batch_size, example_count) * example_length
    return Workload(settings.count_updates(example_count), tokens_per_update)


def uses_ddp(stage: Stage, trainer: TrainerConfig) -> bool:
    """Return whether `stage` trains on all of `trainer.devices` and `trainer.num_nodes`."""
    if stage.resource != "ranks" or trainer.world_size == 1:
        return False
    if trainer.strategy == "ddp" or trainer.num_nodes > 1:
        return True
    workload = estimate_workload(stage)
    return (
        workload is not None
        and workload.tokens_per_update >= _MIN_DDP_TOKENS_PER_DEVICE * trainer.world_size
        and workload.token_count >= _MIN_DDP_TOTAL_TOKENS
    )


def sample_texts(stage: Stage) -> list[str]:
    """Return a sample of the texts in the arguments of `stage`, or else in those of its upstream stages."""
    return list(islice(_iterate_texts(stage), _TEXT_SAMPLE_SIZE))


def _iterate_texts(stage: Stage) -> Iterator[str]:
    for source in stage.arguments.list_text_sources():
        if isinstance(source, Split):
            yield from map(" ".join, source.texts[:: 1 + len(source) // _TEXT_SAMPLE_SIZE])
        elif isinstance(source, SpanSource):
            yield from (record.context for record in source.records)
        elif isinstance(source, Output):
            yield from _iterate_texts(source.stage)
        else:
            yield from source
