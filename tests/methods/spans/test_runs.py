"""End-to-end runs for entities and answers, on tiny models."""

import json
import signal
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lit_adapt
from lit_adapt import interrupts
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.methods.spans import predictor as predictor_module
from lit_adapt.methods.spans.tagging import get_tag_names, make_tag_names
from lit_adapt.metrics.spans import score_answer
from lit_adapt.predictors.layout import read_metadata
from tests.support.factories import make_model, read_jsonl, save_model, write_jsonl
from tests.support.span_factories import (
    SCHEDULE,
    find_stage_with_key,
    make_entity_rows,
    make_question_rows,
    write_splits,
)

pytestmark = pytest.mark.slow


def test_tagging_finds_entities_in_raw_text_and_its_export_loads_in_transformers(span_overrides, run_cli):
    rows = write_splits(make_entity_rows)
    write_jsonl(Path("dev.jsonl"), [*make_entity_rows(20, 1), *[{"text": "", "entities": []}] * 300])
    status, stdout, _ = run_cli(
        "train",
        *span_overrides,
        "task.type=ner",
        "arms=[base]",
        f"steps.finetune={SCHEDULE}",
        "steps.finetune.max_length=16",
    )
    arm = json.loads(Path("run/results.json").read_text())["arms"]["base"]
    assert status == 0
    assert arm["mean"] > 0.95
    assert "F1 by type" in stdout
    assert sum(entry["gold"] for entry in arm["types"].values()) == 60

    long_text = "\n  ".join(row["text"] for row in rows[:6])
    (predicted,) = lit_adapt.load(arm["model"]).predict([long_text])
    assert [(long_text[entity["start"] : entity["end"]], entity["label"]) for entity in predicted] == [
        (row["text"][start:end], label) for row in rows[:6] for start, end, label in row["entities"]
    ]
    pipeline = transformers.pipeline("token-classification", arm["model"], aggregation_strategy="simple")
    assert [(entity["end"], entity["entity_group"]) for entity in pipeline(rows[0]["text"])] == [
        tuple(entity[1:]) for entity in rows[0]["entities"]
    ]
    Path("new.txt").write_text("the O\nmoon O\nof O\n")
    assert json.loads(run_cli("predict", arm["model"], "new.txt")[1])["prediction"][0]["text"] == "moon"


def test_mrc_recovers_the_nested_entities_that_tagging_cannot(span_overrides, run_cli):
    rows = write_splits(make_entity_rows, nested=True, label="part")
    overrides = [
        "task.type=ner",
        "arms=[base,mrc]",
        f"steps.mrc={SCHEDULE}",
        "steps.mrc.max_steps=200",
        "steps.mrc.validate_every=200",
    ]
    overrides += [
        "task.descriptions={part: old, pair: new}",
        "steps.finetune={max_steps: 30, lr: 1e-2}",
    ]
    arms = lit_adapt.train(None, span_overrides + overrides)["arms"]
    assert arms["mrc"]["means"]["nested_recall"] > 0.8
    assert arms["base"]["means"]["nested_recall"] == 0 < arms["base"]["mean"]

    lines = run_cli("predict", arms["mrc"]["model"], "test.jsonl", "--types", "piece=old")[1].splitlines()
    predicted = {
        (index, entity["start"], entity["end"], entity["label"])
        for index, line in enumerate(lines)
        for entity in json.loads(line)["prediction"]
    }
    expected = {
        (index, *entity[:2], "piece")
        for index, row in enumerate(rows)
        for entity in row["entities"]
        if entity[2] == "part"
    }
    assert len(predicted & expected) > 0.7 * len(predicted | expected)


