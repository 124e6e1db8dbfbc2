"""Updates that are padded to buckets and replayed as CUDA graphs, against ordinary updates."""

import copy

import lightning
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lit_adapt
from lit_adapt import ClsFinetuneModule, FinetuneStep, MLMAdaptModule, MLMStep
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.nn import attention
from lit_adapt.nn.batch import MicroBatch, pack_sequences
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.kernels import cuda_graphs
from lit_adapt.training.cuda_graphs import CudaGraphUpdates
from lit_adapt.training.trainer import fit
from tests.support.factories import ENCODER_FAMILIES, make_model, make_texts, make_tokenizer
from tests.support.reference_models import perturb_weights

GRAPHED_FAMILIES = [*ENCODER_FAMILIES, "gpt2"]
TRAINING_CASES = [
    *((family, head, {}) for family in GRAPHED_FAMILIES for head in ("mlm", "cls")),
    ("roberta", "mlm", {"freeze": 0.5}),
    ("roberta", "mlm", {"lora_rank": 4}),
    ("roberta", "cls", {"lora_rank": 4}),
    ("bert", "cls", {"layer_decay": 0.5, "ema_decay": 0.5, "loss": "focal"}),
    ("gpt2", "cls", {"lm_weight": 0.5}),
]

requires_ampere = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0),
    reason="needs a CUDA GPU, Ampere or later",
)


class LossRecorder(lightning.Callback):
    def __init__(self):
        self.losses = []
        self.graphed_count = 0

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(outputs["loss"].item())
        self.graphed_count += module.update_runner is not None


@pytest.fixture
def make_training(tmp_path):
    """A function that returns a module and its data, for `max_steps` updates of up to `batch_size` texts."""

    def make_module_and_data(family, head, dropout=0.0, batch_size=4, max_steps=4, **options):
        tokenizer = make_tokenizer(style="decoder" if family == "gpt2" else "encoder")
        texts = make_texts(3 * batch_size - 1, 1)
        store, _ = lit_adapt.tokenize_examples(texts, tokenizer, tmp_path / "tokens", max_length=64)
        model = perturb_weights(make_model(family, head, dropout))
        options |= {"batch_size": batch_size, "max_steps": max_steps, "lr": 1e-3, "max_grad_norm": 0.5}
        if head == "mlm":
            module = MLMAdaptModule(model, MLMStep(**options))
            return module, lit_adapt.DomainDataModule(store, tokenizer, module.settings, held_out=store)
        module = ClsFinetuneModule(model, FinetuneStep(**options))
        split = (store, np.arange(len(store)) % 3)
        has_lm_loss = "lm_weight" in options
        return module, lit_adapt.TaskDataModule(
            split, split, batch_size=batch_size, with_next_tokens=has_lm_loss
        )

    return make_module_and_data


@pytest.fixture
def replays(monkeypatch):
    """The graphs that have been replayed, once for each replay."""
    graphs = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    return graphs


def train_module(module, data_module, callbacks=(), checkpoint_directory=None, **settings):
    recorder = LossRecorder()
    hardware = choose_hardware(TrainerConfig(**settings))
    fit(
        module,
        data_module,
        hardware,
        callbacks=[*callbacks, recorder],
        checkpoint_directory=checkpoint_directory,
    )
    return recorder


def flatten_weights(module):
    # A key bias shifts all of a query's scores equally, so Adam only amplifies its rounding errors.
    key_bias_suffixes = ("key.bias", "k_lin.bias", "c_attn.bias")
    return torch.cat(
        [
            weight.flatten()
            for name, weight in module.state_dict().items()
            if not name.endswith(key_bias_suffixes)
        ]
    )


@given(st.lists(st.integers(1, 700), min_size=1, max_size=23))
def test_padding_adds_one_sequence_within_max_seqlen_and_few_tokens(lengths):
    tokens = pack_sequences([np.ones(length, int) for length in lengths])
    micro_batch = MicroBatch(tokens, tokens.start_indices, tokens.start_indices)
    padded = cuda_graphs.pad_to_buckets(micro_batch, has_token_targets=False).tokens
    *real_lengths, dummy_length = padded.cu_seqlens.diff().tolist()
    assert real_lengths == lengths
    assert 0 < dummy_length <= max(128, sum(lengths) / 32)
    assert max(*lengths, dummy_length) <= max(padded.lengths)
    assert padded.cu_seqlens[-1] == len(padded.input_ids)
    assert len(padded.input_ids) % 128 == 0


