"""DDP on several gloo ranks, compared with one process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import lit_adapt
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.data.base import get_rank_shard
from lit_adapt.launch import distributed
from lit_adapt.launch.rank_worker import set_rank_variables
from tests.support.factories import make_model, make_rows, read_jsonl, save_model, write_jsonl
from tests.support.processes import is_alive, wait_until

# 90 rows at batch 89 leave an update of one example, so one rank has no example.
TRAINING_OVERRIDES = ["trainer.strategy=ddp", "arms=[tapt]"]
TRAINING_OVERRIDES += ["steps.tapt.batch_size=89", "steps.tapt.max_steps=4", "steps.tapt.lr=1e-3"]
TRAINING_OVERRIDES += ["steps.finetune.batch_size=89", "steps.finetune.max_steps=4", "steps.finetune.lr=1e-3"]


@pytest.fixture
def ddp_overrides(base_overrides):
    """Settings for a DDP run of a model without dropout."""
    make_model("roberta").save_pretrained("model")
    return [*base_overrides, *TRAINING_OVERRIDES]


def list_training_stages(results):
    return [stage for stage in results["stages"] if "tokens" in stage]


def assert_same_training(results, expected):
    for actual_stage, expected_stage in zip(
        list_training_stages(results), list_training_stages(expected), strict=True
    ):
        weights = (
            load_file(Path(stage["dir"], "model", "model.safetensors"))
            for stage in (actual_stage, expected_stage)
        )
        torch.testing.assert_close(*weights, rtol=0, atol=2e-5)
        for key in ("tokens", "updates", "loss_before", "loss_after", "dev_score"):
            assert actual_stage.get(key, 0) == pytest.approx(expected_stage.get(key, 0), rel=1e-5)
        for actual_validation, expected_validation in zip(
            actual_stage.get("validations", ()), expected_stage.get("validations", ()), strict=True
        ):
            assert actual_validation == pytest.approx(expected_validation, rel=1e-5)


def test_two_ranks_give_the_updates_and_scores_of_one(ddp_overrides):
    for name, seed in (("dev", 2), ("test", 3)):
        write_jsonl(Path(f"{name}.jsonl"), make_rows(101, seed))
    expected = lit_adapt.train(None, [*ddp_overrides, "cache_dir=one", "run_dir=one-run"])
    distributed_overrides = [
        "trainer.devices=2",
        "trainer.micro_batch_tokens=200",
        "trainer.gradient_checkpointing=true",
    ]
    results = lit_adapt.train(None, ddp_overrides + distributed_overrides)
    assert_same_training(results, expected)
    predictions = [read_jsonl(run["arms"]["tapt"]["predictions"][0]) for run in (expected, results)]
    assert len(predictions[1]) == 101
    assert [row["prediction"] for row in predictions[0]] == [row["prediction"] for row in predictions[1]]


def test_two_ranks_give_the_result_of_one_for_generation_and_lora(base_overrides):
    save_model("model", "t5")
    make_model("t5").save_pretrained("model")
    ddp_overrides = [*base_overrides, *TRAINING_OVERRIDES, "task.type=seq2seq", "task.max_target_length=4"]
    ddp_overrides += ["steps.tapt.lr=1e-4", "steps.finetune.lr=1e-4", "steps.finetune.lora_rank=2"]
    expected = lit_adapt.train(None, [*ddp_overrides, "cache_dir=one"])
    assert_same_training(lit_adapt.train(None, [*ddp_overrides, "trainer.devices=2"]), expected)


def test_four_ranks_score_three_rows_as_one_does_on_the_padded_path(ddp_overrides):
    make_model("electra").save_pretrained("model")
    write_jsonl(Path("dev.jsonl"), make_rows(3, 2))
    expected = lit_adapt.train(None, [*ddp_overrides, "arms=[base]", "cache_dir=one"])
    assert_same_training(
        lit_adapt.train(None, [*ddp_overrides, "arms=[base]", "trainer.devices=4"]), expected
    )


def test_two_ranks_train_in_bf16_with_clipping_and_accumulation(project_directory):
    ddp_overrides = [
        "model=model",
        "domain.files=domain.txt",
        "steps.dapt.max_steps=12",
        "steps.dapt.lr=1e-2",
    ]
    trainer_values = [
        "accelerator=cpu",
        "devices=2",
        "strategy=ddp",
        "precision=bf16-mixed",
        "micro_batch_tokens=60",
    ]
    (stage,) = list_training_stages(
        lit_adapt.train(
            None,
            [
                *ddp_overrides,
                "steps.dapt.max_grad_norm=0.1",
                *(f"trainer.{value}" for value in trainer_values),
            ],
        )
    )
    assert stage["loss_after"] < stage["loss_before"] - 0.5


def start_training(ddp_overrides):
    """Start `train` on two ranks, and return its process and the ranks, after the first checkpoint."""
    arguments = [*ddp_overrides, "trainer.devices=2", "trainer.checkpoint_every=5"]
    process = subprocess.Popen(
        [sys.executable, "-m", "lit_adapt", "train", *arguments], stderr=subprocess.DEVNULL
    )
    stage_root = Path("runs/.cache/stages")
    wait_until(lambda: process.poll() is not None or any(stage_root.glob("*/update-*.ckpt")))
    return process, psutil.Process(process.pid).children()


def test_a_signal_to_one_rank_stops_both_and_one_device_resumes(ddp_overrides, run_cli):
    ddp_overrides += [
        "arms=[base]",
        "steps.finetune.max_steps=60",
        "steps.finetune.lr=1e-4",
        "steps.finetune.batch_size=16",
    ]
    expected = lit_adapt.train(None, [*ddp_overrides, "cache_dir=one", "run_dir=one-run"])
    process, ranks = start_training(ddp_overrides)
    ranks[1].terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert "Resuming from update" in run_cli("train", *ddp_overrides)[2]
    assert_same_training(lit_adapt.train(None, ddp_overrides), expected)


def test_ranks_do_not_outlive_a_killed_command(ddp_overrides):
    process, ranks = start_training([*ddp_overrides, "steps.tapt.max_steps=100000"])
    process.kill()
    process.wait()
    assert len(ranks) == 2
    try:
        wait_until(lambda: not any(map(is_alive, ranks)), timeout=20)
    finally:
        for rank in filter(is_alive, ranks):
            rank.kill()


def test_divergence_stops_all_ranks_with_its_reason(ddp_overrides, run_cli):
    exit_status, _, error = run_cli("train", *ddp_overrides, "trainer.devices=2", "steps.tapt.lr=1e30")
    assert exit_status == 1
    assert "Training diverged" in error
    assert "tapt, failed: Training diverged" in run_cli("status", "run")[1]


@given(st.lists(st.integers(1, 512), max_size=50), st.integers(1, 8))
def test_shards_never_overlap_and_differ_by_less_than_one_example(lengths, world_size):
    lengths = np.array(lengths, dtype=np.int32)
    shards = [get_rank_shard(lengths, rank, world_size) for rank in range(world_size)]
    assert sorted(np.concatenate(shards)) == list(range(len(lengths)))
    assert np.ptp([lengths[shard].sum() for shard in shards]) <= lengths.max(initial=0)


@pytest.mark.parametrize(
    ("variables", "setting", "message"),
    [
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4"}, "trainer.devices=2", "--ntasks-per-node=2"),
        (
            {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "2", "SLURM_JOB_NUM_NODES": "2"},
            "trainer.devices=2",
            "--nodes=1",
        ),
        ({"SLURM_JOB_ID": "1", "SLURM_STEP_NUM_TASKS": "2"}, "trainer.devices=2", "without srun"),
        ({}, "trainer.num_nodes=2", "needs a SLURM job"),
    ],
)
def test_an_allocation_that_does_not_fit_is_rejected(
    base_overrides, run_cli, monkeypatch, variables, setting, message
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    exit_status, _, error = run_cli("train", *base_overrides, setting)
    assert exit_status == 2
    assert message in error


def test_an_interactive_allocation_of_one_task_is_accepted(base_overrides, run_cli, monkeypatch):
    for name in ("JOB_ID", "NTASKS", "JOB_NUM_NODES", "STEP_NUM_TASKS"):
        monkeypatch.setenv(f"SLURM_{name}", "1")
    assert run_cli("train", *base_overrides, "arms=[base]")[0] == 0


@pytest.fixture
def launch_in_job(monkeypatch):
    """Return a function that gives the srun command and environment for two nodes with two tasks each."""
    monkeypatch.setattr(distributed, "get_first_node", lambda: "node1")
    monkeypatch.setattr(distributed.subprocess, "Popen", lambda command, *, env, **_: (command, env))

    def start_ranks(**variables):
        job = {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "2", "SLURM_NTASKS_PER_NODE": "2"}
        monkeypatch.setattr(os, "environ", job | variables)
        trainer = TrainerConfig(devices=2, num_nodes=2)
        distributed.check_allocation(trainer)
        (launch_arguments,) = distributed._start_ranks(trainer, ["rank"])
        return launch_arguments

    return start_ranks


def test_a_job_without_slurm_ntasks_starts_every_rank(launch_in_job):
    command, environment = launch_in_job()
    assert {"srun", "--nodes=2", "--ntasks=4", "--ntasks-per-node=2"} <= set(command)
    assert environment["MASTER_ADDR"] == "node1"


def test_the_users_master_address_and_port_take_precedence(launch_in_job):
    _, environment = launch_in_job(MASTER_ADDR="node1-ib", MASTER_PORT="29999")
    assert (environment["MASTER_ADDR"], environment["MASTER_PORT"]) == ("node1-ib", "29999")


def test_ranks_are_not_bound_to_one_gpu_each(launch_in_job):
    assert "--gpu-bind=none" in launch_in_job(SLURM_GPUS_PER_TASK="1")[0]


@pytest.mark.parametrize(
    ("visible_devices", "expected"), [("0,1", (2, 2, "1", "1")), ("0", (1, 4, "3", "0"))]
)
def test_a_rank_with_one_visible_gpu_uses_it(monkeypatch, visible_devices, expected):
    environment = {"SLURM_NODEID": "1", "SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": visible_devices}
    monkeypatch.setattr(os, "environ", environment)
    trainer = set_rank_variables(TrainerConfig(devices=2, num_nodes=2), None)
    assert (
        trainer.devices,
        trainer.num_nodes,
        environment["NODE_RANK"],
        environment["LOCAL_RANK"],
    ) == expected
    assert environment["RANK"] == "3"
