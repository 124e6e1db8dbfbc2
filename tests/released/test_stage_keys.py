"""A stage whose result is unchanged keeps the key that release 0.1.0 gave it, so users' caches stay valid.

`data/changed_*_keys.json` list the deliberate exceptions, which are pinned at their new keys:

- The span stages have new versions: a span can start and end at any character, and a reader reads all
  entity types in one pass. Their descendants' keys change with them.
- The default `lr` of `finetune` depends on the model's size, so a recipe that sets none gives these tiny
  models another rate.
"""

import pytest

from .scenarios import RECIPE_ARGUMENTS, SCENARIOS
from .workspace import list_stage_keys, read_pins

pytestmark = pytest.mark.usefixtures("released_inputs")


def check_stage_keys(name, pins_name, target):
    changes = read_pins(f"changed_{pins_name}").get(name, {"obsolete": {}, "added": []})
    expected = {
        key: stage for key, stage in read_pins(pins_name)[name].items() if key not in changes["obsolete"]
    }
    expected |= dict.fromkeys(changes["added"], "a stage that changed after the release")

    actual = list_stage_keys(name)

    missing_stages = [stage for key, stage in expected.items() if key not in actual]
    assert actual == set(expected), (
        f"These stages have new keys, upstream ones first: {missing_stages}. If their results changed on "
        f"purpose, run `python -m tests.released.regenerate {target}` and add a changelog entry."
    )


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_explicit_settings_keep_their_stage_keys(scenario):
    if scenario == "word2vec":
        pytest.importorskip("gensim", reason="word2vec needs gensim; run `make install-gensim`")
    check_stage_keys(scenario, "scenario_keys", "keys")


@pytest.mark.parametrize("recipe", RECIPE_ARGUMENTS)
def test_shipped_recipes_with_default_settings_keep_their_stage_keys(recipe):
    """This is the only test in this package that a changed default can fail."""
    check_stage_keys(recipe, "recipe_keys", "defaults")
