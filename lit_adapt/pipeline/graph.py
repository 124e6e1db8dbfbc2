"""A comparison as a graph of stages. With a sweep, the graph grows after each round of trials."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from lit_adapt.config.schema import Config
from lit_adapt.datasets.corpus import Corpus
from lit_adapt.datasets.span_sources import SpanSource
from lit_adapt.datasets.task import Task
from lit_adapt.errors import UserError
from lit_adapt.formats.files import expand_patterns, expand_user_path
from lit_adapt.metrics.scores import METRICS
from lit_adapt.pipeline.chain import Chain, Planner
from lit_adapt.pipeline.debugging import shrink_config
from lit_adapt.pipeline.example import add_example_data
from lit_adapt.pipeline.file_cache import FileCache
from lit_adapt.pipeline.input_paths import resolve_input_files
from lit_adapt.pipeline.inputs import Inputs
from lit_adapt.pipeline.models import find_model
from lit_adapt.pipeline.overwrites import check_overwrites
from lit_adapt.pipeline.snapshots import SnapshotBranches, plan_branches
from lit_adapt.pipeline.stage import Stage, compute_digest, sort_topologically
from lit_adapt.pipeline.steps import get_default_arms, parse_arm, resolve_optional_steps
from lit_adapt.pipeline.store import Store
from lit_adapt.pipeline.sweep import ArmPlanner, PlannedArm, StepSweep


@dataclass(frozen=True)
class Plan:
    """A comparison's stages, with the settings and data that they were planned from."""

    config: Config
    task: Task | None
    corpora: dict[str, list[Corpus | SpanSource]]
    """By step."""
    arms: dict[str, list[Chain]]
    """One chain per seed, with the selected settings. An arm has none while one of its sweeps is open."""
    branches: list[SnapshotBranches]
    stages: list[Stage]
    """Distinct, and in topological order."""
    store: Store
    run_dir: Path
    sweeps: dict[str, list[StepSweep]] = field(default_factory=dict)
    """By arm, for those that have a swept step."""
    preview_stages: list[Stage] = field(default_factory=list)
    """With sweeps, a sample of all rounds' stages that depends on no score. It identifies and validates the
    run, and is not executed."""
    attempted_keys: frozenset[str] = frozenset()
    """The stages of this command's earlier rounds. One that is unfinished has failed, and is not retried."""

    @property
    def group(self) -> str:
        """The comparison's name in W&B."""
        return self.config.wandb.group or self.run_dir.name

    @property
    def key(self) -> str:
        return _compute_plan_key(self.config, self.preview_stages or self.stages)

    def get_signed_score(self, score: Any) -> float:
        """Return `score`, negated if the task's metric is an error, so that higher is better."""
        return METRICS[self.config.task.type][self.config.task.metric].get_signed_score(score)

    def list_unfinished_stages(self) -> list[Stage]:
        """Return the stages that have no manifest in the store, except those in `attempted_keys`."""
        stages = (stage for stage in self.stages if stage.key not in self.attempted_keys)
        return [stage for stage in stages if self.store.read_summary(stage) is None]

    def list_stages_to_check(self) -> list[Stage]:
        """Return the unfinished stages, and a sample of those that later rounds will add."""
        preview_stages = self.preview_stages if self.list_open_sweeps() else []
        return replace(self, stages=[*self.stages, *preview_stages]).list_unfinished_stages()

    def list_open_sweeps(self) -> list[tuple[str, StepSweep]]:
        """Return each sweep that has not selected a trial yet, with its arm."""
        return [(arm, sweep) for arm, sweeps in self.sweeps.items() for sweep in sweeps if sweep.is_open]

    def get_stage(self, key: str) -> Stage:
        """Return the stage with `key`, which another process planned from the same settings."""
        for stage in self.stages:
            if stage.key == key:
                return stage
        raise UserError("An input file or model changed after this stage was planned. Run the command again.")


