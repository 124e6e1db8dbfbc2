"""The training step, the optimizer and the callbacks."""

import copy

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, f1_score
from torch.utils.data import DataLoader

import lit_adapt
from lit_adapt import ClsFinetuneModule, FinetuneStep, MLMAdaptModule, MLMStep, TrainingError
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.nn.batch import MicroBatch, pack_sequences
from lit_adapt.nn.hardware import Hardware, choose_hardware
from lit_adapt.nn.pretrained import load_masked_lm
from lit_adapt.training.memory import estimate_max_tokens
from lit_adapt.training.optimizer import compute_lr_factor, make_optimizer
from lit_adapt.training.stopping import EarlyStoppingWithRestore
from lit_adapt.training.trainer import fit, make_trainer
from tests.support.factories import (
    ENCODER_FAMILIES,
    TOPIC_WORDS,
    make_model,
    make_rows,
    make_texts,
    make_tokenizer,
)

TOKENIZER = make_tokenizer()
CPU = choose_hardware(TrainerConfig(accelerator="cpu"))


@pytest.fixture
def make_task_data(tmp_path):
    def make_data(row_count=40, **options):
        rows = make_rows(row_count, 1)
        store, _ = lit_adapt.tokenize_examples(
            [row["text"] for row in rows], TOKENIZER, tmp_path, max_length=64
        )
        split = (store, [list(TOPIC_WORDS).index(row["label"]) for row in rows])
        return lit_adapt.TaskDataModule(split, split, **options)

    return make_data


@pytest.fixture
def make_domain_data(tmp_path):
    def make_data(settings, text_count=40, **options):
        store = lit_adapt.tokenize_corpus(make_texts(text_count, 2), TOKENIZER, tmp_path, max_length=64)
        return lit_adapt.DomainDataModule(store, TOKENIZER, settings, held_out=store, **options)

    return make_data


class Recorder(lightning.Callback):
    def __init__(self):
        self.gradients = []
        self.learning_rates = []
        self.training_modes = []
        self.validation_updates = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients.append({name: weight.grad.clone() for name, weight in module.model.named_parameters()})
        self.learning_rates.append(optimizer.param_groups[0]["lr"])
        self.training_modes.append(all(child.training for child in module.model.modules()))

    def on_validation_start(self, trainer, module):
        self.validation_updates.append(trainer.global_step)


def make_fixed_loader(*updates):
    return DataLoader(updates, batch_size=None, collate_fn=list)


def test_loss_is_the_mean_over_targets_not_over_micro_batches():
    class FixedLossModule(MLMAdaptModule):
        def compute_loss_sum(self, micro_batch):
            return (
                0 * self.compute_logits(micro_batch).sum()
                + len(micro_batch.targets) * {1: 4.0, 9: 2.0}[len(micro_batch.targets)]
            )

    small_batch, large_batch = (
        MicroBatch(pack_sequences([np.arange(5, 17)]), torch.arange(target_count), torch.arange(target_count))
        for target_count in (1, 9)
    )
    module = FixedLossModule(make_model("bert"))
    trainer = make_trainer(CPU, max_steps=1)
    trainer.fit(module, make_fixed_loader([small_batch, large_batch]))
    assert trainer.callback_metrics["train_loss"].item() == pytest.approx(2.2)
    assert trainer.validate(module, make_fixed_loader([small_batch], [large_batch]), verbose=False)[0][
        "val_loss"
    ] == pytest.approx(2.2)


