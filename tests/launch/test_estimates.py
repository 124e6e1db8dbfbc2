"""Time estimates of stages. The measured rates are replaced, so that no result depends on a clock."""

import math
import re

import numpy as np
import pytest

from lit_adapt.config.loader import load_config
from lit_adapt.launch.estimates import estimate_seconds
from lit_adapt.pipeline.graph import make_plan
from tests.support.span_factories import make_entity_rows, write_splits

DEV_ROW_COUNT = 30
TEST_ROW_COUNT = 60


class ConstantProfiler:
    """A `ThroughputProfiler` for which an update takes 60 seconds, and inference 1 second per example."""

    load_seconds = 0
    max_length = 64
    objective = "masked"

    def __init__(self, model_directory, trainer):
        pass

    def measure_tokenization(self, texts):
        return np.full(len(texts), 10), 0

    def estimate_update_seconds(self, example_count, length, target_fraction=0):
        return 60

    def estimate_inference_seconds(self, example_count, length):
        return example_count


@pytest.fixture
def constant_profiler(monkeypatch):
    monkeypatch.setattr("lit_adapt.training.throughput.ThroughputProfiler", ConstantProfiler)


def estimate_by_stage_name(*overrides):
    plan = make_plan(load_config(None, overrides), download=False)
    seconds_by_key = estimate_seconds(plan)
    return {stage.name: seconds_by_key.get(stage.key) for stage in plan.stages}


def test_an_estimate_counts_updates_validation_and_scoring(base_overrides, constant_profiler):
    seconds = estimate_by_stage_name(
        *base_overrides, "arms=[base,tfidf]", "steps.finetune={max_steps: 100, validate_every: 25}"
    )
    assert seconds["finetune/seed-0"] == 100 * 60 + 4 * DEV_ROW_COUNT
    assert seconds["evaluate finetune/seed-0"] == TEST_ROW_COUNT + DEV_ROW_COUNT  # calibration predicts dev
    assert seconds["tfidf"] is None
    seconds = estimate_by_stage_name(*base_overrides, "arms=[base]", "steps.finetune.max_time=100s")
    assert seconds["finetune/seed-0"] == 100 + DEV_ROW_COUNT


def test_submit_requests_the_estimated_time_up_to_slurm_time(base_overrides, run_cli, constant_profiler):
    overrides = ["arms=[base,dapt]", "steps.dapt.max_steps=1000", "steps.finetune.max_steps=30"]
    stdout = run_cli("submit", *base_overrides, *overrides, "--dry-run", "--estimate")[1]
    time_limits = dict(re.findall(r"# JOB\d+: (.*)\nsbatch .*--time=(\S+)", stdout))
    seconds = 30 * 60 + 2 * DEV_ROW_COUNT + TEST_ROW_COUNT
    assert time_limits["finetune/seed-0 and 1 more"] == str(math.ceil((2 * seconds + 300) / 60) + 10)
    assert time_limits["tokenize dapt and 3 more"] == time_limits["report"] == "04:00:00"


@pytest.mark.parametrize(
    "overrides",
    [["arms=[dapt+tapt,knn,frozen,pet,self_train]", "task.shots=4"], ["task.type=ner", "arms=[base,mrc]"]],
)
def test_plan_measures_every_stage_that_trains_a_transformer(base_overrides, run_cli, overrides):
    if "task.type=ner" in overrides:
        write_splits(make_entity_rows)
    exit_status, stdout, stderr = run_cli("plan", *base_overrides, *overrides, "--estimate")
    assert exit_status == 0, stderr
    training_lines = [
        line for line in stdout.splitlines() if "batch" in line and not re.search("vampire|frozen", line)
    ]
    assert len(training_lines) >= 2
    assert [line for line in training_lines if "to run, about" not in line] == []


def test_only_a_stage_that_uses_ddp_is_divided_by_the_devices(base_overrides, constant_profiler):
    overrides = [*base_overrides, "arms=[base]", "trainer.devices=4"]
    assert estimate_by_stage_name(*overrides)["finetune/seed-0"] == 3 * 60 + DEV_ROW_COUNT
    ddp_seconds = estimate_by_stage_name(*overrides, "trainer.strategy=ddp")
    assert ddp_seconds["finetune/seed-0"] == 3 * 60 + DEV_ROW_COUNT / 4
