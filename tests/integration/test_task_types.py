"""End-to-end runs of multi-label, regression and seq2seq tasks."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sklearn import metrics

import lit_adapt
from lit_adapt.nn.pretrained import load_tokenizer
from tests.support.factories import TOPIC_WORDS, make_rows, read_jsonl, save_model, write_jsonl

FINETUNE_OVERRIDE = "steps.finetune={max_steps: 70, lr: 5e-3, validate_every: 35}"
BASELINE_OVERRIDES = [
    "steps.frozen={max_steps: 40, lr: 5e-2, dropout: 0}",
    "steps.word2vec={epochs: 40, dimensions: 32}",
]


def write_splits(make_row):
    for seed, (name, row_count) in enumerate([("train", 150), ("dev", 30), ("test", 40)]):
        rng = random.Random(seed)
        write_jsonl(Path(f"{name}.jsonl"), [make_row(rng) for _ in range(row_count)])
    return read_jsonl("test.jsonl")


def make_multilabel_row(rng):
    topics = rng.sample(sorted(TOPIC_WORDS), rng.randint(0, 2))
    words = ["the", "old", *(rng.choice(TOPIC_WORDS[topic]) for topic in topics for _ in range(3))]
    return {"text": " ".join([*words, *rng.choices(["a", "of", "and", "new"], k=5)]), "label": topics}


def compute_reference_logits(model_directory, texts):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory)
    inputs = transformers.AutoTokenizer.from_pretrained(model_directory)(
        texts, padding=True, return_tensors="pt"
    )
    return model(**inputs).logits.detach().numpy()


def test_a_decoder_tokenizer_separates_a_pair_with_eos(tmp_path):
    tokenizer = load_tokenizer(save_model(tmp_path, "gpt2"))
    assert tokenizer.decode(tokenizer("soup", "moon")["input_ids"]) == " soup</s> moon"


def test_multilabel_scores_and_exports_match_the_references(base_overrides, run_cli):
    save_model("model", "modernbert", classifier_pooling="mean")
    rows = write_splits(make_multilabel_row)
    results = lit_adapt.train(
        None,
        [
            *base_overrides,
            FINETUNE_OVERRIDE,
            *BASELINE_OVERRIDES,
            "task.type=multilabel",
            "arms=[base,tfidf,frozen,word2vec]",
        ],
    )
    texts = [row["text"] for row in rows]
    labels = sorted(TOPIC_WORDS)
    gold = [[label in row["label"] for label in labels] for row in rows]
    for name, arm in results["arms"].items():
        predicted = lit_adapt.load(arm["model"]).predict(texts)
        assert predicted == [row["prediction"] for row in read_jsonl(arm["predictions"][0])]
        indicators = [[label in row for label in labels] for row in predicted]
        assert arm["mean"] == pytest.approx(metrics.f1_score(gold, indicators, average="macro"))
        assert arm["mean"] > 0.65, name
    probabilities = lit_adapt.load("run/models/base").predict_proba(texts)
    assert probabilities == pytest.approx(
        1 / (1 + np.exp(-compute_reference_logits("run/models/base", texts))), abs=1e-5
    )
    inspect_summary = json.loads(
        run_cli("inspect", "task.type=multilabel", "task.train=test.jsonl", "--json")[1]
    )
    assert list(inspect_summary["train"]["labels"].values()) == np.sum(gold, axis=0).tolist()


def test_regression_predicts_in_target_units_and_selects_the_lower_error(base_overrides, run_cli):
    save_model("model", "modernbert", classifier_pooling="mean")
    rows = write_splits(
        lambda rng: (row := make_multilabel_row(rng)) | {"label": 2000 + 10 * len(row["label"])}
    )
    untrained_override = "steps.untrained={like: finetune, lr: 1e-9, max_steps: 1}"
    overrides = [
        "task.type=regression",
        "task.metric=mae",
        "arms=[untrained,base,tfidf,frozen,word2vec]",
        untrained_override,
    ]
    results = lit_adapt.train(None, [*base_overrides, FINETUNE_OVERRIDE, *BASELINE_OVERRIDES, *overrides])
    arms = results["arms"]
    texts = [row["text"] for row in rows]
    gold = [row["label"] for row in rows]
    for name, arm in arms.items():
        assert arm["mean"] == pytest.approx(
            metrics.mean_absolute_error(gold, lit_adapt.load(arm["model"]).predict(texts)), abs=1e-3
        )
        assert name == "untrained" or arm["mean"] < 0.7 * arms["untrained"]["mean"], name
    assert arms[results["best"]]["dev_scores"] == min(arm["dev_scores"] for arm in arms.values())
    stage_summary = next(stage for stage in results["stages"] if stage["name"] == "finetune/seed-0")
    assert stage_summary["dev_score"] == min(entry["score"] for entry in stage_summary["validations"])
    expected = compute_reference_logits("run/models/base", texts)[:, 0]
    assert lit_adapt.load("run/models/base").predict(texts) == pytest.approx(expected, abs=1e-2)
    assert lit_adapt.load("run/models/base", precision="bf16-mixed").predict(texts) == pytest.approx(
        expected, abs=0.5
    )
    assert re.search(
        r"mae on test( \(\d+ rows? not held out\))?, against untrained", run_cli("report", "run")[1]
    )


@pytest.mark.parametrize(("family", "beams"), [("t5", 1), ("bart", 2)])
def test_seq2seq_learns_and_generates_the_same_text_as_transformers(base_overrides, run_cli, family, beams):
    save_model("other", family)
    for name, row_count, seed in (("train", 90, 1), ("dev", 9, 2), ("test", 12, 3)):
        rows = [
            row | {"label": [f"the {TOPIC_WORDS[row['label']][0]}", "unused"]}
            for row in make_rows(row_count, seed)
        ]
        write_jsonl(Path(f"{name}.jsonl"), rows)
    task_override = f"task={{type: seq2seq, prefix: 'every', max_target_length: 12, beams: {beams}}}"
    finetune_override = "steps.finetune={max_steps: 70, lr: 1e-2}"
    arms = lit_adapt.train(
        None, [*base_overrides, finetune_override, task_override, "model=other", "arms=[zero_shot,base]"]
    )["arms"]
    assert arms["base"]["mean"] > 0.6 > 0.3 > arms["zero_shot"]["mean"]

    tokenizer = transformers.AutoTokenizer.from_pretrained("run/models/base")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("run/models/base")
    assert model.generation_config.num_beams == beams
    with torch.no_grad():
        generated = [
            model.generate(**tokenizer(f"every {row['text']}", return_tensors="pt"))[0] for row in rows
        ]
    expected = [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in generated]
    output_lines = run_cli("predict", "run/models/base", "test.jsonl")[1].splitlines()
    assert [json.loads(line)["prediction"] for line in output_lines] == expected


def test_a_test_reference_is_removed_from_the_domain_corpus(base_overrides):
    summary = Path("domain.txt").read_text().splitlines()[0]
    save_model("other", "t5")
    write_jsonl(Path("test.jsonl"), [{"text": "comet comet", "label": summary}])
    overrides = ["model=other", "task.type=seq2seq", "task.max_target_length=2", "arms=[dapt+zero_shot]"]
    assert (
        lit_adapt.train(None, base_overrides + overrides)["corpora"]["dapt"]["evaluation_texts_removed"] == 1
    )


@pytest.mark.parametrize(
    ("task_type", "arm"), [("regression", "pet"), ("multilabel", "vampire"), ("seq2seq", "tfidf")]
)
def test_a_learner_rejects_an_unsupported_task_type(base_overrides, task_type, arm):
    with pytest.raises(lit_adapt.UserError, match=f"{arm} cannot learn a {task_type} task"):
        lit_adapt.train(None, [*base_overrides, f"task.type={task_type}", f"arms=[{arm}]"])
