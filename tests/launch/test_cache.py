"""Which stages a change of settings or inputs invalidates, and which are reused."""

import json
import os
import shutil
from pathlib import Path

import pytest

import lit_adapt
from lit_adapt.config.loader import load_config
from lit_adapt.data.token_store import TokenStore
from lit_adapt.launch.local import run_plan
from lit_adapt.pipeline import file_cache
from lit_adapt.pipeline.graph import make_plan
from tests.support.factories import make_rows, make_texts, make_tokenizer, read_jsonl, save_model, write_jsonl

ARMS = "arms=[base,dapt,tapt]"
LEARNER_STAGES = {"finetune/seed-0", "dapt+finetune/seed-0", "tapt+finetune/seed-0"}
DAPT_STAGES = {"dapt", "dapt+finetune/seed-0"}
TAPT_STAGES = {"tapt", "tapt+finetune/seed-0"}


def get_training_keys(overrides):
    """Return the keys of the training stages for `overrides`, by name."""
    stages = make_plan(load_config(None, overrides), download=False).stages
    return {stage.name: stage.key for stage in stages if stage.kind in ("adapt", "finetune")}


def get_changed_names(previous_keys, current_keys):
    return {name for name, key in current_keys.items() if previous_keys.get(name) != key}


def get_executed_names(results):
    return {stage["name"] for stage in results["stages"] if not stage["reused"]}


def edit_first_row(path, **changes):
    rows = read_jsonl(path)
    write_jsonl(Path(path), [rows[0] | changes, *rows[1:]])


def test_a_run_executes_only_the_invalidated_stages(base_overrides):
    overrides = [*base_overrides, ARMS]
    first_results = lit_adapt.train(None, overrides)
    assert get_executed_names(first_results) >= LEARNER_STAGES | DAPT_STAGES | TAPT_STAGES

    second_results = lit_adapt.train(None, overrides)
    assert get_executed_names(second_results) == set()
    assert second_results["arms"] == first_results["arms"]
    assert get_executed_names(lit_adapt.train("run/config.yaml")) == set()

    evaluations = {f"evaluate {name}" for name in LEARNER_STAGES}
    assert (
        get_executed_names(lit_adapt.train(None, [*overrides, "steps.finetune.lr=1e-3"]))
        == LEARNER_STAGES | evaluations
    )

    edit_first_row("test.jsonl", text="a new comet")
    assert get_executed_names(lit_adapt.train(None, overrides)) == evaluations

    write_jsonl(Path("other.jsonl"), make_rows(60, 9))
    second_task_overrides = [
        "task.train=other.jsonl",
        "task.dev=null",
        "task.test=null",
        "arms=[dapt]",
        "run_dir=second",
    ]
    assert get_executed_names(lit_adapt.train(None, overrides + second_task_overrides)) == {
        "dapt+finetune/seed-0",
        "evaluate dapt+finetune/seed-0",
    }


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("steps.dapt.mask_rate=0.3", DAPT_STAGES),
        ("steps.tapt.max_length=16", TAPT_STAGES),
        ("task.metric=accuracy", LEARNER_STAGES),
        ("trainer.precision=bf16-mixed", LEARNER_STAGES | DAPT_STAGES | TAPT_STAGES),
        ("seeds=[5]", {name.replace("0", "5") for name in LEARNER_STAGES}),
        ("steps.finetune.weight_decay=0.1", set()),  # the default value
        ("trainer.accelerator=auto", set()),
        ("trainer.micro_batch_tokens=64", set()),
        ("run_dir=elsewhere", set()),
    ],
)
def test_a_setting_changes_only_the_keys_that_depend_on_it(base_overrides, setting, expected):
    assert (
        get_changed_names(
            get_training_keys([*base_overrides, ARMS]), get_training_keys([*base_overrides, ARMS, setting])
        )
        == expected
    )


def edit_keeping_size_and_mtime(path):
    file_stat = os.stat(path)
    Path(path).write_text(Path(path).read_text().replace("moon", "ball"))
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda: edit_keeping_size_and_mtime("domain.txt"), DAPT_STAGES),
        (lambda: edit_first_row("train.jsonl", text="salt"), LEARNER_STAGES | TAPT_STAGES),
        (lambda: edit_first_row("train.jsonl", label="space"), LEARNER_STAGES),
        (lambda: edit_first_row("dev.jsonl", label="space"), LEARNER_STAGES),
        (lambda: edit_first_row("test.jsonl", text="salt"), set()),
        (lambda: edit_first_row("test.jsonl", text=make_texts(200, 4)[7]), DAPT_STAGES),
        (lambda: edit_first_row("train.jsonl", note="an unread column"), set()),
        (
            lambda: make_tokenizer("unigram").save_pretrained("model"),
            LEARNER_STAGES | DAPT_STAGES | TAPT_STAGES,
        ),
        (lambda: save_model("model", "roberta", seed=1), LEARNER_STAGES | DAPT_STAGES | TAPT_STAGES),
        (lambda: os.utime("domain.txt"), set()),
    ],
)
def test_an_edit_changes_only_the_keys_that_depend_on_it(base_overrides, edit, expected):
    previous_keys = get_training_keys([*base_overrides, ARMS])
    edit()
    assert get_changed_names(previous_keys, get_training_keys([*base_overrides, ARMS])) == expected


