"""VAMPIRE's mathematics compared with a dense reference, and its learner."""

import json
import math
import shutil
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from scipy import sparse

import lit_adapt
from lit_adapt import VampireDataModule, VampireModule, VampireStep, Vocabulary, store_words
from lit_adapt.methods.vampire import model as vampire
from lit_adapt.methods.vampire.module import compute_npmi
from lit_adapt.nn.batch import pack_sequences
from tests.support.factories import DEVICES, TOPIC_WORDS, make_rows, make_texts, read_jsonl, write_jsonl

SMALL_OVERRIDES = [
    "steps.vampire.topics=6",
    "steps.vampire.max_steps=60",
    "steps.vampire.classifier.max_steps=60",
]


def make_random_bags(bag_count, vocabulary_size):
    rng = np.random.default_rng(0)
    bags = [rng.integers(vocabulary_size, size=rng.integers(0, 30)) for _ in range(bag_count)]
    return bags, torch.tensor(
        np.array([np.bincount(bag, minlength=vocabulary_size) for bag in bags]), dtype=torch.float32
    )


@pytest.mark.parametrize("device", DEVICES)
def test_loss_and_gradients_equal_a_dense_batch_norm_reference(device, monkeypatch):
    monkeypatch.setattr(vampire, "_ROW_CHUNK_SIZE", 4)
    torch.manual_seed(0)
    bags, dense_counts = make_random_bags(11, 40)
    model = vampire.Vampire(dense_counts.sum(dim=0) + 1, topics=5).to(device)
    dense_counts = dense_counts.to(device)
    torch.nn.init.normal_(model.shift)
    latent = (3 * torch.randn(11, 5, device=device)).requires_grad_()
    inputs = [latent, model.topic_words, model.shift]

    normalized = torch.nn.functional.batch_norm(
        latent.softmax(dim=1) @ model.topic_words, None, None, training=True, eps=1e-3
    )
    background = ((dense_counts.sum(dim=0) + 1) / (dense_counts.sum() + 40)).log()
    expected = -(dense_counts * (normalized + model.shift + background).log_softmax(dim=1)).sum()
    loss = model.compute_reconstruction_loss(
        latent.softmax(dim=1), pack_sequences(bags).to(torch.device(device))
    )
    torch.testing.assert_close(loss, expected)
    gradients = [torch.autograd.grad(compared_loss / 7, inputs) for compared_loss in (loss, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("activation", ["none", "relu"])
def test_encoder_equals_a_dense_reference_and_kl_divergence_equals_torchs(activation):
    bags, dense_counts = make_random_bags(9, 40)
    model = vampire.Vampire(torch.ones(40), 5, activation)
    output = model.encode(pack_sequences([np.r_[bag, 40, 77] for bag in bags]))  # two out-of-vocabulary ids
    activate = torch.relu if activation == "relu" else torch.clone
    first_hidden = activate(
        dense_counts / dense_counts.sum(dim=1, keepdim=True).clamp(min=1).sqrt() @ model.words.weight
        + model.bias
    )
    torch.testing.assert_close(output.second_hidden, activate(model.hidden(first_hidden)))
    posterior = torch.distributions.Normal(output.mean, (output.log_variance / 2).exp())
    expected = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum(dim=1)
    torch.testing.assert_close(output.compute_kl_divergence(), expected)


def test_npmi_equals_a_worked_example():
    occurrences = sparse.csc_array([[1, 1, 0, 1], [1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0]], dtype=np.float32)
    scores = compute_npmi(np.array([[0, 1], [0, 2], [1, 3]]), occurrences)
    assert scores == pytest.approx([math.log(4 * 2 / (3 * 2)) / math.log(4 / 2), -1, 0.5])


def test_latent_noise_is_sampled_only_in_training():
    model = vampire.Vampire(torch.ones(40), 5)
    batch = pack_sequences(make_random_bags(9, 40)[0])
    assert model(batch)[0] != model(batch)[0]
    assert model.eval()(batch)[0] == model(batch)[0]


def test_module_learns_topics_with_a_plain_trainer(tmp_path):
    torch.manual_seed(0)
    texts = make_texts(600, 0)
    vocabulary = Vocabulary.of(texts)
    data_module = VampireDataModule(
        store_words(texts, vocabulary, tmp_path)[0], len(vocabulary), batch_size=64
    )
    assert not set(data_module.train.indices) & set(data_module.validation.indices)
    assert data_module.word_counts[vocabulary.words.index("moon")] == " ".join(texts).split().count("moon")
    kl_weights = []

    class KLWeightRecorder(lightning.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            kl_weights.append(module.get_kl_weight())

    module = VampireModule(data_module.word_counts, VampireStep(topics=6, kl_weight=0.8, lr=0.05))
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=15, accelerator="cpu", callbacks=[KLWeightRecorder()], **options)
    trainer.fit(module, data_module)
    learned_topics = [{vocabulary.words[word_id] for word_id in topic} for topic in module.top_words(4)]
    assert all(any(topic < set(words) for topic in learned_topics) for words in TOPIC_WORDS.values())
    assert "val_npmi" in trainer.callback_metrics
    assert kl_weights == pytest.approx(np.linspace(0, 0.8, len(kl_weights) + 1)[1:])


def test_learner_trains_exports_and_shares_one_autoencoder(base_overrides, run_cli):
    baseline_overrides = ["steps.plain.like=vampire", "steps.plain.classifier.use_vampire=false"]
    results = lit_adapt.train(
        None, [*base_overrides, *SMALL_OVERRIDES, *baseline_overrides, "arms=[vampire,plain]", "seeds=[0,1]"]
    )
    assert results["arms"]["vampire"]["mean"] > 0.9
    (autoencoder,) = [stage for stage in results["stages"] if "topics" in stage]
    assert autoencoder["npmi"] == max(validation["score"] for validation in autoencoder["validations"])
    assert autoencoder["topics"][0] in Path("run/report.md").read_text()
    assert json.loads(Path("run/models/plain/vampire.json").read_text())["autoencoder"] is None

    shutil.rmtree("runs/.cache")
    assert run_cli("predict", "run/models/vampire", "test.jsonl", "-o", "out.jsonl")[0] == 0
    assert read_jsonl("out.jsonl") in map(read_jsonl, results["arms"]["vampire"]["predictions"])
    assert lit_adapt.load("run/models/vampire").predict_proba(["", "?!"]).sum() == pytest.approx(2)


@pytest.mark.slow
def test_unlabelled_text_generalizes_to_words_absent_from_labelled_rows(base_overrides):
    def restrict_vocabulary(word_slice, rows):
        removed_words = {word for topic in TOPIC_WORDS.values() for word in topic} - {
            word for topic in TOPIC_WORDS.values() for word in topic[word_slice]
        }
        return [
            row | {"text": " ".join(word for word in row["text"].split() if word not in removed_words)}
            for row in rows
        ]

    write_jsonl(Path("train.jsonl"), restrict_vocabulary(slice(3), make_rows(60, 1)))
    write_jsonl(Path("test.jsonl"), restrict_vocabulary(slice(3, 6), make_rows(90, 3)))
    baseline_overrides = ["steps.plain.like=vampire", "steps.plain.classifier.use_vampire=false"]
    # With this small vocabulary, the VAE learns topics instead of single words only at a high `kl_weight`.
    bottleneck_overrides = [
        "steps.vampire.kl_weight=1",
        "steps.vampire.kl_annealing=constant",
        "steps.vampire.validate_every=200",
        "steps.vampire.topics=6",
        "steps.vampire.max_steps=200",
        "steps.vampire.classifier.max_steps=150",
    ]
    arms = lit_adapt.train(
        None, [*base_overrides, *bottleneck_overrides, *baseline_overrides, "arms=[plain,vampire]"]
    )["arms"]
    assert arms["plain"]["mean"] < 0.4  # the chance level is 1/3
    assert arms["vampire"]["mean"] > 0.5


@pytest.mark.slow
def test_two_ranks_train_with_batches_too_small_to_shard(base_overrides):
    tiny_batch_overrides = [
        "steps.vampire.max_steps=4",
        "steps.vampire.batch_size=2",
        "steps.vampire.classifier.max_steps=2",
    ]
    results = lit_adapt.train(
        None,
        [
            *base_overrides,
            *tiny_batch_overrides,
            "arms=[vampire]",
            "trainer.devices=2",
            "trainer.strategy=ddp",
        ],
    )
    assert not results["failures"]
    assert [stage["updates"] for stage in results["stages"] if "updates" in stage] == [4, 2]


def test_divergence_exits_1_and_writes_no_selection(project_directory, run_cli):
    arguments = [
        "task.train=train.jsonl",
        "domain.files=domain.txt",
        "steps.vampire.lr=1e30",
        *SMALL_OVERRIDES,
    ]
    status, _, error = run_cli("select", *arguments)
    assert (status, Path("selected.jsonl").exists()) == (1, False)
    assert "diverged" in error
