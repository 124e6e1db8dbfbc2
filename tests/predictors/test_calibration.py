"""Temperature scaling and thresholds: their fit, their measurement, and the exported models."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn.metrics import f1_score
from torchmetrics.functional.classification import multiclass_calibration_error

import lit_adapt
from lit_adapt.metrics.scores import METRICS
from lit_adapt.predictors.calibration import fit_calibration, summarize_calibration
from tests.support.factories import make_multilabel_rows, read_jsonl, save_model, write_jsonl
from tests.support.span_factories import write_splits

FINETUNE_OVERRIDE = "steps.finetune={max_steps: 25, lr: 5e-3}"


def sample_classification(row_count, seed):
    """Return logits, and labels that are drawn from their softmax, so that the logits are calibrated."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(row_count, 4))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def compute_plain_logits(model_directory, texts):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    with torch.no_grad():
        return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.numpy()


def get_calibration_summary(results):
    (summary,) = (stage["calibration"] for stage in results["stages"] if "calibration" in stage)
    return summary


@pytest.mark.parametrize("temperature", [0.2, 1, 4])
def test_fit_recovers_the_temperature_that_distorted_calibrated_logits(temperature):
    logits, labels = sample_classification(20_000, 0)
    calibration = fit_calibration("classification", temperature * logits, labels)
    assert calibration.temperature == pytest.approx(temperature, rel=0.03)

    indicators = np.random.default_rng(1).random(logits.shape) < special.expit(logits)
    calibration = fit_calibration("multilabel", temperature * logits, indicators)
    assert calibration.temperature == pytest.approx(temperature, rel=0.03)


def test_dev_split_without_errors_gives_at_most_laplaces_confidence():
    logits = np.tile([1.0, 0.0], (98, 1))
    calibration = fit_calibration("classification", logits, np.zeros(98, int))
    assert 0.98 < special.softmax(calibration.apply(logits)[0])[0] <= 99 / 100


def test_small_dev_splits_mostly_leave_a_calibrated_model_unchanged():
    temperatures = [
        fit_calibration("classification", *sample_classification(100, seed)).temperature for seed in range(50)
    ]
    assert temperatures.count(1) > 25


@given(st.integers(0, 1000), st.integers(1, 30), st.sampled_from([1e-3, 1, 100]))
def test_temperature_changes_no_label(seed, row_count, scale):
    logits, labels = sample_classification(row_count, seed)
    logits = (scale * logits).astype(np.float32)
    calibrated = fit_calibration("classification", logits, labels).apply(logits)
    assert np.array_equal(calibrated.argmax(axis=1), logits.argmax(axis=1))


def test_error_equals_torchmetrics_and_accuracy_follows_confidence():
    logits, labels = sample_classification(1000, 0)
    probabilities = special.softmax(1.5 * logits, axis=1)
    summary = summarize_calibration("classification", 1.5 * logits, labels)
    expected_error = multiclass_calibration_error(torch.tensor(probabilities), torch.tensor(labels), 4)
    assert summary["error"] == pytest.approx(float(expected_error), abs=1e-5)
    confidences = probabilities.max(axis=1)
    is_correct = logits.argmax(axis=1) == labels
    accuracy_by_coverage = dict(zip(summary["coverage"], summary["accuracy"], strict=True))
    assert accuracy_by_coverage[0.5] == is_correct[confidences > np.median(confidences)].mean()
    assert accuracy_by_coverage[1.0] == is_correct.mean()


def test_thresholds_correct_each_frequent_labels_bias_on_held_out_rows():
    rng = np.random.default_rng(0)
    indicators = rng.random((4000, 4)) < [0.3, 0.3, 0.3, 0.003]
    logits = np.where(indicators, 1.5, -1.5) + rng.normal(size=indicators.shape) + [-2, -2, 1.5, 0]
    calibration = fit_calibration(
        "multilabel", logits[:2000], indicators[:2000], METRICS["multilabel"]["macro_f1"]
    )
    assert calibration.offsets[:3] == pytest.approx([-1.8, -1.8, 1.7], abs=0.6)
    uncalibrated_score, calibrated_score = (
        f1_score(indicators[2000:, :3], compared_logits[2000:, :3] > 0, average="macro")
        for compared_logits in (logits, calibration.apply(logits))
    )
    assert calibrated_score > uncalibrated_score + 0.2


