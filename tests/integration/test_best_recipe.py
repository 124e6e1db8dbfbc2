"""Debug runs of the recipe `best` on 32 labelled rows, with neither a dev nor a test file."""

from pathlib import Path

import pytest

import lit_adapt
from tests.support.factories import TOPIC_WORDS, make_rows, save_model, write_jsonl

OVERRIDES = [
    "model=other",
    "task.train=train.jsonl",
    "task.unlabelled=unlabelled.jsonl",
    "trainer.accelerator=cpu",
    "debug=true",
]


def write_table(name, row_count, seed):
    """Write rows with a second text column, and a target column for each task type."""
    rows = [
        row
        | {
            "second": " ".join(reversed(row["text"].split())),
            "value": list(TOPIC_WORDS).index(row["label"]) + index / 100,
            "labels": [row["label"]],
        }
        for index, row in enumerate(make_rows(row_count, seed))
    ]
    write_jsonl(Path(name), rows)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("roberta", ["task.text=[text,second]", "task.folds=4"]),
        ("roberta", ["task.type=multilabel", "task.label=labels"]),
        ("gpt2", ["task.type=regression", "task.label=value"]),
    ],
    ids=["pairs with folds", "multilabel", "regression with a decoder"],
)
def test_both_arms_are_swept_and_scored(project_directory, family, overrides):
    save_model("other", family)
    write_table("train.jsonl", 32, 1)
    write_table("unlabelled.jsonl", 30, 7)
    results = lit_adapt.train("best", [*OVERRIDES, *overrides])
    assert results["failures"] == []
    assert list(results["arms"]) == ["base", "self_train"]
    for arm in results["arms"].values():
        assert arm["sweep"]["selected"]
        assert len(arm["scores"]) == 1
