"""The dev score over the course of adaptation: an arm's later steps, repeated from each snapshot."""

from dataclasses import replace
from typing import NamedTuple, cast

from lit_adapt.errors import UserError
from lit_adapt.pipeline.chain import Chain, Planner
from lit_adapt.pipeline.learners import LearnerArguments
from lit_adapt.pipeline.stage import SNAPSHOT_DIRECTORY, Output, Stage, sort_topologically
from lit_adapt.pipeline.steps import extend_chain


class SnapshotBranches(NamedTuple):
    """One step's branches for one seed. They are not evaluated on test, as only dev may choose among them."""

    arm: str
    step: str
    """With its occurrence number, if the arm has the step more than once."""
    adaptation: Stage
    learners: list[Stage]
    """Without the step, from each snapshot, and after the whole step."""


def plan_branches(planner: Planner, arms: dict[str, list[str]]) -> list[SnapshotBranches]:
    """Return the branches of each step with `snapshots` in `arms`, which maps an arm to its steps."""
    config = planner.config
    all_branches = [
        _plan_step_branches(planner, arm, steps, index, seed)
        for arm, steps in arms.items()
        for index, step in enumerate(steps)
        if getattr(config.steps[step], "snapshots", 0)
        for seed in config.seeds
    ]
    branches_with_dev = [branches for branches in all_branches if _has_dev_split(branches.learners[-1])]
    if all_branches and not branches_with_dev:
        raise UserError(
            f"steps.{all_branches[0].adaptation.step}.snapshots compares dev scores, so it needs task.train, "
            "dev rows and a learner that trains. Provide them, or remove the setting."
        )
    return branches_with_dev


def _has_dev_split(stage: Stage) -> bool:
    """Return whether the learner `stage`, or an upstream stage of the same step, is scored on dev."""
    step_arguments = (
        upstream.arguments for upstream in sort_topologically([stage]) if upstream.step == stage.step
    )
    return any(isinstance(arguments, LearnerArguments) and arguments.dev for arguments in step_arguments)


def _plan_step_branches(
    planner: Planner, arm: str, steps: list[str], index: int, seed: int
) -> SnapshotBranches:
    """Return the branches of `steps[index]` in `arm`, for `seed`."""
    step = steps[index]
    snapshot_count = planner.config.steps[step].snapshots
    initial_chain = extend_chain(planner, Chain(seed, planner.config.model), steps[:index])
    adapted_chain = extend_chain(planner, initial_chain, [step])
    adaptation = cast(Stage, adapted_chain.model_stage)
    snapshot_chains = [
        replace(
            adapted_chain,
            steps=(*initial_chain.steps, f"{step}@{ordinal / (snapshot_count + 1):.0%}"),
            snapshot=Output(adaptation, f"{SNAPSHOT_DIRECTORY}/{ordinal}"),
        )
        for ordinal in range(1, snapshot_count + 1)
    ]
    prefixes = (initial_chain, *snapshot_chains, adapted_chain)
    learners = [extend_chain(planner, prefix, steps[index + 1 :]).model_stage for prefix in prefixes]
    name = step if steps.count(step) == 1 else f"{step} {steps[: index + 1].count(step)}"
    return SnapshotBranches(arm, name, adaptation, cast(list[Stage], learners))
