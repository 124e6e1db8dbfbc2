"""The Trainer factory, and the `fit` and `validate` that every training stage calls."""

import logging
import signal
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from transformers import PreTrainedModel

from lit_adapt import interrupts
from lit_adapt.config.steps import ValidatedStep
from lit_adapt.data.base import BaseDataModule
from lit_adapt.metrics.scores import METRICS
from lit_adapt.nn.allocator import retain_freed_memory
from lit_adapt.nn.forward import compile_layers, enable_gradient_checkpointing
from lit_adapt.nn.hardware import Hardware
from lit_adapt.nn.kernels.cuda_graphs import use_capture_stream
from lit_adapt.nn.linear import cast_frozen_projections
from lit_adapt.training.checkpoints import (
    AtomicCheckpointIO,
    PreemptionCheckpoint,
    find_checkpoint,
    has_embedding_subset,
)
from lit_adapt.training.cuda_graphs import CudaGraphUpdates, can_use_cuda_graphs
from lit_adapt.training.extensions import get_trainer_extensions
from lit_adapt.training.loggers.metrics_logger import MetricsLogger, make_named_logger
from lit_adapt.training.memory import MallocTrimCallback, estimate_max_tokens, skip_unused_embeddings
from lit_adapt.training.module import BaseModule
from lit_adapt.training.reporting import (
    LOG_INTERVAL,
    MetricsLoggingCallback,
    ProgressCallback,
    ThroughputMeter,
)
from lit_adapt.training.snapshots import SnapshotCallback
from lit_adapt.training.stopping import DivergenceCheck, EarlyStoppingWithRestore, TimeLimit

logger = logging.getLogger(__name__)

_MAX_MICRO_BATCH_TOKENS = 32_768  # larger micro-batches are no faster
_GRAPH_MEMORY_FACTOR = 3  # the graphs' memory pool is separate from that of eager passes, and fragments
_IGNORED_WARNINGS = (
    ".*does not have many workers",
    ".*LeafSpec",
    ".*`srun` command is available",
    ".*resuming from a checkpoint that ended before the epoch ended",  # the data loaders resume mid-epoch
    ".*It is recommended to use `self.log",  # validation metrics are already reduced over ranks
    ".*Using `DistributedSampler` with the dataloaders",
    ".*sampler has shuffling enabled",
    ".*was called before the ``update`` method",  # on a rank with no examples
    ".*did not find any unused parameters",
    ".*is smaller than the logging interval",  # the last update is always logged
)


def is_global_zero() -> bool:
    """Return whether this is the rank that writes files and shows progress."""
    return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0


