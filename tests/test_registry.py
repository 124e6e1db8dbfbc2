"""The registry: the consistency of the built-in methods, and errors for plugins."""

import inspect
from collections import Counter
from importlib.metadata import EntryPoint
from pkgutil import resolve_name

import pytest

from lit_adapt import registry
from lit_adapt.config.learners import ClassifierStep
from lit_adapt.config.loader import load_config, to_yaml
from lit_adapt.config.steps import Step
from lit_adapt.errors import UserError
from lit_adapt.pipeline.stage import StageArguments
from lit_adapt.predictors.base import Predictor
from lit_adapt.registry import Method, StepDefinition

NEW_STEP = Method(steps={"unchanged": StepDefinition(Step(), lambda planner, chain, step: chain)})
NEW_LEARNER = Method(steps={"new": StepDefinition(ClassifierStep(), lambda planner, chain, step: chain)})
DUPLICATE_STEP = Method(steps={"tapt": NEW_STEP.steps["unchanged"]})


@pytest.fixture
def install_plugin(monkeypatch):
    def install_entry_point(reference):
        entry_point = EntryPoint("example", reference, registry.ENTRY_POINT_GROUP)
        monkeypatch.setattr(registry, "entry_points", lambda group: [entry_point])
        registry.load_methods.cache_clear()

    yield install_entry_point
    registry.load_methods.cache_clear()


def list_subclasses(base):
    return {cls for subclass in base.__subclasses__() for cls in (subclass, *list_subclasses(subclass))}


def test_each_stage_kind_is_unique_and_its_functions_take_its_arguments():
    registry.load_methods()
    classes = [cls for cls in list_subclasses(StageArguments) if "kind" in vars(cls)]
    kind_counts = Counter(cls.kind for cls in classes)
    assert {"adapt", "finetune", "evaluate"} <= kind_counts.keys()
    assert set(kind_counts.values()) == {1}
    for cls in (cls for cls in list_subclasses(StageArguments) if hasattr(cls, "runner")):
        for reference in filter(None, (cls.runner, cls.checker)):
            _, parameter = inspect.signature(resolve_name(reference), eval_str=True).parameters.values()
            assert issubclass(cls, parameter.annotation), reference


def test_each_predictor_reference_names_a_predictor():
    references = registry.get_predictors()
    assert "transformer" in references
    assert all(issubclass(resolve_name(reference), Predictor) for reference in references.values())


def test_saved_settings_name_a_plugin_step_only_if_an_arm_uses_it(install_plugin):
    install_plugin(f"{__name__}:NEW_STEP")
    assert "unchanged:" in to_yaml(load_config(None, ["arms=[base,unchanged]"]))
    assert "unchanged:" not in to_yaml(load_config(None, ["arms=[base]"]))


def test_saved_settings_keep_the_changed_settings_of_a_plugin_step_that_no_arm_names(
    install_plugin, tmp_path
):
    install_plugin(f"{__name__}:NEW_LEARNER")
    config = load_config(None, ["arms=[self_train]", "steps.self_train.teachers=[new]", "steps.new.lr=0.5"])
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "saved.yaml").steps["new"].lr == 0.5


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (f"{__name__}:DUPLICATE_STEP", "both define the step tapt"),
        (f"{__name__}:list_subclasses", "is not a lit_adapt.registry.Method"),
        ("missing_package:METHOD", "cannot be imported .ModuleNotFoundError.*uninstall example"),
    ],
)
def test_a_faulty_plugin_is_named_in_the_error(install_plugin, reference, message):
    install_plugin(reference)
    with pytest.raises(UserError, match=message):
        load_config()
