"""Memory estimates from a model's config, and the early rejection of one that cannot fit."""

import re

import pytest
import torch
import transformers

from lit_adapt.launch import memory_estimates
from lit_adapt.launch.memory_estimates import Device, compute_model_size


@pytest.mark.parametrize(
    "family", ["bert", "distilbert", "modernbert", "albert", "gpt2", "mistral", "qwen2", "t5", "bart"]
)
def test_the_parameter_count_is_within_three_percent_of_transformers(family):
    config = transformers.AutoConfig.for_model(family)
    auto_class = (
        transformers.AutoModelForCausalLM if family in ("mistral", "qwen2") else transformers.AutoModel
    )
    with torch.device("meta"):
        model = auto_class.from_config(config)
    expected = sum(weight.numel() for name, weight in model.named_parameters() if "pooler" not in name)
    model_size = compute_model_size(config.to_dict())
    assert model_size.embedding_parameters + model_size.layer_parameters == pytest.approx(expected, rel=0.03)


@pytest.fixture
def large_model_overrides(base_overrides, monkeypatch):
    """Settings for a 7B model on a 24 GB GPU. It has no weights, so loading it would fail."""
    transformers.MistralConfig().save_pretrained("large")
    for module in ("plan_command", "memory_estimates"):
        monkeypatch.setattr(f"lit_adapt.launch.{module}.detect_device", lambda _: Device(True, 24e9))
    return [*base_overrides, "model=large", "arms=[dapt]", "steps.finetune.lora_rank=8"]


def test_plan_shows_memory_and_warns_when_a_model_cannot_fit(large_model_overrides, run_cli):
    exit_status, output, error = run_cli("plan", *large_model_overrides)
    assert exit_status == 0
    assert re.search(r"dapt cannot fit.* 116 GB.*GPU has 24 GB.*steps\.dapt\.lora_rank=8", error)
    _, output, error = run_cli("plan", *large_model_overrides, "steps.dapt.lora_rank=8")
    assert "cannot fit" not in error
    assert 15 < float(re.search(r"\n *dapt .* ([\d.]+) GB", output)[1]) < 24


def test_train_rejects_a_model_that_cannot_fit_before_loading_it(large_model_overrides, run_cli):
    exit_status, _, error = run_cli("train", *large_model_overrides)
    assert (exit_status, "dapt cannot fit" in error) == (2, True)


def test_an_unsupported_config_has_no_estimate():
    assert memory_estimates.compute_model_size({"model_type": "custom", "hidden_size": "wide"}) is None
