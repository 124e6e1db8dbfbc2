"""`lit-adapt domains`."""

import json
import math
from pathlib import Path
from xml.etree import ElementTree

import pytest

import lit_adapt
from tests.support.factories import make_rows, make_texts, write_jsonl


@pytest.fixture
def corpus_arguments(project_directory):
    for topic in ("food", "space"):
        write_jsonl(Path(f"{topic}.jsonl"), [row for row in make_rows(300, 7) if row["label"] == topic])
    return ["food=food.jsonl", "space=space.jsonl", "both=[food.jsonl,spa*.jsonl]"]


@pytest.mark.slow
def test_overlap_is_the_hand_computed_value_and_adaptation_lowers_the_in_domain_loss(
    corpus_arguments, run_cli
):
    overrides = ["model=model", "domain.files=food.jsonl", "steps.dapt.max_steps=60", "steps.dapt.lr=1e-2"]
    lit_adapt.train(None, [*overrides, "run_dir=run", "trainer.accelerator=cpu"])
    status, stdout, _ = run_cli("domains", *corpus_arguments, "model=[model,run/models/dapt]", "--json")
    results = json.loads(stdout)
    assert (status, results) == (0, json.loads(Path("runs/domains/domains.json").read_text()))
    # Each topic has six distinct words, and all topics share five content words.
    assert results["jaccard"][0] == [1, 5 / 17, 11 / 17]
    assert (results["top_words"], results["overlap"][0][:2]) == (11, [1, 5 / 11])
    base_losses, (food_loss, space_loss, mixed_loss) = results["loss"]
    assert base_losses == pytest.approx([math.log(400)] * 3, abs=0.1)
    assert food_loss < mixed_loss < space_loss


def test_a_sample_does_not_depend_on_the_order_of_the_file(project_directory):
    texts = [f"first {text}" for text in make_texts(500, 1)] + [f"last {text}" for text in make_texts(500, 2)]
    Path("forward.txt").write_text("\n".join(texts))
    Path("backward.txt").write_text("\n".join(texts[::-1]))
    results = lit_adapt.domains(
        {"a": "forward.txt", "b": "backward.txt", "sample_texts": 40, "model": "model"}
    )
    assert (results["texts"], results["jaccard"][0][1]) == ([40, 40], 1)
    assert results["loss"][0][0] == results["loss"][0][1]


def test_names_are_escaped_in_tables_and_heat_maps(corpus_arguments, run_cli):
    names = ["[/b] $\\x$ <b>", "v1.2 新闻"]
    status, stdout, _ = run_cli("domains", *(f"{name}=food.jsonl" for name in names), "model=[]")
    assert status == 0
    assert all(stdout.count(name) == 7 for name in names)
    assert {*names, "100.0"} <= set(ElementTree.parse("runs/domains/overlap.svg").getroot().itertext())
    assert not Path("runs/domains/loss.svg").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to compare"),
        (["food.jsonl"], "key=value"),
        (["a=food.jsonl", "a=space.jsonl"], "its files once"),
        (["a=missing.txt"], "no file matches"),
        (["a=empty.txt"], "is empty"),
        (["a=punctuation.txt"], "no words"),
        (["a=food.jsonl", "text=body"], "no column 'body'"),
    ],
)
def test_invalid_arguments_name_the_cause(corpus_arguments, run_cli, arguments, message):
    Path("empty.txt").touch()
    Path("punctuation.txt").write_text("?!")
    status, _, error = run_cli("domains", *arguments, "model=model")
    assert status == 2
    assert message in error
