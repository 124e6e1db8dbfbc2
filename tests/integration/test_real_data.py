"""Public data sets, against the counts that their sources give."""

import json

import lit_adapt


def test_inspect_finds_the_known_overlap_in_acl_arc(public_data_directory, run_cli):
    split_overrides = [
        f"task.{name}={public_data_directory}/tasks/acl_arc/{name}.jsonl" for name in ("train", "dev", "test")
    ]
    splits_by_name = json.loads(run_cli("inspect", *split_overrides, "--json")[1])
    assert [splits_by_name[name]["rows"] for name in ("train", "dev", "test")] == [1688, 114, 139]
    assert splits_by_name["test"]["also_in"]["train"] == 52


def test_the_baseline_classifies_text_without_spaces(public_data_directory, project_directory):
    split_overrides = [
        f"task.{name}={public_data_directory}/tasks/tnews_zh/{name}.jsonl" for name in ("train", "dev")
    ]
    results = lit_adapt.train(
        None, [*split_overrides, "arms=[tfidf]", "task.metric=accuracy", "steps.tfidf.c=10"]
    )
    assert results["arms"]["tfidf"]["mean"] > 3 / 15  # three times chance
