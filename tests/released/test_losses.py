"""Seeded training gives the losses of release 0.1.0, for every LightningModule.

`data/changed_losses.json` lists deliberate exceptions. A seed draws other dropout masks than in the
release, so `data/dropout_losses.json` holds later values.
"""

import pytest

from .scenarios import DROPOUT_OVERRIDES, LOSS_SCENARIOS
from .workspace import LOSS_TOLERANCE, read_losses, read_pins, train_scenario

pytestmark = pytest.mark.usefixtures("released_inputs")


def check_losses(expected, scenario, directory, *overrides):
    results = train_scenario(scenario, f"run_dir={directory}/run", f"cache_dir={directory}/cache", *overrides)

    losses = read_losses(results)
    assert expected
    assert {label: losses.get(label) for label in expected} == pytest.approx(expected, rel=LOSS_TOLERANCE), (
        "If training changed on purpose, run `python -m tests.released.regenerate losses`."
    )


@pytest.mark.parametrize("scenario", LOSS_SCENARIOS)
def test_losses_without_dropout_equal_the_released_ones(scenario, tmp_path):
    expected = read_pins("losses")[scenario] | read_pins("changed_losses").get(scenario, {})
    check_losses(expected, scenario, tmp_path)


@pytest.mark.parametrize("scenario", DROPOUT_OVERRIDES)
def test_losses_with_dropout_are_unchanged(scenario, tmp_path):
    check_losses(read_pins("dropout_losses")[scenario], scenario, tmp_path, *DROPOUT_OVERRIDES[scenario])
