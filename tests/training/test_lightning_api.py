"""The modules under a user's own Trainer and DataLoader, and the user's callbacks and loggers in a run."""

import copy
import csv
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

import lit_adapt
from lit_adapt import ClsFinetuneModule, FinetuneStep, MLMAdaptModule, MLMStep, UserError
from lit_adapt.config.loader import load_config
from lit_adapt.methods.spans.reader import SpanScorer
from lit_adapt.pipeline.graph import make_plan
from lit_adapt.training.loggers.history import read_metrics
from tests.support.factories import (
    TOPIC_WORDS,
    make_config,
    make_model,
    make_rows,
    make_texts,
    make_tokenizer,
)
from tests.support.reference_models import assert_same_gradients, perturb_weights

TRAINER_OPTIONS = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def make_labelled_loader(row_count, seed):
    tokenizer = make_tokenizer()
    rows = [
        {**tokenizer(row["text"]), "label": list(TOPIC_WORDS).index(row["label"])}
        for row in make_rows(row_count, seed)
    ]
    return DataLoader(rows, batch_size=16, collate_fn=transformers.DataCollatorWithPadding(tokenizer))


def assert_transformers_loss(module, reference, batch):
    micro_batch = module.convert_padded_batch(batch)
    loss = module.compute_loss_sum(micro_batch) / len(micro_batch.targets)
    assert_same_gradients(module.model, loss, reference, reference(**batch).loss)


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("family", "style"), [("bert", "encoder"), ("gpt2", "decoder"), ("t5", "t5")])
def test_a_collators_batch_has_the_language_model_loss_of_transformers(family, style):
    tokenizer = make_tokenizer(style=style)
    tokenizer.pad_token = "<pad>"
    reference = perturb_weights(make_model(family))
    rows = [dict(tokenizer(text)) for text in make_texts(8, 1)]
    if family == "t5":
        rows = [row | {"labels": row["input_ids"][2:]} for row in rows]
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    else:
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=family == "bert")
    assert_transformers_loss(MLMAdaptModule(copy.deepcopy(reference)), reference, collator(rows))


@pytest.mark.parametrize(("problem_type", "label_count"), [(None, 3), ("regression", 1)])
def test_a_collators_batch_has_the_classifier_loss_of_transformers(problem_type, label_count):
    reference = perturb_weights(
        make_model("roberta", "cls", problem_type=problem_type, num_labels=label_count)
    )
    module = ClsFinetuneModule(copy.deepcopy(reference))
    batch = next(iter(make_labelled_loader(8, 1)))
    if problem_type:
        batch["labels"] = batch["labels"].float()
    assert_transformers_loss(module, reference, batch)


def test_a_classifier_fits_tests_and_predicts_on_an_ordinary_loader(tmp_path):
    module = ClsFinetuneModule(make_model("modernbert", "cls"), FinetuneStep(lr=5e-3))
    trainer = lightning.Trainer(max_epochs=15, **TRAINER_OPTIONS)
    trainer.fit(module, make_labelled_loader(48, 1))
    test_loader = make_labelled_loader(30, 2)
    (metrics,) = trainer.test(module, test_loader, verbose=False)
    logits = torch.cat(trainer.predict(module, test_loader))
    labels = torch.cat([batch["labels"] for batch in test_loader])
    assert metrics["test_accuracy"] == pytest.approx((logits.argmax(dim=1) == labels).float().mean().item())
    assert metrics["test_loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, labels).item(), 1e-4
    )
    assert metrics["test_accuracy"] > 0.8

    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["hyper_parameters"]["lr"] == 5e-3
    loaded_module = ClsFinetuneModule.load_from_checkpoint(
        tmp_path / "last.ckpt", model=make_model("modernbert", "cls")
    )
    torch.testing.assert_close(loaded_module.eval()(**next(iter(test_loader))).logits, logits[:16])


def predict_batch(module, batch):
    (predictions,) = lightning.Trainer(**TRAINER_OPTIONS).predict(
        module, DataLoader([batch], batch_size=None)
    )
    return predictions


def make_padded_batch(style="encoder"):
    return dict(make_tokenizer(style=style)(make_texts(4, 1), padding=True, return_tensors="pt"))


def test_an_encoder_decoder_predicts_by_generation():
    model = make_model("t5").eval()
    model.generation_config.max_new_tokens = 4
    batch = make_padded_batch("t5")
    expected = model.generate(**batch)
    assert torch.equal(predict_batch(MLMAdaptModule(model), batch), expected)


def test_a_regression_predicts_in_the_units_of_its_targets():
    model = make_model("roberta", "cls", problem_type="regression", num_labels=1)
    module = ClsFinetuneModule(model, targets=np.array([[90.0], [110.0]]))
    batch = make_padded_batch()
    actual = predict_batch(module, batch)
    module.finish()
    torch.testing.assert_close(actual, model.eval()(**batch).logits)
    assert actual.min() > 90


