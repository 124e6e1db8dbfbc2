"""Complete runs on data in memory, and on a task that has no labelled file."""

import json
from pathlib import Path

import numpy as np
import pytest

import lit_adapt
from lit_adapt import UserError
from lit_adapt.config.loader import load_config
from lit_adapt.pipeline.graph import make_plan
from tests.support.factories import make_rows, read_jsonl

datasets = pytest.importorskip("datasets")
pandas = pytest.importorskip("pandas")

LABELS = ["food", "space", "sport"]
UNLABELLED_TASK = {
    "model": "model",
    "task.labels": LABELS,
    "task.unlabelled": "domain.txt",
    "seeds": [0],
    "run_dir": "run",
    "trainer": {"accelerator": "cpu", "parallel_stages": 1},
}


@pytest.fixture
def in_memory_overrides(base_overrides):
    """Return `base_overrides` as a dictionary, with data in memory instead of each file."""
    overrides = {key: value for key, _, value in (override.partition("=") for override in base_overrides)}
    return overrides | {
        "seeds": np.arange(1),
        "task.train": pandas.DataFrame(read_jsonl("train.jsonl")),
        "task.dev": read_jsonl("dev.jsonl"),
        "task.test": datasets.Dataset.from_list(read_jsonl("test.jsonl")).class_encode_column("label"),
        "domain.files": Path("domain.txt").read_text().splitlines(),
    }


def test_data_in_memory_reuses_the_stages_of_its_files(base_overrides, in_memory_overrides, run_cli):
    expected = lit_adapt.train([*base_overrides, "arms=[tfidf,dapt]"])
    actual = lit_adapt.train(in_memory_overrides | {"arms": ["tfidf", "dapt"]})
    assert all(stage["reused"] for stage in actual["stages"])
    assert actual["arms"] == expected["arms"]

    predictor = lit_adapt.load("run/models/tfidf")
    rows = read_jsonl("test.jsonl")
    expected_labels = [row["prediction"] for row in read_jsonl(actual["arms"]["tfidf"]["predictions"][0])]
    dataset = in_memory_overrides["task.test"]
    for data in (rows, pandas.DataFrame(rows), dataset):
        assert predictor.predict(data) == expected_labels
    dataset.save_to_disk("saved")
    status, stdout, _ = run_cli("predict", "run/models/tfidf", "saved")
    assert status == 0
    predicted_rows = list(map(json.loads, stdout.splitlines()))
    assert [row["prediction"] for row in predicted_rows] == expected_labels
    assert [row["label"] for row in predicted_rows] == [row["label"] for row in rows]


def test_ranks_and_saved_settings_read_data_in_memory(in_memory_overrides):
    overrides = {"arms": ["base"], "trainer.devices": np.int64(2), "trainer.strategy": "ddp"}
    results = lit_adapt.train(in_memory_overrides | overrides)
    assert not results["failures"]
    # A submitted job plans from the saved settings too.
    plan = make_plan(load_config("run/config.yaml"), download=False)
    assert plan.stages
    assert not plan.list_unfinished_stages()


def test_labels_and_unlabelled_text_give_models_and_no_scores(project_directory):
    steps = {
        "pet": {
            "patterns": ["{mask} {text}"],
            "verbalizer": dict(zip(LABELS, ["soup", "moon", "goal"], strict=True)),
        },
        "ipet": {
            "generations": 1,
            "repetitions": 2,
            "unlabelled": 20,
            "max_steps": 1,
            "student.max_steps": 1,
        },
        "self_train": {"teacher_labels": pandas.DataFrame(make_rows(30, 5)), "max_steps": 2},
    }
    arms = ["zero_shot", "ipet", "self_train"]
    results = lit_adapt.train(UNLABELLED_TASK | {"arms": arms, "steps": steps})
    assert not results["failures"]
    assert "Nothing was scored" in Path("run/report.md").read_text()
    for arm in arms:
        assert "mean" not in results["arms"][arm]
        predictor = lit_adapt.load(f"run/models/{arm}")
        assert predictor.labels == LABELS
        assert predictor.predict_proba(["moon orbit"]).shape == (1, 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"arms": ["base"]}, "finetune needs labelled rows"),
        ({"task.labels": ["food"]}, "at least two labels"),
        ({"task.shots": 4}, "0 without task.train"),
        ({"task.more_tests.other": "test.jsonl"}, "Set task.test"),
    ],
)
def test_settings_that_need_a_labelled_file_are_rejected(project_directory, overrides, message):
    with pytest.raises(UserError, match=message):
        lit_adapt.train(UNLABELLED_TASK | overrides)
