"""Divides stages into groups that run one after another, each on one or several worker processes.

The groups are fixed before any stage starts. A stage's thread count, which decides how its sums are
rounded, therefore never depends on timing.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.launch.memory_estimates import ModelSize, estimate_memory, read_model_size
from lit_adapt.launch.resources import Resources, detect_resources, has_exclusive_gpus
from lit_adapt.launch.workload import estimate_workload, uses_ddp
from lit_adapt.pipeline.models import PretrainedModel
from lit_adapt.pipeline.stage import Stage

_PROCESS_BYTES = 2**30  # torch, Lightning and transformers in RAM, or the CUDA context on a GPU
_CPU_MEMORY_HEADROOM = 1.5  # for early stopping's copy of the weights, and temporary tensors
# Each worker's GPU memory holds this many tokens' activations, since smaller micro-batches are slow.
_GPU_ACTIVATION_TOKENS = 20_000
_USABLE_MEMORY_FRACTION = 0.8
_CPUS_PER_GPU_WORKER = 2  # the training loop and its data loader
_MAX_WORKERS_PER_GPU = 6
_MIN_CPU_UTILIZATION = 0.75

_FLOPS_PER_CORE = 5e10
_FLOPS_PER_GPU = 1e14
_STAGE_OVERHEAD_SECONDS = 1.0
_UPDATE_OVERHEAD_SECONDS = 0.01
# The estimated sequential training time above which the speedup exceeds the workers' import time.
_MIN_SEQUENTIAL_SECONDS = {"cpu": 30, "cuda": 10}

type ResourceDetector = Callable[..., Resources]
"""A function with the signature of `detect_resources`."""


@dataclass(frozen=True)
class StageGroup:
    """Stages in topological order, of which up to `worker_count` run at a time."""

    stages: list[Stage]
    worker_count: int = 1
    thread_count: int | None = None
    """Per worker. None if the stages run in the command's own process, or on DDP ranks."""
    gpu_count: int = 0
    gpu_memory_bytes: int | None = None
    """Each worker's limit, if workers share a GPU."""


def group_stages(
    stages: list[Stage],
    trainer: TrainerConfig,
    *,
    has_workers: bool = False,
    get_resources: ResourceDetector = detect_resources,
) -> list[StageGroup]:
    """Return the topologically sorted `stages` as groups, in the order in which they run.

    With `has_workers`, the workers' start-up time is already spent, so even short stages run on them.
    `get_resources` is called only if workers may be useful, since it imports torch.
    """
    generations = list_generations(stages)
    is_useful = has_workers or len(generations) < len(stages)
    if stages and is_useful and trainer.parallel_stages != 1 and os.name == "posix":
        groups = _group_on_workers(generations, trainer, has_workers, get_resources)
        if groups:
            return _merge_groups(groups)
    if any(uses_ddp(stage, trainer) for stage in stages):
        # Generations put DDP before prediction, after which this process holds a CUDA context.
        stages = [stage for generation in generations for stage in generation]
    return [StageGroup([stage]) for stage in stages]


def list_generations(stages: list[Stage]) -> list[list[Stage]]:
    """Return `stages` as lists of independent stages, with each stage in the last list that it can be in.

    The fine-tuning stages of all arms are thus in one list, however long the chains before them are.
    """
    indices = {stage.key: index for index, stage in enumerate(stages)}
    sorter = TopologicalSorter[int]()
    for index, stage in enumerate(stages):
        sorter.add(index)
        for upstream in stage.upstream:
            if upstream.key in indices:
                sorter.add(indices[upstream.key], index)
    sorter.prepare()
    generations = []
    while ready_indices := sorted(sorter.get_ready()):
        generations.append([stages[index] for index in ready_indices])
        sorter.done(*ready_indices)
    return generations[::-1]