def test_qa_answers_or_abstains_and_its_export_loads_in_transformers(span_overrides):
    rows = write_splits(make_question_rows, unanswerable=True)
    arm = lit_adapt.train(
        None,
        [
            *span_overrides,
            "task.type=qa",
            "arms=[base]",
            f"steps.finetune={SCHEDULE}",
            "steps.finetune.max_steps=150",
        ],
    )["arms"]["base"]
    answers = lit_adapt.load(arm["model"]).predict([(row["question"], row["context"]) for row in rows])
    scores = [
        score_answer([reference["text"] for reference in row["answers"]], answer["text"])[0]
        for row, answer in zip(rows, answers, strict=True)
    ]
    assert arm["mean"] == pytest.approx(sum(scores) / len(scores))
    assert arm["mean"] > 0.8
    assert {answer["start"] is None for answer in answers} == {True, False}

    model, loading_info = transformers.AutoModelForQuestionAnswering.from_pretrained(
        arm["model"], output_loading_info=True
    )
    row, answer = max(zip(rows, answers, strict=True), key=lambda pair: pair[1]["confidence"] or 0)
    encoded = transformers.AutoTokenizer.from_pretrained(arm["model"])(
        row["question"], row["context"], return_tensors="pt"
    )
    assert not any(loading_info.values())
    assert row["context"][answer["start"] : answer["end"]] == answer["text"]
    assert encoded.char_to_token(0, answer["start"], 1) == model(**encoded).start_logits.argmax()


def test_a_reader_trains_without_the_answers_that_are_not_in_their_context(span_overrides):
    rows = write_splits(make_question_rows)
    unlocated_rows = [row | {"answers": "elsewhere"} for row in rows]
    write_jsonl(Path("train.jsonl"), [*make_question_rows(5, 0), *unlocated_rows[:2]])
    overrides = [*span_overrides, "task.type=qa", "arms=[base]", "steps.finetune.max_steps=1"]
    assert (
        find_stage_with_key(lit_adapt.train(None, overrides), "unlocated_answers")["unlocated_answers"] == 2
    )
    write_jsonl(Path("train.jsonl"), unlocated_rows)
    with pytest.raises(lit_adapt.UserError, match="30 of 30 answers do not occur"):
        lit_adapt.train(None, overrides)


def test_multitask_keeps_its_heads_and_fills_a_transfer_matrix(span_overrides, run_cli):
    rows = write_splits(make_entity_rows, label="thing")
    write_jsonl(Path("source.jsonl"), [*make_entity_rows(150, 5, label="thing"), rows[0]])
    write_jsonl(Path("questions.jsonl"), make_question_rows(20, 6))
    write_jsonl(Path("other.jsonl"), make_entity_rows(20, 7, label="item"))
    overrides = ["task.type=ner", "task.descriptions={thing: every}", "task.more_tests.other=other.jsonl"]
    overrides += [
        f"steps.multitask={SCHEDULE}",
        "steps.multitask={files: [source.jsonl, questions.jsonl], weights: [9, 1]}",
    ]
    overrides += [
        "steps.mrc={max_steps: 1, lr: 1e-9, min_confidence: 0.3}",
        "arms=[mrc,multitask+mrc,multitask+zero_shot]",
    ]
    results = lit_adapt.train(None, span_overrides + overrides)
    arms = results["arms"]
    assert (
        arms["multitask+mrc"]["mean"] == arms["multitask+zero_shot"]["mean"] > 0.7 > 0.1 > arms["mrc"]["mean"]
    )
    assert results["corpora"]["multitask"]["evaluation_texts_removed"] >= 1
    assert (
        f"{100 * arms['multitask+mrc']['more_tests']['other']:.1f}</text>"
        in Path("run/transfer.svg").read_text()
    )
    assert "micro_f1 on each test set" in run_cli("report", "run")[1]