def test_thresholds_stay_at_one_half_unless_another_is_better():
    indicators = np.array([[True, False], [False, True]] * 30)
    calibration = fit_calibration(
        "multilabel", np.where(indicators, 9, -9), indicators, METRICS["multilabel"]["micro_f1"]
    )
    assert calibration.offsets == [0, 0]


@pytest.mark.parametrize("family", ["roberta", "gpt2"])
def test_plain_transformers_keeps_the_temperature_and_training_is_reused(base_overrides, family):
    save_model("model", family)
    overrides = [*base_overrides, "arms=[base]", FINETUNE_OVERRIDE]
    texts = [row["text"] for row in read_jsonl("test.jsonl")]
    raw_results = lit_adapt.train(None, [*overrides, "task.calibrate=false"])
    raw_logits = compute_plain_logits("run/models/base", texts)
    raw_rows = read_jsonl("run/predictions/base/seed-0.jsonl")

    results = lit_adapt.train(None, overrides)

    assert [stage["reused"] for stage in results["stages"]] == [True, False]
    summary = get_calibration_summary(results)
    assert abs(np.log(summary["temperature"])) > 0.1
    assert summary["error_before"] == pytest.approx(get_calibration_summary(raw_results)["error"], abs=1e-5)
    logits = compute_plain_logits("run/models/base", texts)
    assert logits == pytest.approx(raw_logits / summary["temperature"], abs=1e-4)
    rows = read_jsonl("run/predictions/base/seed-0.jsonl")
    assert [row["prediction"] for row in rows] == [row["prediction"] for row in raw_rows]
    probabilities = special.softmax(logits, axis=1)
    assert [row["confidence"] for row in rows] == pytest.approx(probabilities.max(axis=1), abs=2e-4)
    assert lit_adapt.load("run/models/base").predict_proba(texts) == pytest.approx(probabilities, abs=1e-4)

    weights_path = Path("run/models/base/model.safetensors")
    modification_time = weights_path.stat().st_mtime_ns
    lit_adapt.train(None, overrides)
    assert weights_path.stat().st_mtime_ns == modification_time
    lit_adapt.train(None, [*overrides, "task.calibrate=false"])
    assert np.array_equal(compute_plain_logits("run/models/base", texts), raw_logits)


def test_multilabel_thresholds_hold_in_the_export_and_on_other_test_files(base_overrides):
    rows = write_splits(make_multilabel_rows)
    texts = [row["text"] for row in rows]
    overrides = ["arms=[base]", "task.type=multilabel", "task.more_tests.same=test.jsonl"]

    arm = lit_adapt.train(None, [*base_overrides, *overrides])["arms"]["base"]

    model = lit_adapt.load(arm["model"])
    predictions = [row["prediction"] for row in read_jsonl(arm["predictions"][0])]
    # After three updates no logit is positive, so any predicted label is due to a threshold.
    assert any(predictions)
    assert model.predict(texts) == predictions
    plain_indicators = compute_plain_logits(arm["model"], texts) > 0
    assert [np.array(model.labels)[indicators].tolist() for indicators in plain_indicators] == predictions
    assert lit_adapt.evaluate(model, rows)["metrics"]["macro_f1"] == pytest.approx(arm["mean"])


def test_test_labels_do_not_affect_the_calibration_of_a_linear_model(base_overrides):
    def train_and_read_calibration():
        summary = get_calibration_summary(
            lit_adapt.train(None, [*base_overrides, "arms=[tfidf]", "steps.tfidf.c=[0.1]"])
        )
        return summary, json.loads(Path("run/models/tfidf/lit_adapt.json").read_text())["calibration"]

    summary, calibration = train_and_read_calibration()
    assert summary["error"] < summary["error_before"]
    rows = read_jsonl("run/predictions/tfidf/seed-0.jsonl")
    probabilities = lit_adapt.load("run/models/tfidf").predict_proba([row["text"] for row in rows])
    assert probabilities.max(axis=1) == pytest.approx([row["confidence"] for row in rows], abs=1e-4)
    write_jsonl(Path("test.jsonl"), [{"text": row["text"], "label": "food"} for row in rows])
    assert train_and_read_calibration()[1] == calibration