def _group_on_workers(
    generations: list[list[Stage]], trainer: TrainerConfig, has_workers: bool, get_resources: ResourceDetector
) -> list[StageGroup] | None:
    """Return the groups, or None if workers are unusable or would not save time."""
    is_auto = trainer.parallel_stages == "auto"
    training_counts = [len(_list_small_training_stages(generation, trainer)) for generation in generations]
    if is_auto and not has_workers and max(training_counts) < 2:
        return None
    needs_device = any(stage.resource != "cpu" for generation in generations for stage in generation)
    if needs_device and trainer.accelerator != "cpu" and has_exclusive_gpus():
        return None
    resources = get_resources(trainer, needs_device=needs_device)
    if is_auto and resources.device_type not in _MIN_SEQUENTIAL_SECONDS:
        return None
    groups: list[StageGroup] = []
    for generation in generations:
        stages_by_key = defaultdict(list)
        for stage in generation:
            stages_by_key[_get_concurrency_key(stage, trainer, resources)].append(stage)
        for stages in stages_by_key.values():
            groups += _assign_workers(stages, trainer, resources)
    if has_workers:
        return groups
    concurrent_stages = [stage for group in groups if group.worker_count > 1 for stage in group.stages]
    if not concurrent_stages:
        return None
    seconds = (_estimate_seconds(stage, resources) for stage in concurrent_stages)
    return None if is_auto and sum(seconds) < _MIN_SEQUENTIAL_SECONDS[resources.device_type] else groups


def _merge_groups(groups: list[StageGroup]) -> list[StageGroup]:
    """Merge consecutive `groups` with equal limits, so that workers do not idle at the end of each."""
    merged_groups = groups[:1]
    for group in groups[1:]:
        previous_group = merged_groups[-1]
        if group.worker_count > 1 and replace(previous_group, stages=group.stages) == group:
            merged_groups[-1] = replace(previous_group, stages=[*previous_group.stages, *group.stages])
        else:
            merged_groups.append(group)
    return merged_groups


def _get_concurrency_key(stage: Stage, trainer: TrainerConfig, resources: Resources) -> Hashable:
    """Return a value that is equal for the stages of one generation that may run concurrently."""
    # A stage with max_time would complete fewer updates with a fraction of the hardware.
    if uses_ddp(stage, trainer) or getattr(stage.training_settings, "max_time", None):
        return stage.key
    if trainer.parallel_stages != "auto":
        return stage.resource == "cpu"
    if stage.resource == "cpu" or stage.base_model is None or _get_model_size(stage) is None:
        return stage.key  # there is no estimate of its memory
    if resources.gpu_count:
        return stage.resource
    # A long stage that ran concurrently with a short one would keep its low thread count afterwards.
    return stage.kind, stage.size_description, stage.base_model.identity


