"""Self-training for entities and answers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import lit_adapt
from lit_adapt import ReaderDataModule, ReaderModule, Span, SpanRecord
from lit_adapt.config.loader import load_config
from lit_adapt.methods.classification.data import InputNoise
from lit_adapt.methods.spans.self_training.soft_labels import StudentDataset
from lit_adapt.methods.spans.self_training.stages import PseudoLabelledRow, select_confident_rows
from lit_adapt.pipeline.graph import make_plan
from tests.support.factories import make_config, make_tokenizer, write_jsonl
from tests.support.span_factories import (
    find_stage_with_key,
    make_entity_rows,
    make_question_rows,
    write_splits,
)

SCHEDULE = "{max_steps: 100, lr: 1e-2, batch_size: 16, validate_every: 100}"


def get_stage_directories(results, kind):
    directories = [Path(stage["dir"]) for stage in results["stages"]]
    return [directory for directory in directories if directory.name.startswith(f"{kind}-")]


@pytest.mark.slow
def test_a_tagger_learns_the_mean_probabilities_of_its_teachers(span_overrides):
    write_splits(make_entity_rows)
    texts = [row["text"] for row in make_entity_rows(1500, 5)]
    # Three sentences exceed max_length, so that the soft labels of most rows are in several windows.
    Path("unlabelled.txt").write_text("\n".join(" ".join(texts[index::500]) for index in range(500)))
    overrides = [
        "task={type: ner, unlabelled: unlabelled.txt}",
        f"steps.finetune={SCHEDULE}",
        f"steps.self_train={SCHEDULE}",
        "steps.finetune.max_length=16",
        "steps.self_train={teacher_seeds: 2, final_steps: 1, final_lr_scale: 1e-6, fallback: false}",
        "arms=[self_train]",
    ]
    results = lit_adapt.train(None, span_overrides + overrides)
    arm = results["arms"]["self_train"]
    assert arm["mean"] > 0.9
    assert arm["self_training"]["ensemble_score"] > 0.9

    (sample_directory,) = get_stage_directories(results, "student_sample")
    (text,) = json.loads((sample_directory / "rows.json").read_text())["rows"][0]
    teachers = [directory / "model" for directory in get_stage_directories(results, "tagger")[:2]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(teachers[0])
    inputs = tokenizer(text, truncation=True, max_length=16, return_tensors="pt")
    models = map(transformers.AutoModelForTokenClassification.from_pretrained, teachers)
    expected = torch.stack([model(**inputs).logits[0, 1:-1].softmax(dim=-1) for model in models]).mean(dim=0)
    (label_directory,) = get_stage_directories(results, "span_pseudo_label")
    actual = np.load(label_directory / "probabilities.npy")[: len(expected)]
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-3)


@pytest.mark.slow
def test_a_tagger_learns_from_a_file_of_teacher_labels_alone(span_overrides):
    test_rows = write_splits(make_entity_rows)
    write_jsonl(Path("labels.jsonl"), [*make_entity_rows(100, 5), test_rows[0]])
    overrides = [
        "task={type: ner, train: null, dev: null, shots: 0}",
        f"steps.self_train={SCHEDULE}",
        "steps.self_train.teacher_labels=labels.jsonl",
        "arms=[self_train]",
    ]
    results = lit_adapt.train(None, span_overrides + overrides)
    assert results["arms"]["self_train"]["mean"] > 0.9
    assert results["corpora"]["self_train"]["evaluation_texts_removed"] >= 1


@pytest.mark.slow
@pytest.mark.parametrize("has_labels", [False, True])
def test_a_reader_learns_from_unlabelled_questions_about_other_contexts(span_overrides, has_labels):
    test_rows = write_splits(make_question_rows)
    write_jsonl(Path("source.jsonl"), make_question_rows(150, 8))
    leaked_rows = [test_rows[0] | {"question": "old " * word_count} for word_count in range(1, 9)]
    write_jsonl(
        Path("unlabelled.jsonl"), [row | {"answers": None} for row in make_question_rows(60, 9) + leaked_rows]
    )
    overrides = [
        "task={type: qa, unlabelled: unlabelled.jsonl}",
        "task.shots=null" if has_labels else "task={train: null, shots: 0}",
        "steps.multitask={files: source.jsonl, max_steps: 60, lr: 1e-2, batch_size: 32}",
        "steps.finetune={max_steps: 1, lr: 1e-4}",
        "steps.self_train={max_steps: 10, lr: 1e-3, final_steps: 1}",
        "steps.self_train={teacher_seeds: 1, rounds: 2, fallback: false}",
        "arms=[multitask+self_train]",
    ]
    results = lit_adapt.train(None, span_overrides + overrides)
    arm = results["arms"]["multitask+self_train"]
    teacher_score = find_stage_with_key(results, "teacher_scores")["teacher_scores"][0]
    assert arm["mean"] > teacher_score - 0.1 > 0.5
    assert len(get_stage_directories(results, "reader_student")) == 2
    (sample_directory,) = get_stage_directories(results, "student_sample")
    contexts = {context for _, context in json.loads((sample_directory / "rows.json").read_text())["rows"]}
    assert contexts
    assert contexts.isdisjoint(row["context"] for row in test_rows)


def test_a_readers_soft_labels_apply_only_to_windows_with_the_answer():
    model = transformers.AutoModelForQuestionAnswering.from_config(make_config("bert")).eval()
    tokenizer = make_tokenizer("wordpiece")
    records = [
        SpanRecord("old", "the moon", (Span(4, 8),), "answer"),
        SpanRecord("old", "the", (), "answer", "", 1),
    ]
    soft_labels = {index: np.random.default_rng(0).dirichlet(np.ones(6 - index), 2).T for index in (0, 1)}
    dataset = StudentDataset(
        ReaderDataModule(tokenizer, [records]).train, soft_labels, 0.5, InputNoise(tokenizer)
    )

    def compute_log_probs(record):
        output = model(**tokenizer(record.query, record.context, return_tensors="pt"))
        return torch.cat([output.start_logits, output.end_logits]).log_softmax(dim=-1).T.detach().numpy()

    sharpened = soft_labels[0] ** 2 / (soft_labels[0] ** 2).sum(axis=0)
    expected = -(sharpened * compute_log_probs(records[0])).sum() - compute_log_probs(records[1])[0].sum()
    actual = ReaderModule(model).compute_loss_sum(dataset.collate(np.arange(2), 0))
    assert actual.item() == pytest.approx(expected / 2, rel=1e-5)


def plan_stages(overrides, kind):
    plan = make_plan(load_config(None, [*overrides, "task.type=ner"]), download=False)
    return [stage for stage in plan.stages if stage.kind == kind]


@pytest.mark.parametrize(("overrides", "expected_lr"), [([], 7e-4), (["steps.self_train.lr=1e-3"], 1e-3)])
def test_inherited_lora_scales_only_the_students_default_lr(base_overrides, overrides, expected_lr):
    write_splits(make_entity_rows)
    overrides = [*base_overrides, "arms=[self_train]", "steps.finetune.lora_rank=2", *overrides]
    (student,) = plan_stages(overrides, "tagger_student")
    assert student.arguments.settings.lora_rank == 2
    assert student.arguments.settings.lr == expected_lr


def test_later_rounds_relabel_the_texts_of_a_file_of_teacher_labels(base_overrides):
    write_splits(make_entity_rows)
    write_jsonl(Path("labels.jsonl"), rows := make_entity_rows(5, 7))
    overrides = [
        "arms=[self_train]",
        "domain.files=[]",
        "steps.self_train={teacher_labels: labels.jsonl, rounds: 2}",
    ]
    (sample,) = plan_stages(base_overrides + overrides, "student_sample")
    assert list(sample.arguments.source) == [row["text"] for row in rows]


def test_confident_rows_preserve_the_rate_of_empty_rows():
    confidences = [[0.9], [], [0.5, 0.6], [0.99, 0.7], [], [0.1]]
    rows = [
        PseudoLabelledRow([str(index)], [Span(0, 1, "x", confidence) for confidence in row])
        for index, row in enumerate(confidences)
    ]
    assert select_confident_rows(rows, 0.5) == [rows[0], rows[1], rows[3]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["domain.files=[]"], "needs unlabelled text"),
        (["task.shots=0"], "no labelled rows for its teachers"),
        (["steps.self_train.teachers=[mrc]"], "mrc is not a tagger"),
        (["steps.self_train.teacher_labels=other.jsonl"], "has the type 'item', which the task lacks"),
        (["steps.self_train.teacher_labels=questions.jsonl"], "does not hold rows of task.type=ner"),
        (
            ["task={type: qa, train: questions.jsonl, dev: null, test: null, unlabelled: domain.txt}"],
            "must hold questions",
        ),
    ],
)
def test_invalid_settings_are_rejected_before_training(span_overrides, overrides, message):
    write_splits(make_entity_rows)
    write_jsonl(Path("other.jsonl"), make_entity_rows(5, 7, label="item"))
    write_jsonl(Path("questions.jsonl"), make_question_rows(20, 6))
    with pytest.raises(lit_adapt.UserError, match=message):
        lit_adapt.train(None, [*span_overrides, "task.type=ner", "arms=[self_train]", *overrides])