@pytest.mark.parametrize("micro_batch_tokens", [25, 10_000])
def test_updates_equal_a_plain_loop_over_whole_batches_with_a_short_last_one(
    make_domain_data, micro_batch_tokens
):
    settings = MLMStep(epochs=1, batch_size=16, lr=1e-3, max_grad_norm=0.5)
    reference = make_model("roberta")
    recorder = Recorder()
    module = MLMAdaptModule(copy.deepcopy(reference), settings)
    fit(module, make_domain_data(settings, micro_batch_tokens=micro_batch_tokens), CPU, callbacks=[recorder])

    decayed = {
        name: "bias" not in name and "norm" not in name.lower() for name, _ in reference.named_parameters()
    }
    groups = [
        {"params": weight, "weight_decay": 0.01 * decayed[name]}
        for name, weight in reference.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-6)
    updates = list(make_domain_data(settings, micro_batch_tokens=10_000).train_dataloader())
    assert [len(micro_batch.tokens.lengths) for (micro_batch,) in updates] == [16, 16, 8]
    for ((tokens, targets, indices, *_),), gradients, learning_rate in zip(
        updates, recorder.gradients, recorder.learning_rates, strict=True
    ):
        labels = torch.full_like(tokens.input_ids, -100).index_put((indices,), targets)
        mask = tokens.make_padding_mask()
        reference(tokens.pad(tokens.input_ids, 1), mask, labels=tokens.pad(labels, -100)).loss.backward()
        expected = {name: weight.grad for name, weight in reference.named_parameters()}
        torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-6)
        assert torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5) > 0.5
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(module.model.state_dict(), reference.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", [*ENCODER_FAMILIES, "electra"])
def test_batch_with_no_masked_token_has_zero_loss_and_zero_gradients(family):
    empty_tensor = torch.zeros(0, dtype=torch.long)
    recorder = Recorder()
    trainer = make_trainer(CPU, max_steps=1, callbacks=[recorder])
    module = MLMAdaptModule(make_model(family, dropout=0.1))
    trainer.fit(
        module, make_fixed_loader([MicroBatch(pack_sequences([[0, 9, 2]]), empty_tensor, empty_tensor)])
    )
    assert trainer.callback_metrics["train_loss"] == 0
    assert all((gradient == 0).all() for gradient in recorder.gradients[0].values())


def test_schedule_validation_and_dropout_count_updates_not_micro_batches(make_task_data):
    """An epoch has 10 micro-batches, and an update accumulates at most 4."""
    data_module = make_task_data(10, batch_size=4, micro_batch_tokens=1)
    recorder = Recorder()
    model = make_model("bert", "cls", dropout=0.1).eval()  # as from_pretrained returns it
    module = ClsFinetuneModule(model, FinetuneStep(epochs=3, batch_size=4, lr=1.0e-3, warmup=0.25))
    summary = fit(
        module,
        data_module,
        CPU,
        validate_every=4,
        callbacks=[recorder, EarlyStoppingWithRestore("val_accuracy", 9)],
    )
    assert [len(update) for update in data_module.train_dataloader()] == [4, 4, 2] * 3
    assert summary["updates"] == 9
    assert summary["tokens"] == 3 * data_module.train.store.lengths.sum()
    assert recorder.validation_updates == [4, 8, 9]
    assert recorder.training_modes == [True] * 9
    expected = [2 / 9, 6 / 9, 26 / 27, 22 / 27, 18 / 27, 14 / 27, 10 / 27, 6 / 27, 2 / 27]
    assert recorder.learning_rates == pytest.approx(np.array(expected) * 1e-3)


def test_schedule_follows_the_elapsed_time_under_a_time_limit():
    assert compute_lr_factor(5, total_updates=10**9, warmup=0.1, elapsed_time_fraction=0.55) == pytest.approx(
        0.5
    )
    assert [compute_lr_factor(update, 10, 0.1, decays=False) for update in (0, 1, 9)] == [0.5, 1, 1]


def test_time_limit_ends_training_with_a_validation(make_task_data):
    early_stopping = EarlyStoppingWithRestore("val_accuracy", 3)
    module = ClsFinetuneModule(make_model("bert", "cls"), FinetuneStep(max_steps=10**6, max_time="0.2s"))
    summary = fit(module, make_task_data(), CPU, validate_every=10**5, callbacks=[early_stopping])
    assert [entry["update"] for entry in early_stopping.history] == [summary["updates"]]
    assert summary["updates"] < 10**5


@pytest.mark.parametrize("family", ENCODER_FAMILIES)
def test_weight_decay_applies_only_to_matrices(family):
    model = make_model(family)
    groups = make_optimizer(model, MLMStep(), fused=False).param_groups
    decayed = {id(weight) for group in groups if group["weight_decay"] for weight in group["params"]}
    matrices = (
        layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Linear | torch.nn.Embedding)
    )
    assert decayed == set(map(id, matrices))
    assert sum(len(group["params"]) for group in groups) == len(list(model.parameters()))


