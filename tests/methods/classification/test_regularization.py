"""Fine-tuning's default learning rate, input noise, layer-wise rates, weight averaging and masked-LM loss."""

import copy
import signal
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import lit_adapt
from lit_adapt import ClsFinetuneModule, FinetuneStep, TaskDataModule, interrupts
from lit_adapt.config.loader import load_config
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.data.masking import MaskedLMDataset, Masker
from lit_adapt.methods.classification.data import InputNoise, MaskedLMSampler
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.pipeline.graph import make_plan
from lit_adapt.training.trainer import fit
from tests.support.factories import make_model, make_texts, make_tokenizer, save_model

TOKENIZER = make_tokenizer("wordpiece", token_types=True)
LABEL_IDS = [0, 1, 2] * 4


@pytest.fixture
def store(tmp_path):
    rows = list(zip(make_texts(12, 1), make_texts(12, 2), strict=True))
    return lit_adapt.tokenize_examples(rows, TOKENIZER, tmp_path / "tokens", max_length=64)[0]


def train_module(module, data_module, **options):
    return fit(
        module, data_module, choose_hardware(TrainerConfig(accelerator="cpu", precision="32")), **options
    )


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (transformers.BertConfig(hidden_size=384, num_hidden_layers=6), 1e-4),
        (transformers.DistilBertConfig(), 6e-5),
        (transformers.RobertaConfig(), 3e-5),
        (transformers.GPT2Config(n_embd=1024, n_layer=24), 1e-5),
        (transformers.LlamaConfig(), 1e-5),
    ],
    ids=lambda value: getattr(value, "model_type", None),
)
def test_the_default_lr_follows_the_model_size(config, expected):
    assert FinetuneStep().resolve_lr(config.to_dict()).lr == expected
    assert FinetuneStep(lora_rank=4).resolve_lr(config.to_dict()).lr == pytest.approx(10 * expected)
    assert FinetuneStep(lr=0.5, lora_rank=4).resolve_lr(config.to_dict()).lr == 0.5


def test_the_default_lr_has_the_key_of_the_same_explicit_lr(base_overrides):
    default_key, equal_lr_key, different_lr_key = (
        make_plan(
            load_config(None, [*base_overrides, "arms=[base]", f"steps.finetune.lr={lr}"]), download=False
        ).key
        for lr in ("null", 1e-4, 3e-5)
    )
    assert default_key == equal_lr_key != different_lr_key


def test_input_noise_has_its_rates_and_skips_special_tokens_and_dev(store):
    noise = InputNoise(TOKENIZER, mask_rate=0.2, drop_rate=0.4)
    data_module = TaskDataModule((store, LABEL_IDS), (store, LABEL_IDS), input_noise=noise)
    indices = np.arange(12)
    batches = [data_module.train.collate(indices, epoch).tokens for epoch in range(40)]
    clean_ids = data_module.validation.collate(indices, 0).tokens.input_ids
    assert clean_ids.tolist() == store.tokens.tolist()
    special_count = 3 * len(store)
    noisy_ids = torch.cat([batch.input_ids for batch in batches])
    word_count = len(noisy_ids) - 40 * special_count
    assert word_count / (40 * (len(clean_ids) - special_count)) == pytest.approx(0.6, abs=0.02)
    assert int((noisy_ids == TOKENIZER.mask_token_id).sum()) / word_count == pytest.approx(0.2, abs=0.02)
    assert len({tuple(batch.input_ids.tolist()) for batch in batches}) == 40
    for sequence, token_types in zip(
        batches[0].split_sequences(), batches[0].token_type_ids.split(batches[0].lengths), strict=True
    ):
        separator_indices = np.flatnonzero(sequence == TOKENIZER.sep_token_id)
        assert token_types.tolist() == (np.arange(len(sequence)) > separator_indices[0]).tolist()
        assert (sequence[0], len(separator_indices)) == (TOKENIZER.cls_token_id, 2)
    # An example's noise does not depend on its batch, so ranks and resumed runs agree.
    assert (
        data_module.train.collate(indices[5:6], 0).tokens.input_ids.tolist()
        == batches[0].split_sequences()[5].tolist()
    )


def test_input_noise_needs_no_mask_token_and_never_empties_a_text():
    noise = InputNoise(make_tokenizer(style="decoder"), mask_rate=0.9, drop_rate=0.9)
    outputs = [noise(np.array([7, 8, 9]), epoch, 0) for epoch in range(50)]
    assert all(is_retained.any() for _, is_retained in outputs)
    assert {int(masked_ids[0]) for masked_ids, _ in outputs} == {7, 8, 9}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("bert", {"word_embeddings": 0.25, "layer.0.output": 0.5, "layer.1.output": 1, "classifier": 10}),
        ("gpt2", {"wte": 0.25, "wpe": 0.25, "h.0.mlp": 0.5, "h.1.mlp": 1, "ln_f": 1, "score": 10}),
    ],
)
def test_the_first_adam_update_has_each_layers_learning_rate(store, family, expected):
    model = make_model(family, "cls", initializer_range=0.2)
    initial_weights = copy.deepcopy(model.state_dict())
    settings = FinetuneStep(
        lr=1e-3, layer_decay=0.5, head_lr_scale=10, max_steps=1, warmup=0, schedule="constant", weight_decay=0
    )
    train_module(ClsFinetuneModule(model, settings), TaskDataModule((store, LABEL_IDS)))
    for fragment, scale in expected.items():
        max_weight_changes = [
            (weight - initial_weights[name]).abs().max()
            for name, weight in model.state_dict().items()
            if fragment in name
        ]
        assert max(max_weight_changes) == pytest.approx(1e-3 * scale, rel=0.01), fragment


