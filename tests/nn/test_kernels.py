"""Each faster kernel against the plain torch operation."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lit_adapt import MLMAdaptModule
from lit_adapt.nn import attention, dropout, forward, linear
from lit_adapt.nn.batch import IGNORE_INDEX, MicroBatch, pack_sequences
from lit_adapt.nn.kernels import cross_entropy, flash_attention, onednn
from tests.support.factories import DECODER_FAMILIES, ENCODER_FAMILIES, make_model
from tests.support.reference_models import assert_same_gradients, make_random_sequences, perturb_weights


def make_language_batch(device="cpu"):
    tokens = pack_sequences(make_random_sequences())
    indices = torch.arange(0, len(tokens.input_ids), 3)
    return MicroBatch(
        tokens.to(torch.device(device)), tokens.input_ids[indices].to(device), indices.to(device)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("row_count", [0, 1, 23])
def test_the_chunked_vocabulary_loss_equals_cross_entropy(monkeypatch, dtype, row_count):
    monkeypatch.setitem(cross_entropy._LOGIT_CHUNK_SIZES, "cpu", 200)
    logits = (9 * torch.randn(row_count, 40)).to(dtype).requires_grad_()
    targets = torch.randint(40, (row_count,))
    targets[1::3] = IGNORE_INDEX
    actual = cross_entropy.compute_vocabulary_loss_sum(logits.clone(), targets) / 7
    expected = F.cross_entropy(logits.float(), targets, reduction="sum") / 7
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (actual, expected)))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("family", ["roberta", "modernbert", "gpt2", "llama", "electra"])
@pytest.mark.parametrize("uses_checkpointing", [False, True])
def test_onednn_gives_the_same_loss_and_gradients(monkeypatch, family, uses_checkpointing):
    reference = MLMAdaptModule(perturb_weights(make_model(family)))
    micro_batch = make_language_batch()
    calls = []
    module = copy.deepcopy(reference)
    expected = F.cross_entropy(reference.compute_logits(micro_batch), micro_batch.targets)
    kernel = torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda *args: calls.append(1) or kernel(*args))
    monkeypatch.setattr(onednn, "prefers_onednn", lambda: True)
    monkeypatch.setattr(onednn, "_MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    if uses_checkpointing:
        forward.enable_gradient_checkpointing(module.model)
    assert_same_gradients(
        module.model,
        module.compute_loss_sum(micro_batch) / len(micro_batch.targets),
        reference.model,
        expected,
    )
    assert len(calls) > 20


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_compiled_layers_give_the_same_loss_and_gradients(monkeypatch, family):
    graphs = []
    original_compile = torch.compile
    monkeypatch.setattr(
        forward,
        "_compile_function",
        lambda function: original_compile(
            function, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
        ),
    )
    reference = MLMAdaptModule(perturb_weights(make_model(family)))
    micro_batch = make_language_batch()
    module = copy.deepcopy(reference)
    forward.compile_layers(module.model)
    losses = [
        variant.compute_loss_sum(micro_batch) / len(micro_batch.targets) for variant in (module, reference)
    ]
    assert_same_gradients(module.model, losses[0], reference.model, losses[1])
    assert graphs


@pytest.mark.parametrize("family", [*ENCODER_FAMILIES, *DECODER_FAMILIES])
@pytest.mark.parametrize("uses_flash_attention", [False, True])
def test_a_step_never_reads_a_value_from_the_device(monkeypatch, family, uses_flash_attention):
    """Meta tensors have no values to read. They also check the shapes that FlashAttention is given."""
    module = MLMAdaptModule(make_model(family, dropout=0.1)).to("meta")
    monkeypatch.setattr(attention, "attend_in_groups", None)
    monkeypatch.setattr("lit_adapt.nn.families.base.select_attention", lambda _: attention.attend_packed)
    monkeypatch.setattr(attention, "supports_flash_attention", lambda *_: uses_flash_attention)
    module.compute_loss_sum(make_language_batch("meta")).backward()
    assert module.model.get_input_embeddings().weight.grad is not None


def emulate_flash_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, dropout, is_causal, scale, left, right):
    def make_mask(length):
        return torch.ones(length, length, dtype=torch.bool).triu(-left).tril(0 if is_causal else right)

    sequences = zip(
        q.split(cu_seqlens_q.diff().tolist()),
        *(heads.split(cu_seqlens_k.diff().tolist()) for heads in (k, v)),
        strict=True,
    )
    outputs = [
        F.scaled_dot_product_attention(
            *(heads.transpose(0, 1) for heads in qkv), make_mask(len(qkv[0])), dropout, scale=scale
        )
        for qkv in sequences
    ]
    return [torch.cat(outputs, 1).transpose(0, 1)]


@pytest.mark.parametrize("fault", [None, "no dropout", "no mask", "no cu_seqlens", "no window", "missing"])
def test_flash_attention_is_used_only_if_it_matches_the_reference(monkeypatch, fault):
    def run_kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, max_q, max_k, dropout, is_causal, _, scale, **window):
        if fault == "missing":
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        cu_seqlens = [
            offsets[[0, -1]] if fault == "no cu_seqlens" else offsets
            for offsets in (cu_seqlens_q, cu_seqlens_k)
        ]
        window_sizes = window.values() if window and fault != "no window" else (max_q, max_k)
        dropout = dropout * (fault != "no dropout")
        is_causal = is_causal and fault != "no mask"
        return emulate_flash_attention(q, k, v, *cu_seqlens, dropout, is_causal, scale, *window_sizes)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", run_kernel)
    rng_state = torch.get_rng_state()
    with torch.inference_mode():
        assert flash_attention.supports_flash_attention.__wrapped__(
            torch.device("cpu"), torch.bfloat16, 64
        ) == (fault is None)
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("window", [None, 20])
def test_flash_attention_equals_padded_attention_on_a_gpu(is_causal, window):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("FlashAttention needs an Ampere GPU or a later one")
    batch = pack_sequences([np.zeros(length, int) for length in (300, 5, 64)]).to(torch.device("cuda"))
    inputs = attention.AttentionInputs(
        *torch.randn(3, 369, 4, 64, device="cuda").bfloat16(), 0.0, window, is_causal
    )
    assert flash_attention.supports_flash_attention(inputs.query.device, torch.bfloat16, 64)
    outputs = (attend(inputs, batch, batch) for attend in (attention.attend_packed, attention.attend_padded))
    torch.testing.assert_close(*outputs, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_matmul_with_dropout_equals_dropout_followed_by_matmul(rate):
    left = torch.rand(2, 5, 7).requires_grad_()
    right = torch.randn(2, 7, 3).requires_grad_()
    outputs_and_gradients = []
    for multiply in (
        dropout.matmul_with_dropout,
        lambda left, right, rate: dropout.apply_dropout(left, rate) @ right,
    ):
        torch.manual_seed(0)
        output = multiply(left, right, rate)
        outputs_and_gradients.append((output, *torch.autograd.grad(output.square().sum(), (left, right))))
    torch.testing.assert_close(*outputs_and_gradients)


@given(st.lists(st.tuples(st.integers(1, 90), st.integers(1, 90)), min_size=1, max_size=12), st.booleans())
def test_grouped_attention_equals_attention_on_each_sequence(length_pairs, uses_unfused_attention):
    queries, keys = (
        pack_sequences([np.zeros(length, int) for length in lengths])
        for lengths in zip(*length_pairs, strict=True)
    )
    torch.manual_seed(0)
    q, k, v = (torch.randn(sum(batch.lengths), 2, 4, requires_grad=True) for batch in (queries, keys, keys))
    actual = attention.attend_in_groups(
        attention.AttentionInputs(q, k, v, 1e-12 * uses_unfused_attention), queries, keys
    )
    sequences = zip(q.split(queries.lengths), k.split(keys.lengths), v.split(keys.lengths), strict=True)
    outputs = [F.scaled_dot_product_attention(*(heads.transpose(0, 1) for heads in qkv)) for qkv in sequences]
    expected = torch.cat(outputs, dim=1).transpose(0, 1)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(output.square().sum(), (q, k, v)) for output in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_fused_projections_follow_the_parameters_across_updates(has_bias, dtype, device):
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(8, output_size, has_bias) for output_size in (8, 4, 4)).to(
        device
    )
    rows = torch.randn(5, 8, device=device, requires_grad=True)
    cache = linear.WeightCache()
    leaves = [rows, *layers.parameters()]
    tolerance = {"rtol": 0.02, "atol": 0.05} if dtype else {}
    for _ in range(2):
        with torch.autocast(device.type, dtype, enabled=dtype is not None), cache.activate():
            outputs = linear.apply_linear(rows, *layers), torch.cat([layer(rows) for layer in layers], dim=1)
        torch.testing.assert_close(*outputs, **tolerance)
        gradients = [torch.autograd.grad(output.float().sin().sum(), leaves) for output in outputs]
        torch.testing.assert_close(*gradients, **tolerance)
        for parameter in layers.parameters():
            parameter.data.add_(0.2)
