"""Which stages run concurrently, on how many workers, and which use DDP. No stage runs here."""

import io
import os
import pickle
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import RobertaConfig

from lit_adapt.config.loader import load_config
from lit_adapt.launch import groups, local, memory_estimates, resources
from lit_adapt.launch.resources import Resources
from lit_adapt.launch.workload import uses_ddp
from lit_adapt.pipeline.graph import make_plan
from lit_adapt.progress import OutputRelay
from tests.integration.test_resume import PET_OVERRIDES
from tests.support.factories import make_texts

GIB = 2**30
ROBERTA_BASE_PARAMETERS = 125_000_000
COMPARISON_OVERRIDES = ["arms=[base,tapt]", "seeds=[0,1,2]", "trainer.parallel_stages=auto"]
LONG_TRAINING_OVERRIDES = ["steps.finetune.max_steps=1000"]
H100 = Resources(16, 16, 128 * GIB, "cuda", 1, 78 * GIB)


def plan_comparison(base_overrides, *overrides):
    return make_plan(load_config(None, [*base_overrides, *COMPARISON_OVERRIDES, *overrides]), download=False)


@pytest.fixture
def group_for_machine(monkeypatch):
    """Return a function that groups a plan for a machine, as if its model had roberta-base's size."""
    model_size = memory_estimates.compute_model_size(RobertaConfig().to_dict())
    for module in (groups, memory_estimates):
        monkeypatch.setattr(module, "read_model_size", lambda _: model_size)

    def group_plan(plan, machine):
        monkeypatch.setattr(local._state, "get_resources", cache(lambda *_, **__: machine))
        return groups.group_stages(plan.stages, plan.config.trainer, get_resources=local._state.get_resources)

    return group_plan


def describe_finetuning(stage_groups):
    """Return the fine-tuning stage count, worker count and thread count of each group with such stages."""
    return [
        (sum(stage.kind == "finetune" for stage in group.stages), group.worker_count, group.thread_count)
        for group in stage_groups
        if group.stages[0].kind == "finetune"
    ]


@pytest.mark.parametrize(
    ("overrides", "machine", "expected"),
    [
        ([], Resources(2, 2, 64 * GIB), [(6, 2, 1)]),
        ([], Resources(24, 24, 64 * GIB), [(6, 6, 4)]),
        ([], Resources(24, 24, 14 * GIB), [(6, 2, 12)]),
        ([], Resources(24, 24, 6 * GIB), [(1, 1, None)] * 6),
        ([], Resources(24, 1, 64 * GIB), [(1, 1, None)] * 6),  # OMP_NUM_THREADS=1
        (["arms=[base]"], Resources(2, 2, 64 * GIB), [(2, 2, 1), (1, 1, 2)]),
        (["steps.finetune.max_time=1h"], Resources(2, 2, 64 * GIB), [(1, 1, None)] * 6),
        (["trainer.parallel_stages=3"], Resources(2, 2, GIB), [(6, 3, 1)]),
        ([], H100, [(6, 6, 2)]),
        ([], replace(H100, cpu_count=4, thread_count=4), [(6, 2, 2)]),
        (["trainer.devices=4"], replace(H100, gpu_count=4, gpu_memory_bytes=15 * GIB), [(6, 4, 4)]),
        (["trainer.devices=4", "trainer.strategy=ddp"], replace(H100, gpu_count=4), [(1, 1, None)] * 6),
    ],
)
def test_seed_stages_are_grouped_by_available_resources(
    base_overrides, group_for_machine, overrides, machine, expected
):
    stage_groups = group_for_machine(
        plan_comparison(base_overrides, *LONG_TRAINING_OVERRIDES, *overrides), machine
    )
    assert [description[:2] for description in describe_finetuning(stage_groups)] == [
        description[:2] for description in expected
    ]
    assert all(group.worker_count == 1 for group in stage_groups if group.stages[0].kind == "adapt")
    if expected[0][1] > 1:
        assert describe_finetuning(stage_groups) == expected