@pytest.mark.parametrize(
    ("settings", "row_count", "update_count"),
    [
        (FinetuneStep(), 120, 300),
        (FinetuneStep(), 16_000, 5000),
        (FinetuneStep(epochs=2), 120, 16),
        (FinetuneStep(max_steps=1000), 120, 1000),
        (FinetuneStep(epochs=2, max_steps=10), 120, 10),
    ],
)
def test_small_tasks_get_a_minimum_of_updates_unless_a_length_is_given(settings, row_count, update_count):
    assert settings.count_updates(row_count) == update_count


def test_16_bit_checkpoint_trains_float32_weights_under_mixed_precision(tmp_path, make_domain_data):
    make_model("roberta", dropout=0.1).bfloat16().save_pretrained(tmp_path / "bf16")
    settings = MLMStep(max_steps=3, lr=1e-3)
    module = MLMAdaptModule(load_masked_lm(tmp_path / "bf16"), settings)
    initial_weight = module.model.lm_head.dense.weight.clone()
    output_dtypes = set()
    module.model.lm_head.dense.register_forward_hook(lambda _, __, output: output_dtypes.add(output.dtype))
    hardware = choose_hardware(TrainerConfig(accelerator="cpu", precision="bf16-mixed"))
    fit(module, make_domain_data(settings, micro_batch_tokens=100), hardware)
    assert output_dtypes == {torch.bfloat16}
    assert {weight.dtype for weight in module.parameters()} == {torch.float32}
    assert not torch.equal(module.model.lm_head.dense.weight, initial_weight)


def test_fp16_loss_scaling_covers_every_micro_batch(make_domain_data):
    settings = MLMStep()
    recorders = [Recorder(), Recorder()]
    precision_plugin = lightning.pytorch.plugins.MixedPrecision(
        "16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0)
    )
    for plugins, recorder in zip(([precision_plugin], []), recorders, strict=True):
        options = {
            "logger": False,
            "enable_checkpointing": False,
            "limit_val_batches": 0,
            "accelerator": "cpu",
        }
        trainer = lightning.Trainer(max_steps=1, plugins=plugins, callbacks=[recorder], **options)
        trainer.fit(
            MLMAdaptModule(make_model("roberta"), settings), make_domain_data(settings, micro_batch_tokens=60)
        )
    torch.testing.assert_close(recorders[0].gradients, recorders[1].gradients, rtol=0.02, atol=2e-3)


@pytest.mark.parametrize(
    ("has_gpu", "has_bf16", "precision"), [(1, 1, "bf16-mixed"), (1, 0, "16-mixed"), (0, 0, "32-true")]
)
def test_precision_follows_the_hardware(monkeypatch, has_gpu, has_bf16, precision):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(has_gpu))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: bool(has_bf16))
    assert choose_hardware(TrainerConfig()).precision == precision


@pytest.mark.parametrize(
    ("is_native", "hidden_size", "setting", "expected"),
    [
        (True, 384, "auto", "bf16-mixed"),
        (True, 384, "32", "32-true"),
        (True, 32, "auto", "32-true"),
        (False, 384, "auto", "32-true"),
    ],
)
def test_a_cpu_trains_in_bf16_where_it_is_native(
    monkeypatch, make_task_data, is_native, hidden_size, setting, expected
):
    class PrecisionRecorder(lightning.Callback):
        def on_train_start(self, trainer, module):
            precisions.append(trainer.precision)

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_native})
    precisions = []
    hardware = choose_hardware(TrainerConfig(accelerator="cpu", precision=setting))
    module = ClsFinetuneModule(make_model("bert", "cls", hidden_size=hidden_size), FinetuneStep(max_steps=1))
    fit(module, make_task_data(2), hardware, callbacks=[PrecisionRecorder()])
    assert precisions == [expected]
    assert hardware.precision == "32-true"  # for prediction


@pytest.mark.parametrize(
    ("gold", "predicted"),
    [([0, 0, 0, 1], [0, 0, 0, 0]), ([0, 1, 1, 0, 1], [0, 2, 1, 1, 1]), ([2, 1, 0, 2], [2, 0, 1, 2])],
)
def test_validation_metrics_equal_scikit_learn(gold, predicted):
    class ScriptedModule(ClsFinetuneModule):
        def compute_logits(self, micro_batch):
            return 0.3 * F.one_hot(micro_batch.tokens.input_ids, 3)

    micro_batches = [
        MicroBatch(pack_sequences([[prediction]]), torch.tensor([label]), torch.tensor([0]))
        for label, prediction in zip(gold, predicted, strict=True)
    ]
    (logged_metrics,) = make_trainer(CPU).validate(
        ScriptedModule(make_model("bert", "cls")), make_fixed_loader(micro_batches[:1], micro_batches[1:])
    )
    assert logged_metrics["val_accuracy"] == pytest.approx(accuracy_score(gold, predicted))
    assert logged_metrics["val_micro_f1"] == pytest.approx(f1_score(gold, predicted, average="micro"))
    assert logged_metrics["val_macro_f1"] == pytest.approx(f1_score(gold, predicted, average="macro"))


