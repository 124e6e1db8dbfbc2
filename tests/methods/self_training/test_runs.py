"""End-to-end runs of `self_train` with a tiny model."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

import lit_adapt
from lit_adapt import interrupts
from lit_adapt.methods.classification import stages as classification_stages
from lit_adapt.training.loggers.history import WANDB_ID_FILE
from tests.support.factories import TOPIC_WORDS, make_model, make_rows, read_jsonl, save_model, write_jsonl

pytestmark = pytest.mark.slow

STUDENT_OVERRIDE = (
    "steps.self_train={max_steps: 60, lr: 5e-3, batch_size: 16, final_steps: 2, final_lr_scale: 0.01}"
)


@pytest.fixture
def overrides(base_overrides):
    save_model("model", "modernbert", classifier_pooling="mean")
    return [*base_overrides, "task.unlabelled=domain.txt", "arms=[self_train]", STUDENT_OVERRIDE]


def get_summary(results, name):
    return next(stage for stage in results["stages"] if stage["name"] == name)


def relabel_splits(make_label):
    for name in ("train.jsonl", "dev.jsonl", "test.jsonl"):
        write_jsonl(Path(name), [row | {"label": make_label(row["label"])} for row in read_jsonl(name)])


def test_a_student_learns_from_pseudo_labels_and_exports_a_plain_classifier(overrides, monkeypatch):
    test_rows = read_jsonl("test.jsonl")
    evaluation_texts = {row["text"] for row in test_rows + read_jsonl("dev.jsonl")}
    gold_texts = [row["text"] for row in read_jsonl("train.jsonl")]
    with open("domain.txt", "a") as file:
        file.write("\n".join([*evaluation_texts, *gold_texts]))
    examples = []
    train_classifier = classification_stages.train_classifier

    def record_examples(context, arguments, training_examples, **options):
        if arguments.kind != "finetune":  # the teachers train through the same function
            examples.append(training_examples)
        return train_classifier(context, arguments, training_examples, **options)

    monkeypatch.setattr(classification_stages, "train_classifier", record_examples)
    settings = "steps.self_train={teachers: [finetune, tfidf], teacher_seeds: 2, gold_fraction: 0.5}"
    results = lit_adapt.train(None, [*overrides, settings, "arms=[base,self_train]"])

    student_texts = [text for (text,) in examples[0].rows]
    assert not evaluation_texts & set(student_texts)
    assert get_summary(results, "self_train/seed-0 student")["pseudo_labelled"] == 200
    assert student_texts[200:] == gold_texts * 2
    labels = sorted(TOPIC_WORDS)
    hidden_labels = {row["text"]: labels.index(row["label"]) for row in make_rows(200, 4) + make_rows(90, 1)}
    assert (
        np.mean(examples[0].targets.argmax(axis=1) == [hidden_labels[text] for text in student_texts]) > 0.95
    )
    assert get_summary(results, "self_train/seed-0")["exported"] == "student"
    assert results["arms"]["self_train"]["mean"] > 0.9 > results["arms"]["base"]["mean"]
    ensemble = get_summary(results, "evaluate self_train/seed-0 teachers")
    assert ensemble["teacher_scores"][0] == pytest.approx(results["arms"]["base"]["mean"])
    assert min(ensemble["ensemble_score"], ensemble["ensemble_dev_score"]) > 0.9

    shutil.rmtree("runs/.cache")
    classify = transformers.pipeline("text-classification", model="run/models/self_train")
    predictions = read_jsonl(results["arms"]["self_train"]["predictions"][0])
    actual = [output["label"] for output in classify([row["text"] for row in test_rows])]
    assert actual == [row["prediction"] for row in predictions]


def test_the_teacher_is_exported_if_the_student_is_worse_on_dev(overrides):
    settings = [
        "steps.finetune={max_steps: 50, lr: 5e-3}",
        "steps.self_train={max_steps: 1, lr: 1e-9, teacher_seeds: 1, rounds: 2}",
        "arms=[base,self_train]",
    ]
    results = lit_adapt.train(None, overrides + settings)
    summary = get_summary(results, "self_train/seed-0")
    assert summary["exported"] == "teacher"
    assert summary["dev_score"] == results["arms"]["base"]["dev_scores"][0] > summary["student_dev_score"]
    weights = [Path("run/models", arm, "model.safetensors").read_bytes() for arm in ("base", "self_train")]
    assert weights[0] == weights[1]
    results = lit_adapt.train(None, [*overrides, *settings, "steps.self_train.fallback=false"])
    assert get_summary(results, "self_train/seed-0")["exported"] == "student"


def test_teacher_labels_train_a_student_without_any_labelled_row(overrides):
    write_jsonl(Path("llm.jsonl"), make_rows(120, 7))
    no_label_overrides = [
        "task={train: null, dev: null, test: null}",
        f"task.labels={json.dumps(list(TOPIC_WORDS))}",
    ]
    results = lit_adapt.train(
        None, [*overrides, *no_label_overrides, "steps.self_train.teacher_labels=llm.jsonl"]
    )
    rows = read_jsonl("test.jsonl")
    predictions = lit_adapt.load(results["arms"]["self_train"]["model"]).predict(
        [row["text"] for row in rows]
    )
    assert np.mean([label == row["label"] for label, row in zip(predictions, rows, strict=True)]) > 0.9


def test_a_multilabel_student_learns_from_its_teacher(overrides):
    relabel_splits(lambda label: {"food": [], "sport": ["a"], "space": ["a", "b"]}[label])
    settings = [
        "task.type=multilabel",
        "steps.self_train.teachers=[tfidf]",
        "steps.self_train.fallback=false",
    ]
    assert lit_adapt.train(None, overrides + settings)["arms"]["self_train"]["mean"] > 0.9


def test_a_regression_student_stays_in_target_units_through_its_final_updates(overrides):
    relabel_splits({"food": 2000, "sport": 2010, "space": 2020}.get)
    settings = ["task={type: regression, metric: mae}", "steps.self_train.teacher_seeds=1"]
    results = lit_adapt.train(
        None, [*overrides, *settings, "steps.self_train.teachers=[finetune,tfidf,tfidf]"]
    )
    summary = get_summary(results, "self_train/seed-0")
    assert summary["exported"] == "student"
    assert summary["dev_score"] < 0.7 * summary["teacher_dev_score"]
    student_score = get_summary(results, "self_train/seed-0 student")["dev_score"]
    assert summary["dev_score"] == pytest.approx(student_score, abs=0.3)


def test_a_selection_supplies_the_text_in_a_debug_run(base_overrides):
    settings = ["arms=[knn+self_train]", "steps.knn.method=bm25", "debug=true"]
    results = lit_adapt.train(None, base_overrides + settings)
    assert get_summary(results, "knn+self_train/seed-0 student")["pseudo_labelled"] == 8


def test_an_interrupted_student_resumes_to_the_same_weights_and_wandb_run(
    base_overrides, run_cli, monkeypatch
):
    overrides = [
        *base_overrides,
        "task.unlabelled=domain.txt",
        "arms=[self_train]",
        "steps.self_train={teachers: [tfidf], fallback: false, max_steps: 9, final_steps: 0, mask_rate: 0.1}",
    ]
    lit_adapt.train(None, [*overrides, "run_dir=reference", "cache_dir=reference-cache"])
    updates = []

    def interrupt_once(module, *_):
        updates.append(module.trainer.global_step)
        if len(updates) == 4:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(lit_adapt.ClsFinetuneModule, "on_train_batch_end", interrupt_once)
    monkeypatch.setattr(interrupts, "received_signal", 0)
    assert run_cli("train", *overrides, "wandb.project=tests")[0] != 0
    results = lit_adapt.train(None, [*overrides, "wandb.project=tests"])
    assert updates == list(range(1, 10))
    weights = [Path(run, "models/self_train/model.safetensors").read_bytes() for run in ("reference", "run")]
    assert weights[0] == weights[1]
    wandb_id = (
        Path(get_summary(results, "self_train/seed-0 student")["dir"], WANDB_ID_FILE).read_text().strip()
    )
    assert list(Path("run/wandb").glob(f"offline-run-*-{wandb_id}"))


def test_a_student_on_two_ranks_matches_one_rank(base_overrides):
    make_model("roberta").save_pretrained("model")  # without dropout
    write_jsonl(Path("llm.jsonl"), make_rows(40, 7))
    settings = [
        "arms=[self_train]",
        "trainer.strategy=ddp",
        "steps.self_train={teacher_labels: llm.jsonl, fallback: false, final_steps: 0}",
        "steps.self_train={max_steps: 3, lr: 1e-3}",
        "steps.self_train={mask_rate: 0.2, lm_weight: 0.5, ema_decay: 0.5, layer_decay: 0.5, batch_size: 7}",
    ]
    weights = []
    for device_count in (1, 2):
        device_overrides = [
            f"trainer.devices={device_count}",
            f"cache_dir=cache{device_count}",
            f"run_dir=run{device_count}",
        ]
        lit_adapt.train(None, base_overrides + settings + device_overrides)
        weights.append(load_file(f"run{device_count}/models/self_train/model.safetensors"))
    for name, expected in weights[0].items():
        np.testing.assert_allclose(weights[1][name], expected, atol=1e-4, err_msg=name)
