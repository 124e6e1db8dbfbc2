"""Inputs and assertions for comparing the fast path with transformers' own forward pass."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

SEQUENCE_LENGTHS = [9, 3, 64, 17, 17]


def make_random_sequences(lengths=SEQUENCE_LENGTHS):
    """Return random token ids of the given `lengths`, between a start token and an end token."""
    rng = np.random.default_rng(0)
    return [np.array([0, *rng.integers(5, 400, length - 2), 2]) for length in lengths]


def pad_rows(rows, padding_value, device):
    return pad_sequence([torch.as_tensor(row) for row in rows], True, padding_value).to(device)


def make_padded_inputs(sequences, device):
    """Return the `input_ids` and `attention_mask` that transformers takes for `sequences`."""
    mask = pad_rows([np.ones_like(row) for row in sequences], 0, device)
    return {"input_ids": pad_rows(sequences, 1, device), "attention_mask": mask}


def perturb_weights(model):
    """Add noise to the weights of `model`. Its initial attention is nearly uniform, which hides errors."""
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.15 * torch.randn_like(weight)
    return model


def assert_same_gradients(model, loss, reference, reference_loss):
    """Backpropagate both losses, and assert that they and all parameter gradients are close."""
    loss.backward()
    reference_loss.backward()
    torch.testing.assert_close(loss, reference_loss, rtol=1e-5, atol=1e-5)
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    reference_gradients = {name: weight.grad for name, weight in reference.named_parameters()}
    torch.testing.assert_close(gradients, reference_gradients, rtol=1e-4, atol=1e-5)