def test_training_stops_early_and_ends_on_the_best_weights(make_task_data):
    snapshots = []

    class ScriptedModule(ClsFinetuneModule):
        reads_all_embeddings = True

        def compute_validation_metrics(self):
            snapshots.append(copy.deepcopy(self.state_dict()))
            return {"val_accuracy": [0.5, 0.9, 0.6, 0.7, 1.0][len(snapshots) - 1]}

    module = ScriptedModule(make_model("bert", "cls"), FinetuneStep(max_steps=50))
    early_stopping = EarlyStoppingWithRestore("val_accuracy", 2)
    assert fit(module, make_task_data(), CPU, validate_every=2, callbacks=[early_stopping])["updates"] == 8
    assert early_stopping.best["update"] == 4
    torch.testing.assert_close(module.state_dict(), snapshots[1], rtol=0, atol=0)
    assert not torch.equal(snapshots[1]["model.classifier.weight"], snapshots[-1]["model.classifier.weight"])


@pytest.mark.parametrize("family", [*ENCODER_FAMILIES, "gpt2", "llama"])
def test_training_only_the_used_embeddings_gives_the_weights_of_plain_adamw(make_task_data, family):
    class ScriptedModule(ClsFinetuneModule):
        def compute_validation_metrics(self):
            return {"val_accuracy": -abs(self.global_step - 4)}

    class FullTableModule(ScriptedModule):
        reads_all_embeddings = True

    settings = FinetuneStep(max_steps=6, lr=1e-2, weight_decay=1.0)
    modules = [
        module_class(make_model(family, "cls"), settings)
        for module_class in (ScriptedModule, FullTableModule)
    ]
    recorders = [Recorder(), Recorder()]
    for module, recorder in zip(modules, recorders, strict=True):
        fit(
            module,
            make_task_data(),
            CPU,
            validate_every=2,
            callbacks=[EarlyStoppingWithRestore("val_accuracy", 9), recorder],
        )
    subset_size, full_size = (max(map(len, recorder.gradients[0].values())) for recorder in recorders)
    assert subset_size < full_size == 400
    torch.testing.assert_close(modules[0].state_dict(), modules[1].state_dict())


def test_a_format_1_checkpoint_with_the_full_table_resumes(make_task_data, tmp_path):
    class FullTableModule(ClsFinetuneModule):
        reads_all_embeddings = True

    settings = FinetuneStep(max_steps=6)
    directory = tmp_path / "stage"
    expected, actual = (
        module_class(make_model("bert", "cls"), settings)
        for module_class in (FullTableModule, ClsFinetuneModule)
    )
    hardware = choose_hardware(TrainerConfig(accelerator="cpu", checkpoint_every=4))
    fit(expected, make_task_data(), hardware, checkpoint_directory=directory)
    (path,) = directory.glob("*.ckpt")
    torch.save(torch.load(path) | {"format": 1}, path)
    recorder = Recorder()
    fit(actual, make_task_data(), hardware, checkpoint_directory=directory, callbacks=[recorder])
    assert len(recorder.learning_rates) == 2
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_lora_keeps_frozen_projections_in_bf16_and_checkpoints_only_what_it_trains(make_task_data, tmp_path):
    settings = FinetuneStep(max_steps=4, lora_rank=2, lr=1e-2)
    hardware = choose_hardware(TrainerConfig(accelerator="cpu", precision="bf16-mixed", checkpoint_every=3))
    modules = []
    for _ in ("uninterrupted", "resumed"):
        modules.append(ClsFinetuneModule(make_model("bert", "cls"), settings))
        fit(
            modules[-1],
            make_task_data(),
            hardware,
            checkpoint_directory=tmp_path / "stage",
            should_finish=False,
        )
        query = modules[-1].model.bert.encoder.layer[0].attention.self.query
        assert query.base_layer.weight.dtype == torch.bfloat16
        modules[-1].finish()
    saved_weights = torch.load(tmp_path / "stage" / "update-000000003.ckpt")["state_dict"]
    assert {name for name in saved_weights if "lora_" not in name} == {
        f"model.{layer}.{name}"
        for layer in ("classifier", "bert.pooler.dense")
        for name in ("weight", "bias")
    }
    assert {weight.dtype for weight in modules[0].parameters()} == {torch.float32}
    torch.testing.assert_close(modules[1].state_dict(), modules[0].state_dict(), rtol=0, atol=0)


