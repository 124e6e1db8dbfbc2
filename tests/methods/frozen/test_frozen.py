"""The `frozen` learner and its features."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch

import lit_adapt
from lit_adapt.methods.frozen.model import FeatureExtractor
from lit_adapt.nn.batch import pack_sequences
from lit_adapt.nn.forward import compute_layer_means
from tests.support.factories import (
    ENCODER_FAMILIES,
    make_model,
    read_jsonl,
    save_model,
)
from tests.support.reference_models import make_padded_inputs, make_random_sequences, perturb_weights


@pytest.mark.parametrize("family", [*ENCODER_FAMILIES, "gpt2", "llama", "t5", "electra", "bart"])
def test_features_are_the_means_of_transformers_hidden_states(family, device):
    model = perturb_weights(make_model(family)).to(device).eval()
    sequences = make_random_sequences()
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    states = torch.stack(
        encoder(**make_padded_inputs(sequences, device), output_hidden_states=True).hidden_states, 1
    )
    expected = torch.stack(
        [layer_states[:, : len(row)].mean(dim=1) for layer_states, row in zip(states, sequences, strict=True)]
    )
    torch.testing.assert_close(
        compute_layer_means(model, pack_sequences(sequences).to(device)), expected, rtol=1e-4, atol=1e-4
    )


def test_frozen_extracts_each_row_once_for_all_seeds_and_its_export_agrees(base_overrides, monkeypatch):
    save_model("model", "modernbert")
    extraction_counts = Counter()
    extract_features = FeatureExtractor.extract_features
    monkeypatch.setattr(
        FeatureExtractor,
        "extract_features",
        lambda self, rows: extraction_counts.update(rows) or extract_features(self, rows),
    )
    settings = [*base_overrides, "arms=[frozen]", "steps.frozen={max_steps: 30, lr: 5e-2}"]
    lit_adapt.train(None, settings)
    first_run_count = extraction_counts.total()
    results = lit_adapt.train(None, [*settings, "seeds=[0,1,2]"])
    arm = results["arms"]["frozen"]
    layer_weights = next(stage["layer_shares"] for stage in results["stages"] if "layer_shares" in stage)
    assert 180 <= first_run_count == extraction_counts.total() < 190
    assert min(arm["scores"]) > 0.85
    assert len(set(layer_weights)) == 4

    rows = read_jsonl(arm["predictions"][np.argmax(arm["dev_scores"])])
    shutil.rmtree("runs/.cache")
    probabilities = lit_adapt.load(arm["model"]).predict_proba([row["text"] for row in rows])
    assert probabilities.max(axis=1) == pytest.approx([row["confidence"] for row in rows], abs=2e-4)