def map_and_all_gather(compute_rows: Callable[[slice], np.ndarray], row_count: int) -> np.ndarray:
    """Call `compute_rows` with this rank's slice of `row_count` rows, and concatenate all ranks' results."""
    if not torch.distributed.is_initialized():
        return compute_rows(slice(row_count))
    rank = torch.distributed.get_rank()
    world_size = torch.distributed.get_world_size()
    local_rows = compute_rows(slice(row_count * rank // world_size, row_count * (rank + 1) // world_size))
    shards: list[Any] = [None] * world_size
    torch.distributed.all_gather_object(shards, local_rows)
    return np.concatenate(shards)


def make_trainer(
    hardware: Hardware,
    *,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
    find_unused_parameters: bool = False,
    **options: Any,
) -> Trainer:
    """Return a Trainer for `hardware`, without Lightning's default callbacks. `options` are passed to it."""

    def has_callback(callback_class: type[Callback]) -> bool:
        return any(isinstance(callback, callback_class) for callback in callbacks)

    settings = hardware.settings
    ddp_strategy = (
        DDPStrategy(find_unused_parameters=find_unused_parameters) if settings.world_size > 1 else None
    )
    shows_progress = is_global_zero() and not has_callback(ProgressBar)
    return Trainer(
        accelerator=hardware.device.type,
        devices=settings.devices,
        num_nodes=settings.num_nodes,
        strategy=ddp_strategy or "auto",
        precision=cast(Any, hardware.precision),
        # Not Lightning's SLURM environment: `launch` starts the ranks and requeues the job.
        plugins=[LightningEnvironment(), AtomicCheckpointIO()],
        callbacks=[*callbacks, *([ProgressCallback()] if shows_progress else [])],
        logger=list(loggers) or False,
        log_every_n_steps=LOG_INTERVAL,
        enable_checkpointing=has_callback(Checkpoint),
        enable_progress_bar=has_callback(ProgressBar),
        enable_model_summary=has_callback(ModelSummary),
        num_sanity_val_steps=0,
        **options,
    )


def fit(
    module: BaseModule,
    data: BaseDataModule,
    hardware: Hardware,
    *,
    checkpoint_directory: Path | None = None,
    metrics_logger: MetricsLogger | None = None,
    validate_every: int | None = None,
    callbacks: Sequence[Callback] = (),
    should_finish: bool = True,
) -> dict[str, Any]:
    """Train `module` on `data` for the number of updates in its settings.

    Args:
        module: The module, whose `settings` set the length of training.
        data: The training and validation data.
        hardware: The device and precision.
        checkpoint_directory: Where checkpoints are saved. Training resumes from the newest one there.
        metrics_logger: The stage's logger, on rank 0 only.
        validate_every: The updates between validations. By default there are none.
        callbacks: Added to the Trainer's.
        should_finish: Whether to call `module.finish()` at the end.

    Returns:
        The numbers of `updates`, `tokens` and `train_seconds`.

    Raises:
        TrainingError: If training diverges, or a checkpoint cannot be saved.
        Interrupted: After a signal, once a checkpoint is saved.
    """
    hardware = _apply_precision(module, hardware)
    settings = hardware.settings
    checkpoint_path, completed_updates = _broadcast_checkpoint(checkpoint_directory, hardware)
    data.updates = range(completed_updates, module.settings.count_updates(len(data.train)))
    data.num_workers = data.num_workers or hardware.num_workers
    user_callbacks = get_trainer_extensions().callbacks
    is_transformer = isinstance(module.model, PreTrainedModel)
    meter = ThroughputMeter()
    max_seconds = module.settings.max_seconds
    with ExitStack() as stack:
        if checkpoint_path:
            can_subset_embeddings = has_embedding_subset(checkpoint_path)
        else:  # these callbacks may read the full model during training
            has_snapshots = any(
                isinstance(callback, SnapshotCallback) and callback.count for callback in callbacks
            )
            can_subset_embeddings = not (has_snapshots or user_callbacks)
        if can_subset_embeddings:
            stack.enter_context(skip_unused_embeddings(module, data))
        performance_callbacks = _prepare_transformer(module, data, hardware, stack) if is_transformer else []
        stack.enter_context(_configure_lightning())
        stack.enter_context(interrupts.handle_signals(defer=True))
        trim_heap = stack.enter_context(retain_freed_memory(hardware.device))
        trainer = make_trainer(
            hardware,
            loggers=_prepare_loggers(metrics_logger, hardware, completed_updates),
            find_unused_parameters=is_transformer and not module.uses_fast_path,
            # To Lightning, all the updates are one epoch.
            max_epochs=1,
            max_steps=data.updates.stop,
            check_val_every_n_epoch=None,
            val_check_interval=validate_every or 1,
            limit_val_batches=None if validate_every else 0,
            callbacks=[
                *performance_callbacks,
                MallocTrimCallback(trim_heap),
                PreemptionCheckpoint(
                    checkpoint_directory, settings.checkpoint_every, settings.checkpoint_minutes, data.seed
                ),
                meter,
                *([TimeLimit(max_seconds, meter)] if max_seconds else []),
                *user_callbacks,
                *callbacks,
                MetricsLoggingCallback(meter),
                DivergenceCheck(),
            ],
        )
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint_path, weights_only=True)
    if should_finish:
        module.finish()
    return {"updates": trainer.global_step, "tokens": meter.token_count, "train_seconds": meter.seconds}


def fit_with_early_stopping(
    module: BaseModule, data: BaseDataModule, hardware: Hardware, metric: str, **options: Any
) -> dict[str, Any]:
    """Call `fit` with `options`, and leave `module` with the weights whose validation `metric` was best.

    Without validation data, it is the same as `fit`.
    """
    if not len(data.validation):
        return fit(module, data, hardware, **options)
    settings = cast(ValidatedStep, module.settings)
    higher_is_better = module.task_type is None or METRICS[module.task_type][metric].higher_is_better
    early_stopping = EarlyStoppingWithRestore(
        f"val_{metric}", settings.patience, higher_is_better=higher_is_better
    )
    validation_interval = settings.get_validation_interval(len(data.train))
    summary = fit(
        module, data, hardware, validate_every=validation_interval, callbacks=[early_stopping], **options
    )
    return summary | {
        "dev_score": early_stopping.best["score"],
        "best_update": early_stopping.best["update"],
        "validations": early_stopping.history,
    }


def validate(module: BaseModule, data: BaseDataModule, hardware: Hardware) -> Mapping[str, float]:
    """Return the validation metrics of `module`, such as `val_loss`. There are none without targets."""
    if not len(data.validation):
        return {}
    hardware = _apply_precision(module, hardware)
    with _configure_lightning():
        # Weights that are moved to a GPU in inference mode could not be trained afterwards.
        trainer = make_trainer(hardware, callbacks=[_RestoreSignalHandlers()], inference_mode=False)
        results = trainer.validate(module, datamodule=data, verbose=False)
    return results[0] if results else {}


def _apply_precision(module: BaseModule, hardware: Hardware) -> Hardware:
    """Return `hardware` with the precision for `module`, in which its frozen weights are then stored."""
    hardware = hardware.select_training_precision(module.model)
    if module.has_adapters and hardware.precision == "bf16-mixed":
        cast_frozen_projections(module.model, torch.bfloat16)
    return hardware


def _broadcast_checkpoint(directory: Path | None, hardware: Hardware) -> tuple[Path | None, int]:
    """Return rank 0's newest checkpoint in `directory`, and its update count."""
    path_and_update: list[Any] = list(find_checkpoint(directory)) if directory else [None, 0]
    if hardware.settings.world_size > 1:
        torch.distributed.broadcast_object_list(path_and_update)  # nodes may list different files on NFS
    path, update_count = path_and_update
    if update_count and is_global_zero():
        logger.info("Resuming from update %s.", f"{update_count:,}")
    return path, update_count


def _prepare_transformer(
    module: BaseModule, data: BaseDataModule, hardware: Hardware, stack: ExitStack
) -> list[Callback]:
    """Move `module` to the device, size the micro-batches of `data`, and return any CUDA graph callback.

    Contexts that must last for the whole fit are entered on `stack`.
    """
    settings = hardware.settings
    if settings.gradient_checkpointing:
        enable_gradient_checkpointing(module.model)
    if uses_cuda_graphs := can_use_cuda_graphs(module, hardware):
        stack.enter_context(use_capture_stream())
    module.to(hardware.device)
    max_tokens = 0
    is_estimate_needed = settings.micro_batch_tokens is None or uses_cuda_graphs
    if is_estimate_needed and (free_bytes := hardware.get_free_bytes()) is not None:
        max_tokens = estimate_max_tokens(module, data.train, hardware, free_bytes)
        micro_batch_tokens = settings.micro_batch_tokens or min(max_tokens, _MAX_MICRO_BATCH_TOKENS)
        data.train.micro_batch_tokens = data.validation.micro_batch_tokens = micro_batch_tokens
    compile_layers(module.model, settings.compile)
    return [CudaGraphUpdates(max_tokens // _GRAPH_MEMORY_FACTOR)] if uses_cuda_graphs else []


def _prepare_loggers(
    metrics_logger: MetricsLogger | None, hardware: Hardware, completed_updates: int
) -> list[Logger]:
    """Return the stage's logger without the metrics after `completed_updates`, and the user's loggers."""
    loggers = list(get_trainer_extensions().loggers)
    if metrics_logger:
        metrics_logger.truncate_history(completed_updates)
        loggers.append(metrics_logger)
        if hardware.settings.logger:
            loggers.append(make_named_logger(hardware.settings.logger, metrics_logger))
    return loggers


class _RestoreSignalHandlers(Callback):
    def on_validation_start(self, *_: Any) -> None:
        interrupts.install_handlers()


@contextmanager
def _configure_lightning() -> Iterator[None]:
    """Suppress Lightning's tips, and raise `Interrupted` on SIGTERM, where Lightning exits with status 0."""
    lightning_loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [lightning_logger.level for lightning_logger in lightning_loggers]
    for lightning_logger in lightning_loggers:
        lightning_logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for pattern in _IGNORED_WARNINGS:
                warnings.filterwarnings("ignore", pattern)
            yield
    except SIGTERMException:  # received before `install_handlers` replaced Lightning's handler
        raise interrupts.Interrupted(signal.SIGTERM) from None
    finally:
        for lightning_logger, level in zip(lightning_loggers, levels, strict=True):
            lightning_logger.setLevel(level)