def _assign_workers(
    stages: list[Stage], trainer: TrainerConfig, resources: Resources
) -> Iterator[StageGroup]:
    """Yield the independent `stages` as groups, each with its worker count and per-worker limits."""
    if uses_ddp(stages[0], trainer):
        yield StageGroup(stages)
        return
    gpu_count = resources.gpu_count if stages[0].resource != "cpu" else 0
    if len(stages) == 1:  # on a worker too, so that the command's process never imports transformers
        worker_count = 1
    elif isinstance(trainer.parallel_stages, int):
        worker_count = trainer.parallel_stages
    elif gpu_count:
        worker_count = _count_gpu_workers(stages, trainer, resources)
    else:
        worker_count = _count_cpu_workers(stages, trainer, resources)
        # The last stages would leave cores idle, so they form a group with more threads each.
        if remainder := len(stages) % worker_count:
            yield from _assign_workers(stages[:-remainder], trainer, resources)
            yield from _assign_workers(stages[-remainder:], trainer, resources)
            return
    worker_count = min(worker_count, len(stages))
    group = StageGroup(stages, worker_count, max(1, resources.thread_count // worker_count), gpu_count)
    if gpu_count and worker_count > gpu_count:
        bytes_per_worker = resources.gpu_memory_bytes // math.ceil(worker_count / gpu_count)
        group = replace(group, gpu_memory_bytes=max(bytes_per_worker - _PROCESS_BYTES, bytes_per_worker // 2))
    yield group


def _count_cpu_workers(stages: list[Stage], trainer: TrainerConfig, resources: Resources) -> int:
    """Return the largest worker count that fits in RAM and leaves few cores idle."""
    worker_bytes = _CPU_MEMORY_HEADROOM * _estimate_device_bytes(stages, trainer, is_gpu=False)
    thread_count = resources.thread_count
    max_worker_count = min(
        len(stages), thread_count, _count_workers_that_fit(worker_bytes, resources.memory_bytes)
    )
    return max(
        worker_count
        for worker_count in range(1, max_worker_count + 1)
        if thread_count // worker_count * worker_count >= _MIN_CPU_UTILIZATION * thread_count
    )


def _count_gpu_workers(stages: list[Stage], trainer: TrainerConfig, resources: Resources) -> int:
    """Return the largest worker count that the GPUs' memory, the CPUs and the RAM allow."""
    trainer = replace(
        trainer, micro_batch_tokens=max(trainer.micro_batch_tokens or 0, _GPU_ACTIVATION_TOKENS)
    )
    device_bytes = _estimate_device_bytes(stages, trainer, is_gpu=True)
    workers_per_gpu = min(
        _MAX_WORKERS_PER_GPU, _count_workers_that_fit(device_bytes, resources.gpu_memory_bytes)
    )
    return min(
        workers_per_gpu * resources.gpu_count,
        max(resources.cpu_count // _CPUS_PER_GPU_WORKER, min(resources.cpu_count, resources.gpu_count)),
        _count_workers_that_fit(_estimate_host_bytes(stages), resources.memory_bytes),
    )


def estimate_host_resources(stages: list[Stage], trainer: TrainerConfig, gpu_count: int) -> tuple[int, float]:
    """Return the CPU count and the bytes of RAM with which `stages` fill `gpu_count` GPUs with workers.

    Both are 0 if no two of them can train concurrently.
    """
    training_stages = max(
        (_list_small_training_stages(generation, trainer) for generation in list_generations(stages)),
        key=len,
        default=[],
    )
    max_worker_count = (
        trainer.parallel_stages
        if isinstance(trainer.parallel_stages, int)
        else _MAX_WORKERS_PER_GPU * gpu_count
    )
    if (worker_count := min(len(training_stages), max_worker_count)) < 2:
        return 0, 0
    worker_bytes = _estimate_host_bytes(training_stages) / _USABLE_MEMORY_FRACTION
    return _CPUS_PER_GPU_WORKER * worker_count, worker_count * worker_bytes + 2 * _PROCESS_BYTES


def _list_small_training_stages(stages: list[Stage], trainer: TrainerConfig) -> list[Stage]:
    return [stage for stage in stages if stage.resource == "ranks" and not uses_ddp(stage, trainer)]


def _estimate_host_bytes(stages: list[Stage]) -> int:
    """Estimate a GPU worker's RAM: CUDA's libraries, and two copies of the weights to load or save."""
    return 2 * _PROCESS_BYTES + 2 * max(map(_estimate_weight_bytes, stages))


def _count_workers_that_fit(worker_bytes: float, free_bytes: int) -> int:
    return max(1, int(_USABLE_MEMORY_FRACTION * free_bytes / worker_bytes))


def _get_model_size(stage: Stage) -> ModelSize | None:
    return read_model_size(stage.base_model) if isinstance(stage.base_model, PretrainedModel) else None


def _estimate_weight_bytes(stage: Stage) -> int:
    model_size = _get_model_size(stage)
    return 4 * (model_size.embedding_parameters + model_size.layer_parameters) if model_size else 0


def _estimate_device_bytes(stages: list[Stage], trainer: TrainerConfig, *, is_gpu: bool) -> float:
    """Estimate the memory of the largest of `stages`, with three copies of the weights for prediction."""
    return max(
        estimate.total_bytes
        if (estimate := estimate_memory(stage, trainer, is_gpu=is_gpu))
        else 2 * _PROCESS_BYTES + 3 * _estimate_weight_bytes(stage)
        for stage in stages
    )


def _estimate_seconds(stage: Stage, resources: Resources) -> float:
    """Estimate the training time of `stage` when it runs alone, to an order of magnitude."""
    if (workload := estimate_workload(stage)) is None or (model_size := _get_model_size(stage)) is None:
        return 0
    flops = _FLOPS_PER_GPU if resources.gpu_count else _FLOPS_PER_CORE * resources.thread_count
    arithmetic_seconds = 6 * model_size.layer_parameters * workload.token_count / flops
    return _STAGE_OVERHEAD_SECONDS + _UPDATE_OVERHEAD_SECONDS * workload.update_count + arithmetic_seconds