def test_finetune_continues_a_source_taggers_head_for_the_shared_types(span_overrides):
    write_splits(make_entity_rows)
    source_types = {"food": "FOOD", "space": "SKY", "sport": "MISC"}
    source_rows = [
        row | {"entities": [[start, end, source_types[label]] for start, end, label in row["entities"]]}
        for row in make_entity_rows(150, 5)
    ]
    write_jsonl(Path("source.jsonl"), source_rows)
    overrides = [
        "task={type: ner, descriptions: {space: sky}}",
        f"steps.multitask={SCHEDULE}",
        "steps.multitask={files: source.jsonl, head: tagger}",
        "steps.finetune={max_steps: 1, lr: 1e-9}",
        "arms=[base,multitask]",
    ]
    results = lit_adapt.train(None, span_overrides + overrides)
    arms = results["arms"]
    scores = {label: entry["f1"] for label, entry in arms["multitask"]["types"].items()}
    assert min(scores["food"], scores["space"]) > 0.9 > arms["base"]["mean"]

    def read_output_rows(model_directory):
        model = transformers.AutoModelForTokenClassification.from_pretrained(model_directory)
        return dict(zip(get_tag_names(model), model.classifier.weight.detach(), strict=True))

    # An untrained tag is the argmax wherever all trained tags are improbable, so compare weights, not F1.
    source_stage = next(stage for stage in results["stages"] if stage["name"] == "multitask")
    source_output_rows = read_output_rows(Path(source_stage["dir"], "model"))
    inherited_tags = {
        tag: source_tag
        for tag, row in read_output_rows(arms["multitask"]["model"]).items()
        for source_tag, source_row in source_output_rows.items()
        if torch.allclose(row, source_row, atol=1e-6)
    }
    assert inherited_tags == dict(
        zip(make_tag_names(["food", "space"]), make_tag_names(["FOOD", "SKY"]), strict=True)
    )
    assert "MISC" not in lit_adapt.load(arms["multitask"]["model"]).labels


def test_the_exported_threshold_is_the_one_selected_for_the_best_weights(span_overrides):
    write_splits(make_entity_rows)
    overrides = [
        "task={type: ner, test: null}",
        "steps.mrc={max_steps: 12, lr: 3e-3, validate_every: 2, patience: 9}",
        "steps.fixed={like: mrc, min_confidence: 0.9}",
        "arms=[mrc,fixed]",
    ]
    results = lit_adapt.train(None, span_overrides + overrides)
    selected_threshold, fixed_threshold = (
        lit_adapt.load(arm["model"]).decoder.threshold for arm in results["arms"].values()
    )
    assert selected_threshold < 0.3 < fixed_threshold == 0.9
    assert results["arms"]["mrc"]["mean"] == pytest.approx(
        find_stage_with_key(results, "dev_score")["dev_score"]
    )
    assert results["arms"]["mrc"]["mean"] > results["arms"]["fixed"]["mean"]


SYNNET_OVERRIDES = [
    "task={type: qa, shots: 0, train: null, dev: null}",
    "steps.synnet={files: source.jsonl, generator_model: t5, paragraphs: 20, max_steps: 10, average: 2}",
    "arms=[synnet+zero_shot]",
]


@pytest.fixture
def synnet_overrides(span_overrides):
    save_model("t5", "t5")
    make_model("t5").save_pretrained("t5")
    write_splits(make_question_rows)
    write_jsonl(Path("source.jsonl"), make_question_rows(150, 8))
    Path("domain.txt").write_text("\n".join(row["text"] for row in make_entity_rows(40, 9)))
    return [*span_overrides, *SYNNET_OVERRIDES]


def test_synnet_keeps_the_questions_that_its_reader_answers(synnet_overrides, run_cli):
    schedules = [f"steps.synnet.{stage}={SCHEDULE}" for stage in ("reader", "tagger", "generator")]
    control_overrides = [
        "steps.control={like: synnet, use_synthetic: false}",
        "arms=[control+zero_shot,synnet+zero_shot]",
    ]
    short_schedules = [
        "steps.synnet={tagger: {max_steps: 30}, generator: {max_steps: 20, max_length: 24}, max_steps: null}"
    ]
    results = lit_adapt.train(None, synnet_overrides + schedules + control_overrides + short_schedules)
    synthesis = find_stage_with_key(results, "generated")
    stages = {stage["name"]: stage for stage in results["stages"]}
    rows = read_jsonl(Path(synthesis["dir"], "synthetic.jsonl"))
    assert 0 < len(rows) == synthesis["kept"] < synthesis["generated"] <= 20 * 3 * 3
    assert all(row["model_generated"] and row["context"] in Path("domain.txt").read_text() for row in rows)
    source_reader = lit_adapt.load(Path(stages["control reader"]["dir"], "model"))
    for row, answer in zip(
        rows, source_reader.predict([(row["question"], row["context"]) for row in rows]), strict=True
    ):
        assert score_answer([row["spans"][0]["text"]], answer["text"])[0] >= 0.8
    assert stages["control"]["updates"] == stages["synnet"]["updates"]
    assert stages["control"]["tokens"] != stages["synnet"]["tokens"]
    assert len(lit_adapt.load("run/models/synnet+zero_shot").models) == 2
    assert f"kept {synthesis['kept']} of" in run_cli("report", "run")[1]


