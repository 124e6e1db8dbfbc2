"""Multiple choice against plain transformers, and in complete runs."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import lit_adapt
from lit_adapt import UserError
from lit_adapt.config.loader import load_config
from lit_adapt.methods.multiple_choice.config import ChoiceStep
from lit_adapt.methods.multiple_choice.data import ChoiceDataset, tokenize_questions
from lit_adapt.methods.multiple_choice.model import encode_questions
from lit_adapt.methods.multiple_choice.module import ChoiceModule
from lit_adapt.pipeline.graph import make_plan
from tests.support.factories import (
    ENCODER_FAMILIES,
    FUNCTION_WORDS,
    TOPIC_WORDS,
    make_config,
    make_model,
    make_texts,
    make_tokenizer,
    read_jsonl,
    save_model,
    write_jsonl,
)
from tests.support.reference_models import assert_same_gradients

MAX_LENGTH = 20


def make_questions(question_count, seed):
    """Return questions with 2 to 4 options, of which the correct one is the only topic word."""
    rng = random.Random(seed)
    questions = []
    for passage, continuation in zip(
        make_texts(question_count, seed), make_texts(question_count, seed + 100), strict=True
    ):
        options = rng.sample(FUNCTION_WORDS, rng.randint(2, 4))
        index = rng.randrange(len(options))
        options[index] = rng.choice(TOPIC_WORDS["food"])
        questions.append(
            {
                "passage": f"{passage} {continuation}",
                "question": "the new",
                "options": options,
                "answer": "ABCD"[index],
            }
        )
    return questions


def to_rows(questions):
    return [
        (question["passage"], question["question"], "\n".join(question["options"])) for question in questions
    ]


def run_reference_model(model, tokenizer, question, **inputs):
    queries = [f"{question['question']} {option}" for option in question["options"]]
    encoded = tokenizer(
        [question["passage"]] * len(queries),
        queries,
        truncation="only_first",
        max_length=MAX_LENGTH,
        padding=True,
        return_tensors="pt",
    )
    return model(**{name: values[None] for name, values in encoded.items()}, **inputs)


@pytest.mark.parametrize("family", [*ENCODER_FAMILIES, "electra"])
@pytest.mark.parametrize("has_soft_labels", [False, True])
def test_loss_and_gradients_equal_plain_transformers(tmp_path, family, has_soft_labels):
    torch.manual_seed(0)
    config = make_config(family, initializer_range=0.2, summary_last_dropout=0.0)
    reference = transformers.AutoModelForMultipleChoice.from_config(config)
    module = ChoiceModule(copy.deepcopy(reference), ChoiceStep())
    assert module.uses_fast_path == (family in ENCODER_FAMILIES)
    tokenizer = make_tokenizer(token_types=family in ("bert", "electra"))
    questions = make_questions(6, 0)
    targets = np.array(["ABCD".index(question["answer"]) for question in questions])
    store, truncated_count = tokenize_questions(to_rows(questions), tokenizer, tmp_path, MAX_LENGTH, 64)
    assert truncated_count
    assert len(set(store.option_counts)) > 1
    dataset = ChoiceDataset(store, np.eye(5)[targets] if has_soft_labels else targets, 150)
    micro_batches = dataset[0, np.arange(len(questions))]
    assert len(micro_batches) > 1
    expected_loss = sum(
        run_reference_model(reference, tokenizer, question, labels=torch.tensor([target])).loss
        for question, target in zip(questions, targets, strict=True)
    )
    loss = sum(map(module.compute_loss_sum, micro_batches))
    assert_same_gradients(module.model, loss / len(questions), reference, expected_loss / len(questions))


@pytest.mark.parametrize("question_length", [1, 14, 15, 16, 17, 30])
def test_the_question_and_options_are_never_truncated(question_length):
    tokenizer = make_tokenizer()
    question = " ".join(["moon"] * question_length)
    options = ["soup", "old salt"]
    encoded = encode_questions(tokenizer, [("the " * 50, question, "\n".join(options))], MAX_LENGTH, 64)
    assert encoded.num_truncated == 1
    for token_ids, option in zip(encoded.input_ids, options, strict=True):
        query_ids = tokenizer(f"{question} {option}", add_special_tokens=False)["input_ids"]
        assert token_ids[-len(query_ids) - 1 : -1] == query_ids
        assert len(token_ids) == max(MAX_LENGTH, len(query_ids) + 3)


def test_question_beyond_the_position_limit_is_rejected():
    with pytest.raises(UserError, match="the model takes 64"):
        encode_questions(make_tokenizer(), [("soup", "moon " * 70, "a\nb")], MAX_LENGTH, 64)


@pytest.fixture
def overrides(base_overrides):
    for name, question_count, seed in (("train", 80, 1), ("dev", 20, 2), ("test", 30, 3), ("other", 20, 4)):
        write_jsonl(Path(f"{name}.jsonl"), make_questions(question_count, seed))
    return [*base_overrides, "task.type=multiple_choice", f"steps.finetune.max_length={MAX_LENGTH}"]


@pytest.mark.slow
def test_run_learns_and_its_export_agrees_with_plain_transformers(overrides, run_cli):
    results = lit_adapt.train([*overrides, "arms=[tapt]", "steps.finetune={max_steps: 60, lr: 3e-3}"])
    questions = read_jsonl("test.jsonl")
    predictor = lit_adapt.load("run/models/tapt", precision="32-true")
    predictions = predictor.predict(questions)
    accuracy = np.mean(
        [question["answer"] == letter for question, letter in zip(questions, predictions, strict=True)]
    )
    assert results["arms"]["tapt"]["mean"] == pytest.approx(accuracy)
    assert accuracy > 0.8
    assert "multiple choice" in Path("run/report.md").read_text()

    model = transformers.AutoModelForMultipleChoice.from_pretrained("run/models/tapt")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/models/tapt")
    for question, probabilities in zip(questions, predictor.predict_proba(questions), strict=True):
        expected = run_reference_model(model, tokenizer, question).logits[0].softmax(dim=0).tolist()
        assert probabilities == pytest.approx(expected + [0] * (4 - len(expected)), abs=1e-5)

    assert predictor.predict([("the team", "the new", ["a", "of", "the", "and", "soup"])]) == ["E"]
    with pytest.raises(UserError, match="passage, question, options"):
        predictor.predict(["one text"])
    rows = list(map(json.loads, run_cli("predict", "run/models/tapt", "test.jsonl")[1].splitlines()))
    assert [row["prediction"] for row in rows] == predictions
    assert all(row["predicted_option"] == row["options"]["ABCD".index(row["prediction"])] for row in rows)
    status, stdout, _ = run_cli("predict", "run/models/tapt", "test.jsonl", "--probabilities")
    assert list(json.loads(stdout.splitlines()[0])["probabilities"]) == [*"ABCD"]
    status, stdout, _ = run_cli("evaluate", "run/models/tapt", "test.jsonl", "--json")
    assert status == 0
    assert json.loads(stdout)["metrics"] == pytest.approx({"accuracy": accuracy})
    assert json.loads(run_cli("inspect", *overrides, "--json")[1])["test"]["rows"] == len(questions)


@pytest.mark.slow
def test_multitask_and_self_training_exclude_evaluation_passages(overrides):
    write_jsonl(Path("other.jsonl"), make_questions(20, 4) + read_jsonl("test.jsonl")[:3])
    settings = [
        "arms=[multitask,curated+self_train]",
        "task.unlabelled=other.jsonl",
        "steps.multitask={files: other.jsonl, max_steps: 2}",
        "steps.self_train={teacher_seeds: 1, max_steps: 2, final_steps: 1}",
    ]
    results = lit_adapt.train([*overrides, *settings])
    assert not results["failures"]
    assert results["corpora"]["multitask"]["evaluation_texts_removed"] == 3
    assert [stage["pseudo_labelled"] for stage in results["stages"] if "pseudo_labelled" in stage] == [20]
    stages = make_plan(load_config([*overrides, *settings]), download=False).stages
    assert len(next(stage for stage in stages if stage.step == "multitask").arguments.train) == 20
    source_weights, target_weights = (
        load_file(
            Path(
                next(stage["dir"] for stage in results["stages"] if stage["name"] == name),
                "model/model.safetensors",
            )
        )
        for name in ("multitask", "multitask+finetune/seed-0")
    )
    # Three updates change the source's head by less than 1e-3. A new head would differ by about 0.03.
    assert 0 < (source_weights["classifier.weight"] - target_weights["classifier.weight"]).abs().max() < 1e-3


@pytest.mark.slow
def test_two_ranks_give_the_weights_of_one(overrides):
    make_model("roberta").save_pretrained("model")  # without dropout
    # 80 questions in batches of 79 leave an update in which one rank has none.
    overrides += ["arms=[base]", "trainer.strategy=ddp", "steps.finetune={batch_size: 79, lr: 1e-3}"]
    lit_adapt.train([*overrides, "cache_dir=single", "run_dir=single-run"])
    lit_adapt.train([*overrides, "trainer.devices=2"])
    expected, actual = (load_file(f"{name}/models/base/model.safetensors") for name in ("single-run", "run"))
    # A shift of all scores does not change the softmax, so Adam amplifies rounding noise in that direction.
    del expected["classifier.bias"], actual["classifier.bias"]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_questions_about_one_passage_are_in_the_same_split(overrides):
    questions = [
        question | {"question": f"question {index} " * 20}
        for question in make_questions(40, 1)
        for index in range(3)
    ]
    write_jsonl(Path("train.jsonl"), questions)
    task = make_plan(load_config([*overrides, "task.dev=null", "arms=[base]"]), download=False).task
    assert len(task.dev) == 18
    assert not {row[0] for row in task.train.texts} & {row[0] for row in task.dev.texts}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("arms=[tfidf]", "cannot learn a multiple_choice task"),
        ("arms=[zero_shot]", "cannot learn a multiple_choice task"),
        ("arms=[self_train]", r"Set task\.unlabelled"),
        ("arms=[multitask]", r"Set steps\.multitask\.files"),
        ("steps.finetune.drop_rate=0.1", "0 for multiple_choice"),
        ("task.text=[passage,question]", "three"),
        ("model=decoder", "no multiple-choice head"),
    ],
)
def test_unsupported_settings_are_rejected(overrides, override, message):
    save_model(Path("decoder"), "gpt2")
    with pytest.raises(UserError, match=message):
        lit_adapt.train([*overrides, "arms=[base]", "seeds=[0]", override])
