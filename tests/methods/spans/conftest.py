"""Fixtures for runs on entities and answers."""

import pytest

from tests.support.factories import make_model


@pytest.fixture
def span_overrides(base_overrides):
    """Overrides for a model that has no dropout, and whose initial weights already encode positions."""
    model = make_model("modernbert", initializer_range=0.1, num_hidden_layers=2, global_attn_every_n_layers=2)
    model.save_pretrained("model")
    return base_overrides