def test_groups_keep_the_dependency_order_and_never_oversubscribe(base_overrides, group_for_machine):
    plan = plan_comparison(
        base_overrides, *LONG_TRAINING_OVERRIDES, "arms=[base,tapt,dapt,dapt+tapt,tfidf]", "seeds=[0,1,2,3,4]"
    )

    @settings(suppress_health_check=list(HealthCheck))
    @given(st.integers(1, 200), st.integers(1, 300), st.integers(0, 8), st.integers(4, 140))
    def check_groups(cpu_count, memory_gib, gpu_count, gpu_memory_gib):
        device_type = "cuda" if gpu_count else "cpu"
        machine = Resources(
            cpu_count, cpu_count, memory_gib * GIB, device_type, gpu_count, gpu_memory_gib * GIB
        )
        started_keys = []
        for group in group_for_machine(plan, machine):
            for stage in group.stages:
                assert all(upstream.key in started_keys for upstream in stage.upstream)
                started_keys.append(stage.key)
            if group.worker_count > 1:
                state_bytes = 12 * ROBERTA_BASE_PARAMETERS
                assert group.worker_count * group.thread_count <= cpu_count
                assert gpu_count or group.worker_count * state_bytes < machine.memory_bytes
            if gpu_count and group.worker_count > gpu_count:
                workers_per_gpu = -(-group.worker_count // gpu_count)
                assert state_bytes < group.gpu_memory_bytes < machine.gpu_memory_bytes / workers_per_gpu
        assert sorted(started_keys) == sorted(stage.key for stage in plan.stages)

    check_groups()


def test_short_stages_run_on_workers_only_if_those_have_started(base_overrides):
    plan = plan_comparison(base_overrides)
    arguments = (plan.stages, plan.config.trainer)

    def get_resources(*_, **__):
        return Resources(8, 8, 64 * GIB)

    expected = [groups.StageGroup([stage]) for stage in plan.stages]
    assert groups.group_stages(*arguments, get_resources=get_resources) == expected
    stage_groups = groups.group_stages(*arguments, has_workers=True, get_resources=get_resources)
    assert all(group.thread_count for group in stage_groups)


def test_evaluation_on_a_gpu_does_not_wait_for_all_training(base_overrides, group_for_machine):
    last_group = group_for_machine(plan_comparison(base_overrides, *LONG_TRAINING_OVERRIDES), H100)[-1]
    assert [stage.step for stage in last_group.stages] == ["finetune"] * 6 + ["evaluate"] * 6


@local.reuse_workers()
def test_a_resumed_stage_keeps_its_thread_count_and_a_new_single_stage_gets_all_cores(
    base_overrides, group_for_machine
):
    plan = plan_comparison(base_overrides, *LONG_TRAINING_OVERRIDES)
    first_attempt = group_for_machine(plan, Resources(2, 2, 64 * GIB))
    last_stage = [stage for stage in plan.stages if stage.kind == "finetune"][-1]
    plan = replace(plan, attempted_keys={stage.key for stage in plan.stages if stage is not last_stage})
    assert describe_finetuning(local.list_stage_groups(plan)) == [(1, 1, None)]
    with pytest.raises(KeyboardInterrupt), local._record_pending_stages(plan, first_attempt):
        raise KeyboardInterrupt
    assert describe_finetuning(local.list_stage_groups(plan)) == [(1, 2, 1)]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], []),
        (["steps.dapt.max_steps=12500", "steps.dapt.batch_size=256"], ["dapt"]),
        (["steps.dapt.max_steps=10", "steps.dapt.batch_size=256"], []),
        (["steps.dapt.max_steps=12500", "steps.dapt.batch_size=16"], []),
        (["trainer.strategy=ddp"], ["dapt", "dapt+finetune/seed-0"]),
        (["trainer.num_nodes=2"], ["dapt", "dapt+finetune/seed-0"]),
        (["trainer.strategy=ddp", "trainer.devices=1"], []),
    ],
)
def test_ddp_is_for_large_stages_unless_it_is_forced(base_overrides, overrides, expected):
    Path("domain.txt").write_text("\n".join(" ".join(make_texts(8, seed)) for seed in range(100, 400)))
    plan = plan_comparison(base_overrides, "arms=[dapt]", "seeds=[0]", "trainer.devices=4", *overrides)
    assert [stage.name for stage in plan.stages if uses_ddp(stage, plan.config.trainer)] == expected


