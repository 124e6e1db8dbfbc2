"""`lit-adapt evaluate` and `predict --probabilities`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score, precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

import lit_adapt
from tests.support.factories import make_multilabel_rows, make_rows, read_jsonl, save_model, write_jsonl
from tests.support.span_factories import make_entity_rows, make_question_rows, write_splits


@pytest.fixture
def model_directory(base_overrides):
    """A `tfidf` model that was trained with the label column `topic`, moved away from its run and cache."""
    for name in ("train", "dev", "test"):
        rows = [{"text": row["text"], "topic": row["label"]} for row in read_jsonl(f"{name}.jsonl")]
        write_jsonl(Path(f"{name}.jsonl"), rows)
    lit_adapt.train(None, [*base_overrides, "arms=[tfidf]", "task.label=topic"])
    shutil.move("run/models/tfidf", "exported")
    for directory in ("run", "runs"):
        shutil.rmtree(directory)
    return "exported"


def make_length_rows(row_count, seed):
    return [row | {"label": len(row["text"])} for row in make_rows(row_count, seed)]


def test_scores_equal_scikit_learns_and_the_interval_equals_the_binomial(model_directory, run_cli):
    rows = [{"text": row["text"], "topic": row["label"]} for row in make_rows(600, 7)]
    for row in rows[::4]:
        row["topic"] = "food"
    write_jsonl(Path("new.jsonl"), rows)

    status, output, _ = run_cli("evaluate", model_directory, "new.jsonl", "--json")

    results = json.loads(output)
    assert (status, results["rows"]) == (0, 600)
    gold = [row["topic"] for row in rows]
    predicted = lit_adapt.load(model_directory).predict(rows)
    assert results["metrics"]["macro_f1"] == pytest.approx(f1_score(gold, predicted, average="macro"))
    label_scores = [list(scores.values()) for scores in results["labels"].values()]
    assert np.transpose(label_scores) == pytest.approx(
        np.array(precision_recall_fscore_support(gold, predicted))
    )
    interval = stats.binomtest(int(np.equal(gold, predicted).sum()), 600).proportion_ci(method="wilson")
    assert results["intervals"]["accuracy"] == pytest.approx(list(interval), abs=0.006)
    assert not Path("runs").exists()
    assert f"{results['metrics']['accuracy']:.1%}" in run_cli("evaluate", model_directory, "new.jsonl")[1]


def test_file_dataframe_and_rows_give_the_same_result(model_directory, run_cli):
    pandas = pytest.importorskip("pandas")
    rows = read_jsonl("test.jsonl")
    expected = lit_adapt.evaluate(model_directory, "test.jsonl")
    assert lit_adapt.evaluate(lit_adapt.load(model_directory), rows) == expected
    table = pandas.DataFrame(rows).rename(columns={"text": "body", "topic": "gold"})
    assert lit_adapt.evaluate(model_directory, table, {"task.text": "body", "task.label": "gold"}) == expected
    table.to_csv("renamed.csv", index=False)
    for options in (["--label", "gold", "--text", "body"], ["task.label=gold", "task.text=body"]):
        assert (
            json.loads(run_cli("evaluate", model_directory, "renamed.csv", "--json", *options)[1]) == expected
        )


def test_perfect_score_has_a_nonempty_interval_and_single_class_data_is_accepted(model_directory):
    rows = [row for row in read_jsonl("test.jsonl") if row["topic"] == "food"]
    results = lit_adapt.evaluate(model_directory, rows)
    assert results["metrics"]["accuracy"] == 1
    assert results["intervals"]["accuracy"] == pytest.approx([1 - 3 / 20, 1])
    assert results["labels"]["space"]["support"] == 0


@pytest.mark.parametrize(
    ("content", "option", "message"),
    [
        ("text,topic\nmoon,space\nsoup,art\n", "--json", "line 3: the model has no label 'art'"),
        ("text,label\nmoon,space\n", "--json", "no column 'topic'"),
        ("text,topic\n", "--json", "is empty"),
        ("text,topic\nmoon,space\n", "task.lable=topic", "Did you mean task.label?"),
        ("text,title,topic\nmoon,star,space\n", "task.text=[text,title]", "same number of columns"),
    ],
)
def test_invalid_input_exits_2_and_names_the_cause(model_directory, run_cli, content, option, message):
    Path("new.csv").write_text(content)
    status, output, error = run_cli("evaluate", model_directory, "new.csv", option)
    assert (status, output) == (2, "")
    assert message in error


@pytest.mark.parametrize("command", ["evaluate", "predict"])
def test_metadata_without_a_kind_exits_2(project_directory, run_cli, command):
    Path("model/lit_adapt.json").write_text('{"format": 1}')
    status, _, error = run_cli(command, "model", "test.jsonl")
    assert (status, "lacks kind or text" in error) == (2, True)


@pytest.mark.parametrize(
    ("task_type", "make_task_rows", "overrides"),
    [
        ("multilabel", make_multilabel_rows, ["arms=[tfidf]"]),
        ("regression", make_length_rows, ["arms=[tfidf]"]),
        ("ner", make_entity_rows, ["arms=[base]", "steps.finetune={max_steps: 30, lr: 5e-3}"]),
        ("qa", make_question_rows, ["arms=[base]", "steps.finetune={max_steps: 10, lr: 5e-3}"]),
        (
            "seq2seq",
            make_rows,
            ["arms=[base]", "task.max_target_length=4", "steps.finetune={max_steps: 25, lr: 1e-2}"],
        ),
    ],
)
def test_every_task_type_gets_the_scores_of_its_run(
    base_overrides, run_cli, task_type, make_task_rows, overrides
):
    rows = write_splits(make_task_rows)
    if task_type == "seq2seq":
        save_model("model", "t5")
    (arm,) = lit_adapt.train(None, [*base_overrides, f"task.type={task_type}", *overrides])["arms"].values()

    results = lit_adapt.evaluate(arm["model"], "test.jsonl")

    assert any(results["metrics"].values())
    assert results["metrics"] == pytest.approx(arm["means"])
    assert results["intervals"].keys() == results["metrics"].keys()
    assert run_cli("evaluate", arm["model"], "test.jsonl")[0] == 0
    if task_type == "ner":
        assert {name: scores["f1"] for name, scores in results["labels"].items()} == pytest.approx(
            {name: scores["f1"] for name, scores in arm["types"].items()}
        )
    if task_type == "multilabel":
        binarizer = MultiLabelBinarizer()
        gold = binarizer.fit_transform([row["label"] for row in rows])
        predicted = binarizer.transform(lit_adapt.load(arm["model"]).predict(rows))
        assert [scores["support"] for scores in results["labels"].values()] == gold.sum(axis=0).tolist()
        expected_f1 = f1_score(gold, predicted, average=None)
        assert [scores["f1"] for scores in results["labels"].values()] == pytest.approx(expected_f1)
    else:
        status, _, error = run_cli("predict", arm["model"], "test.jsonl", "--probabilities")
        assert (status, "no label probabilities" in error) == (2, True)


def test_probabilities_are_an_object_in_json_and_columns_in_a_table(model_directory, run_cli):
    model = lit_adapt.load(model_directory)
    expected = model.predict_proba(read_jsonl("test.jsonl"))

    _, output, _ = run_cli("predict", model_directory, "test.jsonl", "--probabilities")
    run_cli("predict", model_directory, "test.jsonl", "--probabilities", "-o", "out.csv")

    json_rows = map(json.loads, output.splitlines())
    json_probabilities = [[row["probabilities"][label] for label in model.labels] for row in json_rows]
    with open("out.csv", newline="") as file:
        csv_probabilities = [
            [float(row[f"probability_{label}"]) for label in model.labels] for row in csv.DictReader(file)
        ]
    assert json_probabilities == csv_probabilities
    assert np.array(json_probabilities) == pytest.approx(expected, abs=1e-6)


def test_label_that_training_declared_is_not_read_as_a_missing_value(base_overrides):
    def make_region_rows(row_count, seed):
        return [row | {"label": row["label"].replace("food", "NA")} for row in make_rows(row_count, seed)]

    write_splits(make_region_rows)
    lit_adapt.train(None, [*base_overrides, "arms=[tfidf]", "task.labels=[NA,space,sport]"])
    assert lit_adapt.evaluate("run/models/tfidf", "test.jsonl")["labels"]["NA"]["support"] == 10
