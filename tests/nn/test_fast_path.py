"""The fast path against plain transformers."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lit_adapt import ClsFinetuneModule, MLMAdaptModule, MLMStep
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.nn import forward
from lit_adapt.nn.attention import AttentionInputs, attend_in_groups, attend_padded
from lit_adapt.nn.batch import MicroBatch, group_by_tokens, pack_sequences
from lit_adapt.nn.dropout import apply_dropout
from lit_adapt.nn.families import get_family
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.inference import prepare_for_inference
from lit_adapt.nn.pretrained import get_position_limit
from tests.support.factories import DECODER_FAMILIES, ENCODER_FAMILIES, make_model
from tests.support.reference_models import (
    SEQUENCE_LENGTHS,
    assert_same_gradients,
    make_padded_inputs,
    make_random_sequences,
    pad_rows,
    perturb_weights,
)


def assert_same_loss_and_gradients(module, micro_batch, reference, reference_loss):
    loss = F.cross_entropy(module.compute_logits(micro_batch), micro_batch.targets)
    assert_same_gradients(module.model, loss, reference, reference_loss)


@pytest.mark.parametrize("family", [*ENCODER_FAMILIES, "electra", "deberta-v2"])
def test_masked_lm_loss_and_gradients_equal_transformers(family, device):
    reference = perturb_weights(make_model(family)).to(device)
    assert (get_family(reference) is not None) == (family in ENCODER_FAMILIES)
    sequences = make_random_sequences()
    target_masks = [np.arange(len(row)) % 4 == 1 for row in sequences]
    labels = [np.where(mask, row[::-1], -100) for row, mask in zip(sequences, target_masks, strict=True)]
    target_indices = torch.as_tensor(np.flatnonzero(np.concatenate(target_masks)), device=device)
    micro_batch = MicroBatch(
        pack_sequences(sequences).to(device),
        torch.as_tensor(np.concatenate(labels), device=device)[target_indices],
        target_indices,
    )

    module = MLMAdaptModule(copy.deepcopy(reference))
    expected = reference(**make_padded_inputs(sequences, device), labels=pad_rows(labels, -100, device)).loss
    assert_same_loss_and_gradients(module, micro_batch, reference, expected)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in [*ENCODER_FAMILIES, *DECODER_FAMILIES, "electra", "gpt_neox"]),
        ("modernbert", {"classifier_pooling": "mean"}),
    ],
)
def test_classifier_loss_and_gradients_equal_transformers(family, changes, device):
    reference = perturb_weights(make_model(family, "cls", **changes)).to(device)
    sequences = make_random_sequences()
    labels = torch.tensor([0, 2, 1, 1, 0], device=device)
    inputs = make_padded_inputs(sequences, device)
    token_types = None
    if family in ("bert", "electra"):  # as pairs
        token_types = [(np.arange(len(row)) > len(row) // 2).astype(np.int64) for row in sequences]
        inputs["token_type_ids"] = pad_rows(token_types, 0, device)
    tokens = pack_sequences(sequences, token_types).to(device)

    module = ClsFinetuneModule(copy.deepcopy(reference))
    expected = reference(**inputs, labels=labels).loss
    assert_same_loss_and_gradients(
        module, MicroBatch(tokens, labels, tokens.start_indices), reference, expected
    )


@pytest.mark.parametrize("family", [*ENCODER_FAMILIES, *DECODER_FAMILIES])
@pytest.mark.parametrize("lengths", [SEQUENCE_LENGTHS, [12, 12]])
def test_packed_logits_equal_those_of_each_sequence(family, lengths, device):
    model = perturb_weights(make_model(family)).to(device).eval()
    sequences = make_random_sequences(lengths)
    sequences[0][3] = 1  # a literal "<pad>" in the text, which RoBERTa's positions skip
    packed_logits = forward.compute_vocabulary_logits(
        model, pack_sequences(sequences).to(device), torch.arange(sum(lengths))
    )
    separate_logits = torch.cat(
        [model(torch.as_tensor(row, device=device)[None]).logits[0] for row in sequences]
    )
    torch.testing.assert_close(packed_logits, separate_logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", [*ENCODER_FAMILIES, *DECODER_FAMILIES])
def test_mixed_precision_stays_close_and_finite(family, device):
    model = make_model(family).to(device)
    tokens = pack_sequences(make_random_sequences()).to(device)
    expected = forward.compute_vocabulary_logits(model, tokens, tokens.start_indices)
    with torch.autocast(device.type, torch.bfloat16):
        actual = forward.compute_vocabulary_logits(model, tokens, tokens.start_indices)
    actual.float().square().sum().backward()
    assert actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=0.02)
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)


@pytest.mark.parametrize(
    ("family", "option", "is_fast"),
    [
        ("llama", {"is_causal": False}, False),
        ("llama", {"sliding_window": 30}, True),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1}, True),
        ("bert", {"unknown_option": 1}, True),
    ],
)
def test_a_config_option_never_makes_the_logits_differ_from_transformers(family, option, is_fast):
    model = perturb_weights(make_model(family, **option)).eval()
    sequences = make_random_sequences()
    actual = forward.compute_vocabulary_logits(
        model, pack_sequences(sequences), torch.arange(sum(SEQUENCE_LENGTHS))
    )
    expected = torch.cat([model(torch.as_tensor(row)[None]).logits[0] for row in sequences])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert (get_family(model) is not None) == is_fast


@pytest.mark.parametrize("family", [*ENCODER_FAMILIES, *DECODER_FAMILIES, "t5"])
def test_each_family_passes_the_comparison_that_selects_the_fast_path(family):
    model = perturb_weights(make_model(family, dropout=0.1))
    assert forward.select_family(model) is not None
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("family", ["bart", "t5"])
def test_an_encoder_decoder_classifies_texts_that_contain_its_end_token(family):
    model = make_model(family, "cls").eval()
    sequences = make_random_sequences()
    sequences[2][5] = sequences[3][2] = sequences[3][4] = model.config.eos_token_id
    expected = torch.cat([model(torch.as_tensor(row)[None]).logits for row in sequences])
    torch.testing.assert_close(forward.compute_class_logits(model, pack_sequences(sequences)), expected)


def test_t5_does_not_overflow_under_fp16_autocast(device):
    model = make_model("t5").to(device)
    tokens = pack_sequences(make_random_sequences()).to(device)
    with torch.no_grad():
        model.encoder.block[0].layer[-1].DenseReluDense.wo.weight *= 1e6
    expected = forward.compute_vocabulary_logits(model, tokens, tokens.start_indices, tokens)
    with torch.autocast(device.type, torch.float16):
        assert not model.encoder(tokens.input_ids[None]).last_hidden_state.isfinite().all()
        torch.testing.assert_close(
            forward.compute_vocabulary_logits(model, tokens, tokens.start_indices, tokens), expected
        )


@pytest.mark.parametrize("family", ["bert", "modernbert", "gpt2", "llama", "electra"])
def test_weights_cast_once_for_inference_give_the_logits_of_autocast(family, device):
    hardware = choose_hardware(TrainerConfig(accelerator=device.type, precision="bf16-mixed"))
    reference = perturb_weights(make_model(family, "cls")).eval()
    tokens = pack_sequences(make_random_sequences()).to(device)
    model = prepare_for_inference(copy.deepcopy(reference), hardware)
    assert torch.bfloat16 in {weight.dtype for weight in model.parameters()}
    with torch.no_grad(), hardware.autocast():
        assert torch.equal(
            forward.compute_class_logits(model, tokens),
            forward.compute_class_logits(reference.to(device), tokens),
        )


def test_the_fast_path_is_selected_when_tf32_is_enabled(request, device):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert forward.select_family(perturb_weights(make_model("bert")).to(device)) is not None


DROPOUT_SETTINGS = [
    *(
        (family, name)
        for family in ENCODER_FAMILIES[:3]
        for name in ("hidden_dropout_prob", "attention_probs_dropout_prob")
    ),
    *(("distilbert", name) for name in ("dropout", "attention_dropout", "seq_classif_dropout")),
    *(
        ("modernbert", f"{component}_dropout")
        for component in ("attention", "embedding", "mlp", "classifier")
    ),
    *(("gpt2", f"{component}_pdrop") for component in ("resid", "embd", "attn")),
    ("llama", "attention_dropout"),
]


@pytest.mark.parametrize(("family", "setting"), DROPOUT_SETTINGS)
def test_each_dropout_has_the_variance_of_transformers_in_training_and_is_off_otherwise(
    family, setting, device
):
    reference = perturb_weights(make_model(family, "cls", **{setting: 0.2})).to(device)
    model = ClsFinetuneModule(copy.deepcopy(reference).eval()).model
    sequences = make_random_sequences([8]) * 600
    tokens = pack_sequences(sequences).to(device)
    with torch.no_grad():
        deviation = forward.compute_class_logits(model, tokens).std(dim=0).mean()
        expected = reference(**make_padded_inputs(sequences, device)).logits.std(dim=0).mean()
        assert expected > 1e-3
        assert deviation / expected == pytest.approx(1, abs=0.15)
        assert forward.compute_class_logits(model.eval(), tokens).std(dim=0).max() < 1e-5


@pytest.mark.parametrize("family", ENCODER_FAMILIES)
def test_a_steps_dropout_rate_applies_without_changing_the_saved_config(family):
    model = make_model(family, dropout=0.3)
    original_config = model.config.to_dict()
    tokens = pack_sequences(make_random_sequences())
    module = MLMAdaptModule(model, MLMStep(dropout=0.0))
    micro_batch = MicroBatch(tokens, tokens.start_indices, tokens.start_indices)
    assert module.training
    assert torch.equal(module.compute_logits(micro_batch), module.compute_logits(micro_batch))
    assert model.config.to_dict() == original_config


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_unfused_attention_equals_the_fused_kernel(window, is_causal, has_bias):
    """A dropout rate of 1e-12 zeroes no element, but selects the unfused implementation."""
    batch = pack_sequences(make_random_sequences())
    q, k, v = torch.randn(
        3, sum(SEQUENCE_LENGTHS), 4, 8, generator=torch.Generator().manual_seed(0), requires_grad=True
    )
    inputs = AttentionInputs(
        q, k, v, 0.0, window, is_causal, bias=torch.randn(4, 64, 64) if has_bias else None
    )
    outputs = [
        attend_in_groups(inputs._replace(dropout=1e-12), batch, batch),
        attend_padded(inputs, batch, batch),
    ]
    gradients = [torch.autograd.grad(output.square().sum(), (q, k, v)) for output in outputs]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_dropout_has_the_expected_rate_scale_gradient_and_follows_the_seed():
    ones = torch.ones(400_001, requires_grad=True)
    torch.manual_seed(1)
    output = apply_dropout(ones, 0.1)
    output.sum().backward()
    assert (output == 0).float().mean() == pytest.approx(0.1, abs=0.002)
    assert output.max().item() == pytest.approx(1 / 0.9, rel=1e-4)
    assert torch.equal(ones.grad, output)
    assert not torch.equal(apply_dropout(ones, 0.1), output)
    torch.manual_seed(1)
    assert torch.equal(apply_dropout(ones, 0.1), output)


@pytest.mark.parametrize(("family", "limit"), [("roberta", 512), ("xlm-roberta", 512), ("bert", 514)])
def test_position_limit_allows_for_robertas_offset(family, limit):
    assert get_position_limit(make_model(family, max_position_embeddings=514)) == limit


@given(st.lists(st.integers(1, 100), max_size=60), st.integers(1, 300))
def test_groups_contain_each_sequence_once_within_the_budget(lengths, token_budget):
    lengths = np.array(lengths, dtype=int)
    groups = group_by_tokens(lengths, token_budget)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for group in (lengths[group] for group in groups if len(group) > 1):
        assert group.sum() <= token_budget
        assert group.max() * len(group) <= 2 * token_budget