def test_a_small_stage_does_not_take_an_exclusive_gpu_from_a_later_ddp_stage(base_overrides, monkeypatch):
    Path("domain.txt").write_text("\n".join(" ".join(make_texts(8, seed)) for seed in range(100, 400)))
    large_dapt_overrides = ["steps.dapt.max_steps=12500", "steps.dapt.batch_size=256"]
    plan = plan_comparison(
        base_overrides,
        "arms=[tapt,dapt]",
        "trainer.devices=4",
        "trainer.accelerator=gpu",
        *large_dapt_overrides,
    )
    resources_in_process = []
    monkeypatch.setattr(local, "has_exclusive_gpus", lambda: True)
    monkeypatch.setattr(groups, "has_exclusive_gpus", lambda: True)
    monkeypatch.setattr(local, "run_distributed", lambda _, stage: resources_in_process.append("none") or {})
    monkeypatch.setattr(
        local, "_execute_in_process", lambda _, stage: resources_in_process.append(stage.resource) or {}
    )
    local.run_plan(plan)
    assert [resource for resource in resources_in_process if resource != "cpu"] == ["none"] * 8 + ["gpu"] * 6


@local.reuse_workers()
def test_memory_that_the_workers_allocate_does_not_change_the_groups(base_overrides, group_for_machine):
    plan = plan_comparison(base_overrides, *LONG_TRAINING_OVERRIDES)
    group_for_machine(plan, Resources(24, 24, 64 * GIB))
    expected = local.list_stage_groups(plan)
    assert group_for_machine(plan, Resources(24, 24, 14 * GIB)) != expected
    assert local.list_stage_groups(plan) == expected


def test_every_stage_can_be_sent_to_a_worker(base_overrides):
    plan = plan_comparison(
        base_overrides, *PET_OVERRIDES, "arms=[knn+pet,dapt,frozen,tfidf,vampire,zero_shot]"
    )
    for stage in plan.stages:
        assert replace(pickle.loads(pickle.dumps(stage))).key == stage.key


@pytest.mark.parametrize("value", ["0", "-1", "many", "1.5", "true"])
def test_an_invalid_stage_count_is_rejected(base_overrides, run_cli, value):
    exit_status, _, error = run_cli("plan", *base_overrides, f"trainer.parallel_stages={value}")
    assert exit_status == 2
    assert "trainer.parallel_stages" in error


@pytest.mark.parametrize(
    ("process_cgroups", "files"),
    [
        (
            "0::/job/step\n",
            {"job/memory.max": GIB, "job/memory.stat": "anon 1000", "job/step/memory.max": "max"},
        ),
        ("4:memory:/job\n", {"memory/memory.limit_in_bytes": GIB, "memory/memory.stat": "total_rss 1000"}),
    ],
)
def test_memory_is_limited_by_an_ancestor_cgroup(tmp_path, monkeypatch, process_cgroups, files):
    for name, content in (files | {"cgroup": process_cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    assert resources.get_available_memory() == GIB - 1000


def test_a_slurm_allocation_limits_cpus_and_memory(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    assert resources.count_cpus() == 3
    assert resources.get_available_memory() < 300 * 2**20


@pytest.mark.parametrize(
    ("visible_devices", "expected"), [(None, ["0", "1", "0"]), ("5, GPU-ab,7", ["5", "GPU-ab", "5"])]
)
def test_each_worker_is_assigned_one_of_the_visible_gpus(
    base_overrides, monkeypatch, visible_devices, expected
):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible_devices} if visible_devices else {})
    monkeypatch.setattr("lit_adapt.launch.workers.Worker", lambda _, environment: environment)
    pool = local.WorkerPool()
    pool.start([groups.StageGroup(plan_comparison(base_overrides).stages, 3, 1, gpu_count=2)])
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in pool.workers] == expected


def test_worker_output_becomes_complete_prefixed_lines(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    with OutputRelay("base/seed-0") as relay:
        for chunk in (b"Resuming \xc3", b"\xa9\n", b"\r10%", b"\r50%\r100%\n"):
            relay.write(chunk)
    assert log.getvalue() == "base/seed-0: Resuming é\nbase/seed-0: 10%\nbase/seed-0: 100%\n"
