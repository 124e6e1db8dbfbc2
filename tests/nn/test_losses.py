"""Losses for imbalanced labels, and for each type of task."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.utils.class_weight import compute_class_weight

import lit_adapt
from lit_adapt.config.learners import LossSettings
from lit_adapt.nn.batch import MicroBatch, pack_sequences
from lit_adapt.nn.losses import (
    LabelLoss,
    compute_binary_loss,
    compute_class_loss,
    compute_dice_loss,
    compute_tversky_loss,
)
from tests.support.factories import make_model
from tests.support.reference_models import (
    assert_same_gradients,
    make_padded_inputs,
    make_random_sequences,
    perturb_weights,
)

PROBABILITIES = torch.tensor([0.9, 0.2, 0.1])
TARGETS = torch.tensor([1.0, 0, 0])
LOSSES = ["cross_entropy", "focal", "dice", "dsc", "tversky"]


def test_dice_matches_hand_computed_values():
    assert compute_dice_loss(PROBABILITIES, TARGETS, squared=False) == pytest.approx(0.125, abs=1e-6)
    assert compute_dice_loss(PROBABILITIES, TARGETS) == pytest.approx(0.020979, abs=1e-6)
    # (1 - p) * p = (0.09, 0.16, 0.09)
    assert compute_dice_loss(PROBABILITIES, TARGETS, squared=False, alpha=1) == pytest.approx(
        1 - 1.18 / 2.34, abs=1e-6
    )
    assert compute_tversky_loss(PROBABILITIES, TARGETS, beta=0.7) == pytest.approx(
        1 - 1.9 / (1.9 + 0.3 * 0.3 + 0.7 * 0.1), abs=1e-6
    )


def test_focal_matches_hand_computed_values():
    settings = LossSettings(loss="focal")
    assert compute_class_loss(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0]), settings) == pytest.approx(
        -0.04 * np.log(0.8)
    )
    expected = [-(error**2) * np.log(1 - error) for error in (0.1, 0.2, 0.1)]
    assert compute_binary_loss(PROBABILITIES.logit(), TARGETS, settings).tolist() == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_is_lower_for_the_target_and_has_finite_gradients_when_saturated(loss):
    settings = LossSettings(loss=loss, focal_gamma=0.5)
    logits = torch.tensor([[2.0, 0], [0, 2], [200, -200], [-200, 200]], requires_grad=True)
    indicators = torch.tensor([1.0, 0]).expand(4, 2)
    for losses in (
        compute_class_loss(logits, torch.zeros(4, dtype=int), settings),
        compute_binary_loss(logits, indicators, settings).sum(1),
    ):
        assert losses[0] < losses[1]
        assert torch.autograd.grad(losses.sum(), logits)[0].isfinite().all()


def test_class_weights_match_scikit_learn_and_torch():
    targets = np.array([0, 0, 0, 0, 1, 2, 2])
    logits = torch.randn(7, 3)
    weights = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=targets)).float()
    loss = LabelLoss("classification", "abc", LossSettings(class_weights="balanced"), targets)
    assert loss(logits, torch.tensor(targets)) / 7 == pytest.approx(
        F.cross_entropy(logits, torch.tensor(targets), weights)
    )

    indicators = F.one_hot(torch.tensor(targets)).float()
    loss = LabelLoss("multilabel", "abc", LossSettings(class_weights={"b": "5"}))
    expected = F.binary_cross_entropy_with_logits(logits, indicators, pos_weight=torch.tensor([1.0, 5, 1]))
    assert loss(logits, indicators) / 7 == pytest.approx(expected)


@pytest.mark.parametrize(
    ("problem_type", "label_count"), [("multi_label_classification", 3), ("regression", 1)]
)
def test_other_task_types_have_transformers_loss(problem_type, label_count, device):
    reference = perturb_weights(
        make_model("roberta", "cls", problem_type=problem_type, num_labels=label_count)
    ).to(device)
    sequences = make_random_sequences()
    targets = torch.rand(5, label_count, device=device)
    targets = targets.round() if label_count > 1 else targets
    module = lit_adapt.ClsFinetuneModule(copy.deepcopy(reference)).to(device)
    batch = pack_sequences(sequences).to(device)
    loss = module.compute_loss_sum(MicroBatch(batch, targets, batch.start_indices)) / 5
    assert_same_gradients(
        module.model, loss, reference, reference(**make_padded_inputs(sequences, device), labels=targets).loss
    )


def test_a_large_class_weight_biases_predictions_towards_its_label(base_overrides):
    overrides = [
        "arms=[base]",
        "steps.finetune={max_steps: 8, lr: 3e-3, loss: focal, class_weights: {sport: 100}}",
    ]
    model = lit_adapt.train(None, base_overrides + overrides)["arms"]["base"]["model"]
    assert lit_adapt.load(model).predict(["bread soup", "moon star"]) == ["sport", "sport"]