def test_synnet_labels_entities_and_drops_uncertain_texts(span_overrides):
    write_splits(make_entity_rows, label="thing")
    write_jsonl(Path("source.jsonl"), make_entity_rows(150, 5, label="thing"))
    overrides = [
        "task={type: ner, descriptions: {thing: old}}",
        "arms=[synnet+zero_shot]",
    ]
    overrides += [f"steps.synnet={{files: source.jsonl, paragraphs: 30, max_steps: 5, reader: {SCHEDULE}}}"]
    synthesis = find_stage_with_key(lit_adapt.train(None, span_overrides + overrides), "generated")
    assert 0 < synthesis["with_spans"] <= synthesis["kept"] < synthesis["generated"] == 30


MULTITASK_OVERRIDES = [
    "task.type=ner",
    "arms=[multitask+mrc,multitask]",
    "steps.multitask={files: [source.jsonl, questions.jsonl], reweight: true}",
    *(f"steps.{step}={{max_steps: 4, batch_size: 7, lr: 1e-4}}" for step in ("multitask", "mrc", "finetune")),
]


@pytest.fixture
def multitask_overrides(span_overrides):
    write_splits(make_entity_rows)
    write_jsonl(Path("source.jsonl"), make_entity_rows(3, 5))
    # The second batch of these has one row, so that one of two ranks has an empty shard.
    write_jsonl(Path("questions.jsonl"), make_question_rows(8, 6))
    return [*span_overrides, *MULTITASK_OVERRIDES]


def load_stage_weights(results):
    directories = [Path(stage["dir"], "model") for stage in results["stages"] if "tokens" in stage]
    return [load_file(path) for directory in directories for path in sorted(directory.glob("*.safetensors"))]


def train_with_interruptions(monkeypatch, overrides):
    """Train with a SIGTERM before each stage's last update. Return the results and the number of signals."""

    def send_signal(module, *_):
        if module.global_step == module.trainer.max_steps - 1:
            interrupts.record_signal(signal.SIGTERM)

    monkeypatch.setattr(lightning.LightningModule, "on_train_batch_end", send_signal)
    for interruption_count in range(9):
        try:
            return lit_adapt.train(None, overrides), interruption_count
        except interrupts.Interrupted:
            continue
    raise AssertionError("Training did not finish in 9 attempts.")


def test_span_stages_resume_exactly(multitask_overrides, monkeypatch):
    uninterrupted = lit_adapt.train(None, [*multitask_overrides, "cache_dir=uninterrupted"])
    resumed, interruption_count = train_with_interruptions(monkeypatch, multitask_overrides)
    assert interruption_count == 3
    torch.testing.assert_close(load_stage_weights(resumed), load_stage_weights(uninterrupted), rtol=0, atol=0)


def test_synnets_stages_and_snapshots_resume_exactly(synnet_overrides, monkeypatch):
    overrides = [*synnet_overrides, "steps.synnet={paragraphs: 2, threshold: 0, max_steps: 4}"]
    overrides += [f"steps.synnet.{stage}.max_steps=2" for stage in ("reader", "tagger", "generator")]
    uninterrupted = lit_adapt.train(None, [*overrides, "cache_dir=uninterrupted"])
    resumed, interruption_count = train_with_interruptions(monkeypatch, overrides)
    assert interruption_count == 4
    torch.testing.assert_close(load_stage_weights(resumed), load_stage_weights(uninterrupted), rtol=0, atol=0)