class WeightRecorder(lightning.Callback):
    """Records the head's weights after each update and in each validation, and can request a stop."""

    def __init__(self, stop_update=None):
        self.stop_update = stop_update
        self.trained = []
        self.validated = []

    def on_train_batch_end(self, trainer, module, *_):
        self.trained.append(module.model.classifier.weight.detach().clone())
        if trainer.global_step == self.stop_update:
            signal.raise_signal(signal.SIGTERM)

    def on_validation_end(self, trainer, module):
        self.validated.append(module.model.classifier.weight.detach().clone())


def train_with_averaging(store, ema_decay, recorder, **options):
    module = ClsFinetuneModule(
        make_model("bert", "cls"), FinetuneStep(lr=1e-2, max_steps=5, ema_decay=ema_decay)
    )
    data_module = TaskDataModule((store, LABEL_IDS), (store, LABEL_IDS), batch_size=4)
    train_module(module, data_module, validate_every=2, callbacks=[recorder], **options)
    return module.model.classifier.weight.detach()


def test_validation_and_export_use_the_average_of_an_unchanged_trajectory(store):
    train_with_averaging(store, 0, reference := WeightRecorder())
    final_weights = train_with_averaging(store, 0.5, recorder := WeightRecorder())
    torch.testing.assert_close(recorder.trained, reference.trained)
    for update_count, actual in [(2, recorder.validated[0]), (4, recorder.validated[1]), (5, final_weights)]:
        expected = np.average(reference.trained[:update_count], axis=0, weights=2 ** np.arange(update_count))
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("stop_update", [2, 3])
def test_weight_averaging_resumes_after_a_validation_and_between_two(
    store, tmp_path, monkeypatch, stop_update
):
    expected = train_with_averaging(store, 0.5, WeightRecorder())
    monkeypatch.setattr(interrupts, "received_signal", 0)
    with pytest.raises(interrupts.Interrupted):
        train_with_averaging(store, 0.5, WeightRecorder(stop_update), checkpoint_directory=tmp_path)
    interrupts.received_signal = 0
    actual = train_with_averaging(store, 0.5, recorder := WeightRecorder(), checkpoint_directory=tmp_path)
    assert len(recorder.trained) == 5 - stop_update
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("family", ["bert", "modernbert", "distilbert", "electra"])
def test_the_joint_gradient_is_that_of_transformers_two_losses(tmp_path, family):
    tokenizer = make_tokenizer("wordpiece")
    store, _ = lit_adapt.tokenize_examples(
        [[text] for text in make_texts(12, 1)], tokenizer, tmp_path, max_length=64
    )
    classifier = make_model(family, "cls")
    masked_lm = make_model(family, seed=1)
    reference_classifier = copy.deepcopy(classifier)
    reference_lm = copy.deepcopy(masked_lm)
    setattr(reference_lm, reference_lm.base_model_prefix, reference_classifier.base_model)
    reference_lm.get_output_embeddings().weight = reference_classifier.get_input_embeddings().weight
    recorded = {}

    class GradientRecorder(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, _):
            recorded["batch"] = batch

        def on_before_optimizer_step(self, *_):
            recorded["gradients"] = [weight.grad.to_dense().clone() for weight in classifier.parameters()]

    sampler = MaskedLMSampler(MaskedLMDataset(store, None, 2048, Masker(tokenizer), 0), ratio=1)
    module = ClsFinetuneModule(classifier, FinetuneStep(lm_weight=0.3, max_steps=1), masked_lm=masked_lm)
    train_module(
        module, TaskDataModule((store, LABEL_IDS), masked_lm_sampler=sampler), callbacks=[GradientRecorder()]
    )

    def compute_logits(model, batch):
        return model(batch.pad(batch.input_ids, 1), attention_mask=batch.make_padding_mask()).logits

    masked_batch, labelled_batch = recorded["batch"]
    lm_logits = masked_batch.tokens.unpad(compute_logits(reference_lm, masked_batch.tokens))[
        masked_batch.auxiliary_indices
    ]
    label_loss = F.cross_entropy(
        compute_logits(reference_classifier, labelled_batch.tokens), labelled_batch.targets
    )
    (label_loss + 0.3 * F.cross_entropy(lm_logits, masked_batch.auxiliary_targets)).backward()
    torch.testing.assert_close(
        recorded["gradients"], [weight.grad for weight in reference_classifier.parameters()]
    )


def test_an_encoders_lm_weight_trains_on_unlabelled_text_without_evaluation_text(base_overrides):
    Path("more.txt").write_text("comet comet oven\n" + Path("test.jsonl").read_text().split('"')[3])
    settings = ["arms=[base]", "task.unlabelled=more.txt", "steps.finetune={lm_weight: 0.5, mask_rate: 0.1}"]
    results = lit_adapt.train(None, base_overrides + settings)
    sample_stage, training_stage = results["stages"][:2]
    assert (
        sample_stage["unlabelled"],
        training_stage["updates"],
        "masked-LM" in training_stage["truncated"],
    ) == (1, 3, True)
    _, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
        "run/models/base", output_loading_info=True
    )
    assert not any(loading_info.values())


@pytest.mark.parametrize(
    ("family", "head", "message"),
    [("roberta", "cls", "no trained masked-LM head"), ("t5", "mlm", "masked or causal language model")],
)
def test_lm_weight_rejects_a_model_without_such_a_head(base_overrides, run_cli, family, head, message):
    save_model("other", family, head)
    status, _, error = run_cli(
        "train", *base_overrides, "model=other", "arms=[base]", "steps.finetune.lm_weight=1"
    )
    assert (status, "lm_weight requires" in error, message in error) == (2, True, True), error
