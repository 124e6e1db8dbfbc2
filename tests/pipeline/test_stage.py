"""A stage's dependencies and key, for the containers that a plugin's arguments may use."""

import pytest

from lit_adapt.pipeline.folds import CrossValidationArguments
from lit_adapt.pipeline.stage import Output, Stage


def make_stage(evaluations):
    arguments = CrossValidationArguments(evaluations=evaluations, folds=[], task_type="", metric="")
    return Stage("name", "step", arguments, "size")


@pytest.mark.parametrize(
    "wrap_output", [lambda output: [[output]], lambda output: (output,), lambda output: {"name": output}]
)
def test_an_output_in_any_container_is_a_dependency_and_part_of_the_key(wrap_output):
    upstream = make_stage([])
    stage = make_stage(wrap_output(Output(upstream)))
    assert stage.upstream == [upstream]
    assert stage.key != make_stage(wrap_output(Output(upstream, "model"))).key