def test_two_ranks_train_and_validate_span_stages_as_one_does(multitask_overrides):
    single_rank = lit_adapt.train(None, [*multitask_overrides, "cache_dir=one"])
    two_ranks = lit_adapt.train(None, [*multitask_overrides, "trainer.devices=2", "trainer.strategy=ddp"])
    torch.testing.assert_close(
        load_stage_weights(two_ranks), load_stage_weights(single_rank), rtol=0, atol=2e-5
    )
    for actual_stage, expected_stage in zip(two_ranks["stages"], single_rank["stages"], strict=True):
        assert actual_stage.get("tokens") == expected_stage.get("tokens")
        for actual, expected in zip(
            actual_stage.get("validations", ()), expected_stage.get("validations", ()), strict=True
        ):
            assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-4)


def test_two_ranks_train_synnets_stages_as_one_does(synnet_overrides):
    overrides = [*synnet_overrides, "steps.synnet={paragraphs: 2, threshold: 0, max_steps: 4}"]
    overrides += [f"steps.synnet.{stage}.max_steps=2" for stage in ("reader", "tagger", "generator")]
    for name in ("model", "t5"):
        path = Path(name, "config.json")
        config = json.loads(path.read_text())
        path.write_text(json.dumps(config | {key: 0.0 for key in config if "dropout" in key}))
    single_rank = lit_adapt.train(None, [*overrides, "cache_dir=one"])
    two_ranks = lit_adapt.train(None, [*overrides, "trainer.devices=2", "trainer.strategy=ddp"])
    assert len(load_stage_weights(two_ranks)) >= 4
    torch.testing.assert_close(
        load_stage_weights(two_ranks), load_stage_weights(single_rank), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["arms=[multitask+tapt]"], "tapt needs the language-model head"),
        (["arms=[mrc]", "task.shots=0"], "task.shots is 0"),
        (["arms=[zero_shot]"], "Put `multitask` before"),
        (["arms=[multitask+zero_shot]", "steps.multitask.files=questions.jsonl"], "trained on entities"),
        (
            [
                "arms=[multitask+zero_shot]",
                "steps.multitask={files: source.jsonl, head: tagger, reweight: false}",
            ],
            "head=reader",
        ),
        (["steps.multitask={head: tagger, reweight: false}"], "head=tagger needs entity files only"),
        (["arms=[synnet]", "steps.synnet.files=questions.jsonl"], "must all hold entities"),
        (["steps.multitask.files=test.jsonl"], "Every row of test.jsonl is also in dev, test"),
        (["task.type=qa", "arms=[base]"], "it has no 'question'"),
    ],
)
def test_invalid_settings_are_rejected_before_training(multitask_overrides, overrides, message):
    with pytest.raises(lit_adapt.UserError, match=message):
        lit_adapt.train(None, multitask_overrides + overrides)
    assert not list(Path("runs").glob(".cache/stages/*"))


def test_a_readers_snapshots_give_the_same_answers_with_projections_stored_in_bf16(
    span_overrides, monkeypatch
):
    rows = write_splits(make_question_rows)
    results = lit_adapt.train(None, [*span_overrides, "task.type=qa", "arms=[base]"])
    directory = Path(results["arms"]["base"]["model"])
    weights = load_file(directory / "model.safetensors")
    save_file({name: 2 * weight for name, weight in weights.items()}, directory / "snapshot-1.safetensors")
    texts = [(row["question"], row["context"]) for row in rows]
    arguments = directory, read_metadata(directory), TrainerConfig(accelerator="cpu", precision="bf16-mixed")

    predictor = predictor_module.ReaderPredictor(*arguments)
    monkeypatch.setattr(predictor_module, "prepare_for_inference", lambda model, _: model)
    assert predictor.predict(texts) == predictor_module.ReaderPredictor(*arguments).predict(texts)
    dtypes = [{weight.dtype for weight in model.parameters()} for model in predictor.models]
    assert dtypes == [{torch.float32, torch.bfloat16}] * 2