def test_keys_do_not_depend_on_paths(base_overrides):
    previous_keys = get_training_keys([*base_overrides, ARMS])
    for source, destination in (
        ("model", "moved"),
        ("domain.txt", "moved.txt"),
        ("train.jsonl", "moved.jsonl"),
    ):
        shutil.move(source, destination)
    assert (
        get_training_keys(
            [
                *base_overrides,
                ARMS,
                "model=moved",
                "domain.files=moved.txt",
                "task.train=moved.jsonl",
                "cache_dir=c",
            ]
        )
        == previous_keys
    )


def test_an_unchanged_corpus_is_read_once_per_task(base_overrides, monkeypatch):
    edit_first_row("test.jsonl", text=make_texts(200, 4)[7])
    get_training_keys([*base_overrides, ARMS])
    monkeypatch.setattr(file_cache, "read_numbered_texts", lambda *_: pytest.fail("read again"))
    (corpus,) = make_plan(load_config(None, [*base_overrides, ARMS]), download=False).corpora["dapt"]
    assert corpus.contaminated_text_count == 1


def test_arms_share_a_common_prefix_and_adapt_per_seed_only_if_configured(base_overrides):
    overrides = [*base_overrides, "arms=[dapt,dapt+tapt]", "seeds=[0,1]"]
    assert [name for name in get_training_keys(overrides) if "finetune" not in name] == ["dapt", "dapt+tapt"]
    adaptation_names = {
        name for name in get_training_keys([*overrides, "steps.tapt.per_seed=true"]) if "finetune" not in name
    }
    assert adaptation_names == {"dapt", "dapt+tapt/seed-0", "dapt+tapt/seed-1"}


def test_a_stage_without_a_manifest_runs_again_with_the_same_weights(base_overrides):
    overrides = [*base_overrides, "arms=[dapt]"]
    stage_directory = next(
        Path(stage["dir"]) for stage in lit_adapt.train(None, overrides)["stages"] if stage["step"] == "dapt"
    )
    weights = (stage_directory / "model" / "model.safetensors").read_bytes()
    (stage_directory / "manifest.json").unlink()
    (stage_directory / "model" / "model.safetensors").write_bytes(weights[:100])
    assert get_executed_names(lit_adapt.train(None, overrides)) == {"dapt"}
    assert (stage_directory / "model" / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    "edit",
    [lambda: edit_keeping_size_and_mtime("domain.txt"), lambda: save_model("model", "roberta", seed=1)],
)
def test_an_input_that_changes_after_planning_is_not_cached_under_its_old_key(base_overrides, edit):
    plan = make_plan(load_config(None, [*base_overrides, "arms=[dapt]"]), download=False)
    edit()
    with pytest.raises(lit_adapt.UserError, match="changed during the run"):
        run_plan(plan)
    assert [plan.store.read_summary(stage) for stage in plan.stages] == [None] * 4


def test_a_newer_stored_format_is_rejected(base_overrides):
    overrides = [*base_overrides, "arms=[tfidf]"]
    manifest_path = Path(lit_adapt.train(None, overrides)["stages"][0]["dir"], "manifest.json")
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"format": 99}))
    with pytest.raises(lit_adapt.UserError, match="Upgrade"):
        lit_adapt.train(None, overrides)


def test_evaluation_texts_reach_no_adaptation_corpus_and_labelled_rows_stay(base_overrides):
    leaked_texts = ["comet " * 9, "oven " * 10, "coach " * 11]
    edit_first_row("dev.jsonl", text=leaked_texts[0])
    edit_first_row("test.jsonl", text=leaked_texts[1])
    Path("exclude.csv").write_text(f"id,sentence\n1,{leaked_texts[2]}\n")
    Path("pool.txt").write_text(
        "\n".join([*make_texts(30, 8), *(f"{leaked_text.upper()}!" for leaked_text in leaked_texts)])
    )
    write_jsonl(
        Path("train.jsonl"),
        make_rows(90, 1) + [{"text": leaked_text, "label": "food"} for leaked_text in leaked_texts],
    )
    file_settings = ["domain.files", "task.unlabelled", "steps.not_dapt.files", "steps.transfer.files"]
    overrides = [*(f"{key}=pool.txt" for key in file_settings), "domain.exclude=exclude.csv"]
    results = lit_adapt.train(
        None, [*base_overrides, *overrides, "arms=[dapt,tapt,curated,not_dapt,transfer]"]
    )

    tokenizer = make_tokenizer()
    expected = {"dapt": make_texts(30, 8), "train": make_texts(90, 1)}
    token_stores = {
        stage["name"]: TokenStore(stage["dir"]) for stage in results["stages"] if stage["step"] == "tokenize"
    }
    assert set(token_stores) == {
        f"tokenize {name}" for name in [*expected, "dev"]
    }  # the other steps share these
    for step, texts in expected.items():
        assert [
            row.tolist() for row in map(token_stores[f"tokenize {step}"].__getitem__, range(len(texts)))
        ] == tokenizer(texts)["input_ids"]
        assert len(token_stores[f"tokenize {step}"]) == len(texts)
    removed_counts = {step: corpus["evaluation_texts_removed"] for step, corpus in results["corpora"].items()}
    assert removed_counts == {"dapt": 3, "tapt": 3, "curated": 6, "not_dapt": 3, "transfer": 3}
    assert results["task"]["rows"] == {"train": 93, "dev": 30, "test": 60}
    assert results["task"]["repeats_of_train"] == 1
    rows = read_jsonl(results["arms"]["dapt"]["predictions"][0])
    assert len(rows) == 60
    assert len(results["arms"]["dapt"]["without_repeats"]["scores"]) == 1
    assert "1 of 60 test texts are also in train. Means without them" in Path("run/report.md").read_text()
