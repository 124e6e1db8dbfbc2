"""`lit-adapt export`, and prediction with its result. An export takes seconds, so most tests are slow."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers

import lit_adapt
from lit_adapt.methods.onnx import export
from lit_adapt.predictors.layout import write_metadata
from tests.support.factories import make_model, make_texts, read_jsonl, save_model
from tests.support.reference_models import perturb_weights
from tests.support.span_factories import make_entity_rows, write_splits

onnx = pytest.importorskip("onnx", reason="needs the extra `onnx`")
# Lengths range from 0 tokens to several times the tiny models' limit of 64.
TEXTS = ["", "moon", *make_texts(20, 9), " ".join(make_texts(25, 8))]


def save_classifier(family, **config_overrides):
    """Save an untrained classifier whose outputs vary between texts, without lit-adapt's metadata."""
    save_model("classifier", family, "cls", **config_overrides)
    perturb_weights(make_model(family, "cls", **config_overrides)).save_pretrained("classifier")
    return Path("classifier")


def run_model_card(model_directory, monkeypatch):
    """Execute the Python blocks of the README in `model_directory`, and return their variables."""
    blocks = Path(model_directory, "README.md").read_text().split("```python\n")[1:]
    variables = {}
    with monkeypatch.context() as patch:
        patch.chdir(model_directory)
        for block in blocks:
            exec(block.partition("```")[0], variables)
    return variables


@pytest.mark.slow
def test_calibrated_classifier_exports_quantizes_and_is_replaced(base_overrides, run_cli, monkeypatch):
    overrides = ["arms=[base]", "steps.finetune={max_steps: 60, lr: 5e-3, long_texts: windows}"]
    lit_adapt.train(None, [*base_overrides, *overrides])
    original_predictor = lit_adapt.load("run/models/base")

    status, output, _ = run_cli("export", "run/models/base", "--format", "onnx", "-o", "onnx", "--json")

    results = json.loads(output)
    assert (status, results["rows"], results["agreement"]) == (0, 60, 1)
    assert lit_adapt.load("onnx").predict_proba(TEXTS) == pytest.approx(
        original_predictor.predict_proba(TEXTS), abs=1e-4
    )
    expected_metrics = lit_adapt.evaluate(original_predictor, "test.jsonl")["metrics"]
    assert json.loads(run_cli("evaluate", "onnx", "test.jsonl", "--json")[1])["metrics"] == expected_metrics
    assert run_model_card("onnx", monkeypatch)["logits"] == pytest.approx(
        original_predictor.predict_logits(["A text."]), abs=1e-4
    )
    assert os.fsencode(Path(transformers.__file__).parent) not in Path("onnx/model.onnx").read_bytes()

    Path("onnx/notes.txt").write_text("the user's")
    Path("onnx/README.md").write_text("edited")
    status, _, error = run_cli("export", "run/models/base", "--quantize", "-o", "onnx")
    assert (status, "README.md was edited" in error) == (2, True)
    assert run_cli("export", "run/models/base", "--quantize", "-o", "onnx", "--overwrite")[0] == 0
    assert Path("onnx/notes.txt").read_text() == "the user's"
    assert "MatMulInteger" in {node.op_type for node in onnx.load("onnx/model.onnx").graph.node}
    assert Path("onnx/model.onnx").stat().st_size < 1e6 * results["onnx"]["megabytes"]
    shutil.rmtree("run")
    quantized_predictor = lit_adapt.load("onnx")
    probabilities = quantized_predictor.predict_proba(TEXTS)
    assert np.abs(probabilities - original_predictor.predict_proba(TEXTS)).mean() < 0.02
    assert np.array_equal(quantized_predictor.predict_proba(TEXTS[5:6]), probabilities[5:6])
    assert run_cli("predict", "onnx", "test.jsonl", "-o", "out.jsonl")[0] == 0
    assert [row["prediction"] for row in read_jsonl("out.jsonl")] == original_predictor.predict(
        read_jsonl("test.jsonl")
    )

    os.truncate("onnx/model.onnx", 999)
    with pytest.raises(lit_adapt.UserError, match="is damaged"):
        lit_adapt.load("onnx")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config_overrides"),
    [
        ("bert", {"num_labels": 1}),
        ("modernbert", {"problem_type": "multi_label_classification"}),
        ("gpt2", {"pad_token_id": 2}),
    ],
    ids=["regression", "multilabel", "decoder"],
)
def test_pairs_of_any_length_get_the_original_logits(project_directory, family, config_overrides):
    model_directory = save_classifier(family, **config_overrides)
    pairs = list(zip(TEXTS, reversed(TEXTS), strict=True))

    results = lit_adapt.export(model_directory, "onnx")

    expected = lit_adapt.load(model_directory, accelerator="cpu", precision="32").predict_logits(pairs)
    assert expected.std(axis=0).min() > 1e-3
    assert lit_adapt.load("onnx").predict_logits(pairs) == pytest.approx(expected, abs=1e-4)
    assert (results["source"], results["agreement"]) == ("random tokens", 1)


@pytest.mark.slow
def test_tagger_finds_the_original_entities_across_windows(base_overrides):
    texts = [row["text"] for row in write_splits(make_entity_rows)]
    texts += ["", " ".join(texts)]
    overrides = ["arms=[base]", "task.type=ner", "steps.finetune={max_steps: 30, lr: 5e-3}"]
    lit_adapt.train(None, [*base_overrides, *overrides])

    results = lit_adapt.export("run/models/base", "onnx", data=texts)

    expected = lit_adapt.load("run/models/base", precision="32").predict(texts)
    assert len(expected[-1]) > 30
    assert lit_adapt.load("onnx").predict(texts) == [
        [entity | {"confidence": pytest.approx(entity["confidence"], abs=2e-4)} for entity in entities]
        for entities in expected
    ]
    assert (results["rows"], results["agreement"]) == (32, 1)


@pytest.mark.slow
def test_graph_that_differs_from_the_original_is_not_written(project_directory, run_cli, monkeypatch):
    save_classifier("distilbert")
    monkeypatch.setattr(export, "load_classifier", lambda _: make_model("distilbert", "cls", seed=1))

    status, _, error = run_cli("export", "classifier", "-o", "exports/onnx")

    assert (status, "did not convert this model correctly" in error) == (1, True)
    assert list(Path("exports").iterdir()) == []


@pytest.mark.slow
def test_file_that_the_earlier_export_did_not_write_is_not_replaced(project_directory, run_cli):
    save_classifier("distilbert")
    write_metadata(Path("onnx"), "onnx_classifier", ["text"], files={})
    Path("onnx/README.md").write_text("the user's")

    status, _, error = run_cli("export", "classifier", "-o", "onnx")

    assert (status, "README.md is not part of the earlier export" in error) == (2, True)
    assert Path("onnx/README.md").read_text() == "the user's"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("baseline -o onnx", "kind 'tfidf'"),
        ("model -o onnx", "has no trained classifier"),
        ("nowhere -o onnx", "is not a model directory"),
        ("classifier -o classifier/onnx", "inside the model's directory"),
        ("classifier -o model --overwrite", "is not an ONNX export"),
        ("classifier -o train.jsonl", "is a file"),
        ("classifier -o onnx --data missing.csv", "missing.csv"),
    ],
)
def test_invalid_arguments_exit_2_and_change_no_file(project_directory, run_cli, arguments, message):
    save_classifier("roberta")
    write_metadata(Path("baseline"), "tfidf", ["text"])
    original_contents = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    status, _, error = run_cli("export", *arguments.split())

    assert status == 2
    assert message in error
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == original_contents