def test_a_reader_predicts_start_and_end_logits():
    model = transformers.AutoModelForQuestionAnswering.from_config(make_config("roberta"))
    batch = make_padded_batch()
    actual = predict_batch(lit_adapt.ReaderModule(model), batch)
    expected = model.eval()(**batch)
    torch.testing.assert_close(actual.unbind(-1), (expected.start_logits, expected.end_logits))


def test_vampire_predicts_topic_proportions_that_ignore_padding():
    module = lit_adapt.VampireModule(torch.ones(9), lit_adapt.VampireStep(topics=3))
    input_ids = torch.tensor([[4, 5, 6], [7, 0, 0]])
    actual = predict_batch(module, {"input_ids": input_ids, "attention_mask": input_ids > 0})
    torch.testing.assert_close(actual.sum(dim=1), torch.ones(2))
    torch.testing.assert_close(actual[1:], predict_batch(module, {"input_ids": input_ids[1:, :1]}))


def test_prediction_rejects_the_loader_of_a_data_module(tmp_path):
    store, _ = lit_adapt.tokenize_examples(make_texts(4, 1), make_tokenizer(), tmp_path, max_length=64)
    data_module = lit_adapt.TaskDataModule((store, [0] * 4), (store, [0] * 4))
    module = ClsFinetuneModule(make_model("bert", "cls"))
    with pytest.raises(UserError, match="not a DataModule's loader"):
        lightning.Trainer(**TRAINER_OPTIONS).predict(module, data_module.val_dataloader())


def test_testing_a_reader_scores_the_given_loader_and_retains_its_threshold():
    model = transformers.AutoModelForQuestionAnswering.from_config(make_config("roberta"))
    model.span_scorer = SpanScorer(32, 0.1)
    module = lit_adapt.ReaderModule(model)
    module.threshold.fill_(0.123)  # not a value that validation can select
    records = [
        lit_adapt.SpanRecord("food", "old soup and bread", (lit_adapt.Span(4, 8, "food"),), label="food")
    ]
    loader = lit_adapt.ReaderDataModule(make_tokenizer(), [records], records).val_dataloader()
    (metrics,) = lightning.Trainer(**TRAINER_OPTIONS).test(module, loader, verbose=False)
    assert {"test_loss", "test_micro_f1"} <= metrics.keys()
    assert module.get_decoder().threshold == 0.123


def test_a_batch_without_labels_names_the_missing_key():
    loader = DataLoader([{"input_ids": torch.tensor([0, 9, 2])}])
    with pytest.raises(UserError, match=r"input_ids and labels, got the keys \['input_ids'\]"):
        lightning.Trainer(max_steps=1, **TRAINER_OPTIONS).fit(
            MLMAdaptModule(make_model("bert"), MLMStep()), loader
        )


def test_train_passes_callbacks_and_a_logger_to_every_training_stage(base_overrides):
    class ModuleRecorder(lightning.Callback):
        def on_train_start(self, trainer, module):
            module_names.append(type(module).__name__)

    module_names = []
    callbacks = [ModuleRecorder(), LearningRateMonitor("step"), ModelCheckpoint("checkpoints")]
    overrides = [*base_overrides, "arms=[tapt]", "seeds=[0,1]", "trainer.parallel_stages=auto"]
    logger = CSVLogger("logs")
    results = lit_adapt.train(
        None, [*overrides, "steps.finetune.max_steps=12"], callbacks=callbacks, logger=logger
    )
    assert results["failures"] == []
    assert module_names == ["MLMAdaptModule", "ClsFinetuneModule", "ClsFinetuneModule"]
    rows = read_csv_rows(Path(logger.log_dir, "metrics.csv"))
    assert [int(row["step"]) for row in rows if row["train_loss"]] == [1, 2, 1, 10, 12, 1, 10, 12]
    assert any(row["val_accuracy"] for row in rows)
    assert "max_steps: 12" in Path(logger.log_dir, "hparams.yaml").read_text()
    assert any(row["lr-AdamW/pg1"] for row in rows)
    assert list(Path("checkpoints").glob("*.ckpt"))
    plan = make_plan(load_config(None, [*overrides, "steps.finetune.max_steps=12"]), download=False)
    assert {stage.kind for stage in plan.list_unfinished_stages()} == {"adapt", "finetune", "evaluate"}


@pytest.mark.parametrize("name", ["csv", "tensorboard"])
def test_a_logger_chosen_by_name_gets_the_stages_metrics(base_overrides, name):
    if name == "tensorboard":
        event_files = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    results = lit_adapt.train(None, [*base_overrides, "arms=[base]", f"trainer.logger={name}"])
    directory = Path("run", name, "finetune", "seed-0", "version_0")
    if name == "csv":
        losses = [
            float(row["train_loss"]) for row in read_csv_rows(directory / "metrics.csv") if row["train_loss"]
        ]
    else:
        events = event_files.EventAccumulator(str(directory)).Reload()
        losses = [event.value for event in events.Scalars("train_loss")]
    rows = read_metrics(Path(results["stages"][0]["dir"]))
    assert len(losses) == 2
    assert losses == pytest.approx([row["train_loss"] for row in rows if "train_loss" in row])