def test_a_loss_that_is_not_finite_stops_training_at_that_update(make_domain_data):
    class OverflowingModule(MLMAdaptModule):
        def compute_loss_sum(self, micro_batch):
            return super().compute_loss_sum(micro_batch) + (torch.inf if self.global_step == 2 else 0)

    settings = MLMStep(max_steps=40)
    with pytest.raises(TrainingError, match="diverged by update 3"):
        fit(OverflowingModule(make_model("roberta"), settings), make_domain_data(settings), CPU)


def test_diverged_training_is_an_error(make_domain_data):
    settings = MLMStep(max_steps=5, lr=1e30)
    with pytest.raises(TrainingError, match="Lower the step's lr"):
        fit(MLMAdaptModule(make_model("roberta"), settings), make_domain_data(settings), CPU)


def test_modules_learn_under_a_users_own_trainer(make_task_data, make_domain_data, tmp_path):
    options = {"default_root_dir": tmp_path / "logs", "accelerator": "cpu", "enable_progress_bar": False}
    data_module = make_domain_data(MLMStep(batch_size=8))
    module = MLMAdaptModule(make_model("bert"), MLMStep(lr=1e-2))
    trainer = lightning.Trainer(max_epochs=4, gradient_clip_val=1.0, accumulate_grad_batches=2, **options)
    initial_loss = trainer.validate(module, data_module)[0]["val_loss"]
    trainer.fit(module, data_module)
    assert trainer.validate(module, data_module)[0]["val_loss"] < initial_loss - 1

    trainer = lightning.Trainer(max_epochs=20, check_val_every_n_epoch=20, **options)
    trainer.fit(ClsFinetuneModule(make_model("modernbert", "cls"), FinetuneStep(lr=5e-3)), make_task_data())
    assert trainer.callback_metrics["val_accuracy"] > 0.9


@pytest.mark.parametrize("family", [*ENCODER_FAMILIES, "electra"])
def test_gradient_checkpointing_saves_fewer_activations_and_changes_no_gradient(family, make_domain_data):
    settings = MLMStep(max_steps=1)
    gradients = []
    max_token_counts = []
    for uses_checkpointing in (False, True):
        hardware = choose_hardware(
            TrainerConfig(accelerator="cpu", gradient_checkpointing=uses_checkpointing)
        )
        module = MLMAdaptModule(make_model(family, dropout=0.2), settings)
        data_module = make_domain_data(settings)
        recorder = Recorder()
        fit(module, data_module, hardware, callbacks=[recorder])
        gradients.append(recorder.gradients)
        max_token_counts.append(estimate_max_tokens(module, data_module.train, hardware, free_bytes=10**7))
    torch.testing.assert_close(*gradients)
    assert max_token_counts[1] > 1.5 * max_token_counts[0]


@pytest.mark.parametrize("free_bytes", [3_000_000, 12_000_000])
def test_micro_batches_are_sized_to_the_free_memory(make_domain_data, monkeypatch, free_bytes):
    monkeypatch.setattr(Hardware, "get_free_bytes", lambda self: free_bytes)
    settings = MLMStep(max_steps=1, batch_size=200)
    module = MLMAdaptModule(make_model("roberta", dropout=0.1), settings)
    data_module = make_domain_data(settings, text_count=200)
    fit(module, data_module, CPU)
    micro_batches = next(iter(data_module.train_dataloader()))
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = module.compute_loss_sum(micro_batches[0])
    allocated_bytes = sum(event.self_cpu_memory_usage for event in profile.events())
    assert loss.requires_grad
    assert len(micro_batches) > 1
    assert free_bytes / 6 < allocated_bytes < free_bytes / 2
