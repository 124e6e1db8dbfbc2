"""Complete runs, and the files that they write."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import f1_score

import lit_adapt
from lit_adapt.methods.classification import stages as finetune
from tests.support.factories import (
    ENCODER_FAMILIES,
    make_rows,
    make_texts,
    make_tokenizer,
    read_jsonl,
    save_model,
    write_jsonl,
)

CONVERGING_OVERRIDES = [
    "steps.finetune.max_steps=80",
    "steps.finetune.lr=5e-3",
    "steps.finetune.validate_every=20",
]


def find_stage(results, name):
    return next(stage for stage in results["stages"] if stage["name"] == name)


def test_a_comparison_trains_reports_and_exports(base_overrides, run_cli):
    comparison_overrides = [
        "arms=[base,dapt,tfidf,idle]",
        "seeds=[0,1,2]",
        "steps.dapt.max_steps=30",
        "steps.dapt.lr=3e-3",
    ]
    untrained_overrides = ["steps.idle.like=finetune", "steps.idle.lr=1e-9", "steps.idle.max_steps=1"]
    save_model("model", "modernbert", classifier_pooling="mean")
    status, stdout, _ = run_cli(
        "train", *base_overrides, *CONVERGING_OVERRIDES, *comparison_overrides, *untrained_overrides
    )
    results = json.loads(Path("run/results.json").read_text())
    arms = results["arms"]
    gold = [row["label"] for row in read_jsonl("test.jsonl")]

    assert (status, results["metric"], results["split"]) == (0, "macro_f1", "test")
    for name, arm in arms.items():
        predicted = [[row["prediction"] for row in read_jsonl(path)] for path in arm["predictions"]]
        assert arm["scores"] == pytest.approx(
            [f1_score(gold, labels, average="macro") for labels in predicted]
        )
        best_predictions = predicted[np.argmax(arm["dev_scores"])]
        assert lit_adapt.load(f"run/models/{name}").predict(make_texts(60, 3)) == best_predictions
        assert (
            f"| {name} | {1 if name == 'tfidf' else 3} | {100 * arm['mean']:.1f} |"
            in Path("run/report.md").read_text()
        )
    assert min(arms[name]["mean"] for name in ("base", "dapt", "tfidf")) > 0.9
    assert (arms["dapt"]["verdict"], arms["idle"]["verdict"]) == ("unclear", "worse")
    assert arms["idle"]["delta"] == pytest.approx(arms["idle"]["mean"] - arms["base"]["mean"])
    assert find_stage(results, "dapt")["loss_after"] < find_stage(results, "dapt")["loss_before"] - 0.5
    assert stdout.split()[-3] == "worse"  # the comparison ends the output
    assert run_cli("report", "run")[:2] == (0, stdout)


@pytest.mark.parametrize("family", [*ENCODER_FAMILIES, "electra", "gpt2", "t5"])
def test_plain_transformers_loads_the_export_with_equal_predictions(base_overrides, family):
    save_model("other", family)
    for name, seed in (("train", 1), ("dev", 2), ("test", 3)):
        pairs = [
            {"a": row["text"], "b": row["text"][::-1], "label": row["label"]} for row in make_rows(12, seed)
        ]
        write_jsonl(Path(f"{name}.jsonl"), pairs)
    overrides = ["model=other", "task.text=[a,b]", "arms=[dapt+tapt]", "steps.finetune.max_length=40"]
    results = lit_adapt.train(None, [*base_overrides, *overrides, "steps.finetune.lr=1e-2"])
    shutil.rmtree("runs/.cache")

    model_directory = "run/models/dapt+tapt"
    model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
        model_directory, output_loading_info=True
    )
    assert not any(loading_info.values())
    assert model.config.id2label == {0: "food", 1: "space", 2: "sport"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    pairs = [(row["a"], row["b"]) for row in pairs]
    with torch.no_grad():
        inputs = (tokenizer(*pair, truncation=True, return_tensors="pt") for pair in pairs)
        expected = torch.cat([model(**encoded).logits for encoded in inputs]).log_softmax(dim=-1).numpy()
    np.testing.assert_allclose(
        np.log(lit_adapt.load(model_directory).predict_proba(pairs)), expected, atol=1e-5
    )
    saved_rows = read_jsonl(results["arms"]["dapt+tapt"]["predictions"][0])
    assert [row["prediction"] for row in saved_rows] == [
        model.config.id2label[index] for index in expected.argmax(axis=1)
    ]
    truncated_count = sum(len(tokenizer(*pair)["input_ids"]) > 40 for pair in pairs)
    assert truncated_count > 0
    assert f"{truncated_count} in test" in Path("run/report.md").read_text()


def test_export_is_the_best_on_dev_even_when_that_is_not_the_last(base_overrides):
    """The dev labels contradict the train labels, so the dev score decreases during training."""
    rows = make_rows(30, 2)
    write_jsonl(
        Path("dev.jsonl"), [row | {"label": rows[index - 1]["label"]} for index, row in enumerate(rows)]
    )
    overrides = [
        *base_overrides,
        *CONVERGING_OVERRIDES,
        "arms=[base]",
        "task.test=null",
        "steps.finetune.validate_every=4",
    ]
    results = lit_adapt.train(None, [*overrides, "steps.finetune.patience=99", "steps.finetune.max_steps=32"])
    stage = find_stage(results, "finetune/seed-0")
    scores = [entry["score"] for entry in stage["validations"]]
    assert max(scores) > scores[-1]
    assert results["arms"]["base"]["scores"] == pytest.approx([max(scores)])
    assert results["split"] == "dev"
    assert "These are dev scores" in Path("run/report.md").read_text()


def test_adaptation_without_labels_exports_a_language_model(project_directory, run_cli):
    status, stdout, _ = run_cli(
        "train", "model=model", "domain.files=domain.txt", "steps.dapt.epochs=2", "run_dir=run"
    )
    results = json.loads(Path("run/results.json").read_text())
    stage = find_stage(results, "dapt")
    assert status == 0
    assert f"{stage['loss_before']:.3f} -> {stage['loss_after']:.3f}" in stdout
    assert "scores" not in results["arms"]["dapt"]
    token_count = sum(map(len, make_tokenizer()(make_texts(200, 4))["input_ids"]))
    assert 0.9 * 2 * token_count < stage["tokens"] < 2 * token_count  # 5% is held out
    adapted_model, loading_info = transformers.AutoModelForMaskedLM.from_pretrained(
        "run/models/dapt", output_loading_info=True
    )
    original_model = transformers.AutoModelForMaskedLM.from_pretrained("model")
    assert not any(loading_info.values())
    assert not torch.equal(adapted_model.lm_head.dense.weight, original_model.lm_head.dense.weight)


def test_a_one_sentence_corpus_trains_and_reports_no_held_out_text(project_directory):
    Path("one.txt").write_text("the old comet\n")
    results = lit_adapt.train(None, ["model=model", "domain.files=one.txt", "run_dir=run"])
    assert (find_stage(results, "dapt")["tokens"], find_stage(results, "dapt")["loss_after"]) == (5, None)
    assert "too little text" in Path("run/report.md").read_text()


def test_from_starts_at_another_model_with_its_own_tokenizer_and_chains_continue(base_overrides):
    save_model("bert", "bert")
    overrides = ["steps.bio.like=from", "steps.bio.model=bert", "task.unlabelled=domain.txt"]
    results = lit_adapt.train(
        None, [*base_overrides, *overrides, "arms=[bio,bio+tapt,bio+tapt+curated,dapt+curated]"]
    )
    model_types = [
        transformers.AutoConfig.from_pretrained(arm["model"]).model_type for arm in results["arms"].values()
    ]
    assert model_types == ["bert", "bert", "bert", "roberta"]
    assert (
        find_stage(results, "bio+tapt+curated")["loss_before"]
        == find_stage(results, "bio+tapt")["loss_after"]
    )


def test_scores_are_independent_of_label_order_in_files(base_overrides):
    write_jsonl(Path("test.jsonl"), [row for row in make_rows(60, 3)[::-1] if row["label"] != "food"])
    assert lit_adapt.train(None, [*base_overrides, "arms=[tfidf]"])["arms"]["tfidf"]["scores"] == [1.0]


def test_a_failed_seed_is_listed_and_the_other_seeds_are_reported(base_overrides, run_cli, monkeypatch):
    run_finetuning = finetune.run_finetuning

    def crash_on_second_seed(context, arguments):
        if arguments.seed == 1:
            raise RuntimeError("out of memory")
        return run_finetuning(context, arguments)

    overrides = [*base_overrides, "arms=[tfidf,base]", "seeds=[0,1,2]", "steps.finetune.lr=1"]
    with monkeypatch.context() as patch:
        patch.setattr(finetune, "run_finetuning", crash_on_second_seed)
        status, stdout, _ = run_cli("train", *overrides)
    arm = json.loads(Path("run/results.json").read_text())["arms"]["base"]
    assert (status, arm["seeds"], len(arm["scores"])) == (1, [0, 2], 2)
    assert "Failed: finetune/seed-1: RuntimeError: out of memory" in stdout
    assert "Collapsed: base gives every row the same prediction with seed 0, 2" in stdout

    rerun_results = lit_adapt.train(None, overrides)
    assert [
        stage["name"] for stage in rerun_results["stages"] if "tokens" in stage and not stage["reused"]
    ] == ["finetune/seed-1"]
    assert rerun_results["failures"] == []


def test_a_failed_first_arm_leaves_no_stale_output_and_no_verdict(base_overrides):
    lit_adapt.train(None, [*base_overrides, "arms=[dapt]"])
    results = lit_adapt.train(
        None, [*base_overrides, "arms=[dapt,tfidf]", "steps.dapt.lr=1e30", "steps.dapt.max_steps=5"]
    )
    assert [failure["stage"] for failure in results["failures"]] == ["dapt"]
    assert results["arms"]["dapt"]["mean"] is None
    assert [*Path("run").glob("*/dapt/*")] == []
    assert (results["arms"]["tfidf"]["delta"], results["best"]) == (None, "tfidf")
    assert results["arms"]["tfidf"]["verdict"] is None
    assert "significantly" not in Path("run/report.md").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "16-mixed"])
def test_a_run_learns_on_a_gpu(base_overrides, precision):
    save_model("model", "modernbert", classifier_pooling="mean")
    hardware_overrides = [
        "trainer.accelerator=cuda",
        f"trainer.precision={precision}",
        "trainer.micro_batch_tokens=100",
    ]
    results = lit_adapt.train([*base_overrides, *CONVERGING_OVERRIDES, *hardware_overrides, "arms=[dapt]"])
    assert results["arms"]["dapt"]["mean"] > 0.9
