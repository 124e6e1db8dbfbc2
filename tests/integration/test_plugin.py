"""`examples/plugin`, installed by pip and used through the command line."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.conftest import ROOT
from tests.launch.test_slurm import needs_slurm
from tests.support.factories import make_model, read_jsonl

OVERRIDES = [
    "arms=[longest+embedding_bag]",
    "task.metric=accuracy",
    "steps.longest={max_steps: 2, fraction: 0.1}",
    "steps.embedding_bag={max_steps: 40, lr: 0.05}",
]


@pytest.fixture(scope="module")
def plugin_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(ROOT / "examples" / "plugin", directory / "source")  # pip builds in the source
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", directory / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return directory / "site"


@pytest.fixture
def run_with_plugin(plugin_directory, project_directory):
    make_model("roberta").save_pretrained("model")  # without dropout, which differs between ranks
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{plugin_directory}", "OMP_NUM_THREADS": "1"}

    def run_command(*arguments):
        command = [sys.executable, "-m", "lit_adapt", *arguments]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_command


def read_results(run_directory):
    return json.loads(Path(run_directory, "results.json").read_text())


def test_the_step_and_the_learner_give_the_same_model_on_one_rank_and_on_two(
    run_with_plugin, base_overrides, run_cli
):
    run_with_plugin("train", *base_overrides, *OVERRIDES)
    results = read_results("run")
    arm = results["arms"]["longest+embedding_bag"]
    assert arm["mean"] > 0.9
    (example_count,) = (stage["examples"] for stage in results["stages"] if stage["name"] == "longest")
    assert 0 < example_count <= 9  # a tenth of the 90 texts, less those that overlap evaluation text

    run_with_plugin("predict", arm["model"], "test.jsonl", "-o", "predicted.jsonl")
    actual, expected = (
        [row["prediction"] for row in read_jsonl(path)] for path in ("predicted.jsonl", arm["predictions"][0])
    )
    assert actual == expected
    exit_status, _, stderr = run_cli("predict", arm["model"], "test.jsonl")  # this process has no plugin
    assert exit_status == 2
    assert "install the plugin" in stderr

    ddp_overrides = ["trainer.devices=2", "trainer.strategy=ddp", "run_dir=ddp", "cache_dir=ddp-cache"]
    run_with_plugin("train", *base_overrides, *OVERRIDES, *ddp_overrides)
    models = (arm["model"], read_results("ddp")["arms"]["longest+embedding_bag"]["model"])
    weights = (load_file(Path(model, "embedding_bag.safetensors")) for model in models)
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)


@needs_slurm
def test_the_step_and_the_learner_run_through_submit(run_with_plugin, base_overrides):
    assert ": job " in run_with_plugin("submit", *base_overrides, *OVERRIDES, "--wait")
    assert read_results("run")["arms"]["longest+embedding_bag"]["mean"] > 0.9
