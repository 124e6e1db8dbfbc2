"""One short run in the fast tier for each method that released/test_losses.py does not train."""

import pytest

import lit_adapt
from tests.support.factories import TOPIC_WORDS


@pytest.mark.parametrize("arm", ["knn", "self_train"])
def test_an_arm_trains_and_exports_a_classifier(base_overrides, arm):
    overrides = [*base_overrides, f"arms=[{arm}]", "task.unlabelled=domain.txt", "debug=true"]

    results = lit_adapt.train(None, overrides)

    assert results["failures"] == []
    assert arm in {stage["step"] for stage in results["stages"]}
    (prediction,) = lit_adapt.load(results["arms"][arm]["model"]).predict(["the bread and the soup"])
    assert prediction in TOPIC_WORDS