def make_plan(config: Config, *, download: bool, attempted_keys: Collection[str] = ()) -> Plan:
    """Read and validate every input of `config`, and return its plan.

    Without `download`, only a URL that has never been fetched needs the network. An unfinished stage in
    `attempted_keys` counts as failed.
    """
    config = add_example_data(resolve_input_files(config, refresh=download))
    config = shrink_config(config) if config.debug else config
    arm_names = resolve_optional_steps(make_planner(config, Inputs, download=download))
    config = replace(config, arms=arm_names or get_default_arms(config))
    steps = {arm: parse_arm(arm, config) for arm in config.arms}
    is_few_shot = any(config.steps[name].is_few_shot for step_names in steps.values() for name in step_names)
    if config.task.dev_fraction is None and config.task.test and is_few_shot:
        config = replace(config, task=replace(config.task, dev_fraction=0.0))
    # Validated even if no arm reads them, so that a mistyped path is reported.
    expand_patterns(config.domain.files, "domain.files")
    expand_patterns(config.domain.exclude, "domain.exclude")
    expand_patterns(config.task.unlabelled, "task.unlabelled")
    planner = make_planner(config, Inputs, download=download)
    task = planner.inputs.task

    store = Store(resolve_directory(config.cache_dir, "cache_dir"))
    arm_planner = ArmPlanner(planner, store, attempted_keys)
    planned_arms = {arm: arm_planner.plan_arm(step_names) for arm, step_names in steps.items()}
    arms = {arm: planned_arm.chains for arm, planned_arm in planned_arms.items()}
    sweeps = {arm: planned_arm.sweeps for arm, planned_arm in planned_arms.items() if planned_arm.sweeps}
    branches, corpora = _plan_branches_and_corpora(planned_arms, steps)
    stages = sort_topologically(
        [
            *(
                stage
                for arm_sweeps in sweeps.values()
                for sweep in arm_sweeps
                for stage in sweep.list_stages()
            ),
            *list_final_stages(chain for chains in arms.values() for chain in chains),
            *(stage for branch in branches for stage in branch.learners),
        ]
    )
    preview_chains = (
        chain for step_names in steps.values() for chain in arm_planner.iterate_preview_chains(step_names)
    )
    preview_stages = sort_topologically(list_final_stages(preview_chains)) if sweeps else []
    default_run_dir = f"runs/{_compute_plan_key(config, preview_stages or stages)[:8]}"
    run_dir = resolve_directory(config.run_dir or default_run_dir, "run_dir")
    plan = Plan(
        config,
        task,
        corpora,
        arms,
        branches,
        stages,
        store,
        run_dir,
        sweeps,
        preview_stages,
        frozenset(attempted_keys),
    )
    check_overwrites(plan)
    return plan


def plan_next_round(plan: Plan) -> Plan:
    """Return the plan that follows `plan`, after an attempt to run each of its stages."""
    return make_plan(plan.config, download=False, attempted_keys=[stage.key for stage in plan.stages])


def list_final_stages(chains: Iterable[Chain]) -> list[Stage | None]:
    """Return the stages of `chains` on which no other stage of the same chain depends."""
    return [
        stage
        for chain in chains
        for stage in (*chain.required_stages, *chain.extra_evaluations.values(), *chain.extra_stages)
    ]


def _plan_branches_and_corpora(
    planned_arms: dict[str, PlannedArm], steps: dict[str, list[str]]
) -> tuple[list[SnapshotBranches], dict[str, list[Corpus | SpanSource]]]:
    """Return the snapshot branches of the arms whose settings are selected, and their corpora by step."""
    branches = []
    corpora: dict[str, list[Corpus | SpanSource]] = {}
    planners = {
        id(planned_arm.planner): planned_arm.planner
        for planned_arm in planned_arms.values()
        if planned_arm.planner
    }
    for planner in planners.values():
        arms = (arm for arm, planned_arm in planned_arms.items() if planned_arm.planner is planner)
        branches += plan_branches(planner, {arm: steps[arm] for arm in arms})
        corpora |= {step: list(step_corpora.values()) for step, step_corpora in planner.corpora.items()}
    return branches, corpora


def _compute_plan_key(config: Config, stages: list[Stage]) -> str:
    """Return the digest that identifies a comparison of `config.arms` with `stages`."""
    return compute_digest([config.arms, [stage.key for stage in stages]])


def make_planner(config: Config, inputs_class: type[Inputs], *, download: bool) -> Planner:
    """Return a planner for `config` that reads data through `inputs_class`."""
    file_cache = FileCache(resolve_directory(config.cache_dir, "cache_dir"))
    find_cached_model = cache(partial(find_model, file_cache=file_cache, download=download))
    return Planner(config, inputs_class(config, file_cache), find_cached_model)


def resolve_directory(name: str, setting: str) -> Path:
    """Return the absolute path of `name`, the value of `setting`, or raise if it cannot be a directory."""
    path = expand_user_path(name).resolve()
    if not (ancestor := next(parent for parent in (path, *path.parents) if parent.exists())).is_dir():
        raise UserError(f"{setting}: {ancestor} is a file. Name a directory.")
    return path