@pytest.mark.parametrize(("family", "head", "options"), TRAINING_CASES)
def test_padded_updates_equal_ordinary_updates(make_training, monkeypatch, family, head, options):
    monkeypatch.setattr(attention, "attend_in_groups", attention.attend_padded)
    monkeypatch.setattr(cuda_graphs, "_MAX_SEQLEN_STEP", 32)
    module, data_module = make_training(family, head, **options)
    reference, _ = make_training(family, head, **options)
    actual = train_module(module, data_module, [CudaGraphUpdates(max_captured_tokens=0)], accelerator="cpu")
    expected = train_module(reference, data_module, accelerator="cpu")
    assert (actual.graphed_count, expected.graphed_count) == (4, 0)
    assert actual.losses == pytest.approx(expected.losses, rel=1e-5)
    torch.testing.assert_close(flatten_weights(module), flatten_weights(reference), rtol=0, atol=2e-5)


def test_a_callback_that_reads_gradients_disables_graphs(make_training):
    class GradientReader(lightning.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            assert module.model.classifier.weight.grad is not None

    callbacks = [CudaGraphUpdates(max_captured_tokens=0), GradientReader()]
    assert train_module(*make_training("bert", "cls"), callbacks, accelerator="cpu").graphed_count == 0


def test_a_subclass_does_not_inherit_graph_support():
    class ScheduledLossModule(MLMAdaptModule):
        pass

    assert MLMAdaptModule.supports_cuda_graphs
    assert not ScheduledLossModule.supports_cuda_graphs


@pytest.mark.gpu
@requires_ampere
@pytest.mark.parametrize(("family", "head", "options"), TRAINING_CASES)
def test_replayed_updates_equal_ordinary_updates(make_training, replays, family, head, options):
    module, data_module = make_training(family, head, batch_size=12, max_steps=18, **options)
    reference, _ = make_training(family, head, batch_size=12, max_steps=18, **options)
    initial_weights = flatten_weights(copy.deepcopy(reference))
    actual = train_module(module, data_module, cuda_graphs=True)
    expected = train_module(reference, data_module, cuda_graphs=False)
    assert len(set(replays)) >= 2
    assert len(replays) >= 12
    assert actual.losses == pytest.approx(expected.losses, rel=0.02, abs=0.01)
    if "lora_rank" not in options:  # merging changes the parameters' names and order
        error = flatten_weights(module) - flatten_weights(reference)
        assert error.norm() < 0.1 * (flatten_weights(reference) - initial_weights).norm()


@pytest.mark.gpu
@requires_ampere
@pytest.mark.parametrize("head", ["mlm", "cls"])
def test_dropout_does_not_depend_on_capturing_or_resuming(
    make_training, monkeypatch, replays, tmp_path, head
):
    def train_with_dropout(**options):
        module, data_module = make_training("roberta", head, dropout=0.3, batch_size=12, max_steps=18)
        return train_module(module, data_module, cuda_graphs=True, checkpoint_every=10, **options).losses

    replayed_losses = train_with_dropout(checkpoint_directory=tmp_path / "stage")
    assert len(replays) >= 12
    assert train_with_dropout(checkpoint_directory=tmp_path / "stage") == replayed_losses[10:]
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPH_COUNT", 0)
    assert train_with_dropout() == replayed_losses


@pytest.mark.gpu
@requires_ampere
def test_a_run_replays_graphs_and_learns(base_overrides, replays):
    overrides = ["trainer.accelerator=cuda", "trainer.cuda_graphs=true", "arms=[dapt]"]
    overrides.append("steps.finetune={max_steps: 120, lr: 3e-3, patience: 99}")
    assert lit_adapt.train(None, [*base_overrides, *overrides])["arms"]["dapt"]["mean"] > 0.9
    assert len(replays) > 100
