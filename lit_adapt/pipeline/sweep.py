"""Plans each arm, and chooses its swept settings on dev by successive halving over seeds.

After Jamieson and Talwalkar (2016), "Non-stochastic Best Arm Identification and Hyperparameter
Optimization". The budget is seeds rather than updates, so every trial's stages are those of a run without
a sweep: they are cached, and the selected trial's are the arm's final models.

Planning only reads the store. While a sweep is open, it returns the trials of the rounds so far, and the
caller runs them and plans again.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Literal, NamedTuple, cast

from lit_adapt.config.sweep import TrialSettings, apply_trial
from lit_adapt.datasets.task import Task
from lit_adapt.errors import UserError
from lit_adapt.metrics.scores import METRICS
from lit_adapt.pipeline.chain import Chain, Planner
from lit_adapt.pipeline.folds import FoldPlanner
from lit_adapt.pipeline.stage import Stage, sort_topologically
from lit_adapt.pipeline.steps import extend_chain
from lit_adapt.pipeline.store import Store

_REDUCTION_FACTOR = 3
"""Each round keeps a third of the trials, and gives them three times the seeds."""

# Two standard errors of a difference between accuracies on n rows are at most 1.41 / sqrt(n).
_MARGIN_PER_ROOT_ROW_COUNT = 1.5
_MIN_MARGIN = 0.03  # for the variance between seeds, which more dev rows do not reduce

type TrialStatus = Literal["running", "selected", "finished", "stopped", "failed"]
type _Selection = tuple[tuple[str, int], ...]
"""Pairs of a step's name and the index of a trial in its sweep."""


@dataclass
class Trial:
    """One combination of a swept step's settings, in one arm."""

    index: int
    settings: TrialSettings
    status: TrialStatus = "running"
    learners: dict[int, Stage] = field(default_factory=dict)
    """By seed, the stages whose dev scores rank it."""
    dev_scores: dict[int, float] = field(default_factory=dict)
    """By seed, for the learners that have finished."""

    @property
    def label(self) -> str:
        # Stage names are sent to W&B, so they must not contain the user's text.
        if self.settings and all(isinstance(value, int | float | None) for value in self.settings.values()):
            return ", ".join(f"{key}={value}" for key, value in self.settings.items())
        return f"trial {self.index + 1}"


@dataclass
class StepSweep:
    """The trials of one step in one arm."""

    step: str
    trials: list[Trial]
    round_number: int = 0
    """The current or last round, counted from 1. It is 0 while an earlier sweep of the arm is open."""

    @property
    def is_open(self) -> bool:
        return any(trial.status == "running" for trial in self.trials)

    @property
    def selected_trial(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.status == "selected"), None)

    def describe_progress(self) -> str:
        """Return what remains of this open sweep."""
        if not self.round_number:
            return f"{len(self.trials)} trials, after the previous sweep"
        running_trials = [trial for trial in self.trials if trial.status == "running"]
        return (
            f"round {self.round_number}: {len(running_trials)} of {len(self.trials)} trials "
            f"on seeds {list(running_trials[0].learners)}"
        )

    def list_stages(self) -> list[Stage]:
        """Return all trials' stages in topological order. One that is a single trial's is named after it."""
        labels = {
            stage.key: trial.label for trial in self.trials for stage in self.list_unshared_stages(trial)
        }
        stages = sort_topologically(stage for trial in self.trials for stage in trial.learners.values())
        if len(self.trials) == 1:
            return stages
        return [
            replace(stage, name=f"{stage.name} [{labels[stage.key]}]") if stage.key in labels else stage
            for stage in stages
        ]

    def list_unshared_stages(self, trial: Trial) -> list[Stage]:
        """Return the stages of `trial` that no other trial depends on."""
        return [
            stage
            for stage in sort_topologically(trial.learners.values())
            if self._trial_counts[stage.key] == 1
        ]

    @cached_property
    def _trial_counts(self) -> Counter[str]:
        """By stage key, the number of trials that depend on the stage."""
        return Counter(
            stage.key for trial in self.trials for stage in sort_topologically(trial.learners.values())
        )


class PlannedArm(NamedTuple):
    """An arm's chains and sweeps."""

    chains: list[Chain]
    """One per seed, with the selected settings. There are none while a sweep is open."""
    sweeps: list[StepSweep]
    planner: Planner | None
    """The planner with the selected settings, once every sweep has selected a trial."""


class ArmPlanner:
    """Plans the arms of one run. An unfinished stage in `attempted_keys` counts as failed."""

    def __init__(self, planner: Planner, store: Store, attempted_keys: Collection[str]) -> None:
        self._config = planner.config
        self._base_planner = planner
        self._store = store
        self._attempted_keys = frozenset(attempted_keys)
        self._planners: dict[_Selection, Planner] = {}
        self._fold_planners: dict[_Selection, FoldPlanner] = {}

    def plan_arm(self, steps: list[str]) -> PlannedArm:
        """Return the arm with `steps`. Its sweeps are decided in order, each after the previous one."""
        scoring_steps = self._find_swept_steps(steps)
        sweeps = [StepSweep(step, self._create_trials(step)) for step in scoring_steps]
        selection: _Selection = ()
        for sweep_count, sweep in enumerate(sweeps, start=1):
            self._advance_sweep(sweep, selection, scoring_steps[sweep.step])
            if sweep.is_open:
                return PlannedArm([], sweeps, None)
            if sweep.selected_trial is None:
                # Every trial failed. A chain that depends on a failed stage makes the arm fail as any other.
                chain = self._plan_chain((*selection, (sweep.step, 0)), steps, self._config.seeds[0])
                return PlannedArm([chain], sweeps[:sweep_count], None)
            selection = (*selection, (sweep.step, sweep.selected_trial.index))
        chains = [self._plan_chain(selection, steps, seed) for seed in self._config.seeds]
        return PlannedArm(chains, sweeps, self._get_planner(selection))

    def iterate_preview_chains(self, steps: list[str]) -> Iterator[Chain]:
        """Yield every trial of the arm with `steps` for one seed, and the arm for all seeds.

        Each sweep is assumed to select its first trial, so the chains do not depend on any score.
        """
        selection: _Selection = ()
        for step, scoring_steps in self._find_swept_steps(steps).items():
            for index in range(len(self._config.steps[step].sweep)):
                yield self._plan_chain((*selection, (step, index)), scoring_steps, self._config.seeds[0])
            selection = (*selection, (step, 0))
        for seed in self._config.seeds:
            yield self._plan_chain(selection, steps, seed)

    def _find_swept_steps(self, steps: list[str]) -> dict[str, list[str]]:
        """Return each swept step of the arm with `steps`, and the steps whose dev score ranks its trials."""
        scoring_steps: dict[str, list[str]] = {}
        for index, step in enumerate(steps):
            for learner in self._config.steps[step].list_nested_learners():
                scoring_steps.setdefault(learner, [*steps[:index], learner])
            scoring_steps.setdefault(step, steps)
        # The step that names an unknown learner reports that error when it is planned.
        swept_steps = {name for name, step in self._config.steps.items() if step.sweep}
        return {step: names for step, names in scoring_steps.items() if step in swept_steps}

    def _create_trials(self, step: str) -> list[Trial]:
        """Return the trials in the sweep of `step`, or raise a `UserError` if the task has no dev rows."""
        task = self._base_planner.inputs.task
        if task is None or not task.dev:
            # With `task.shots`, no dev split is held out, whatever `task.dev_fraction` is.
            alternative = " or task.dev_fraction=0.2" if self._config.task.shots is None else ""
            raise UserError(
                f"steps.{step}.sweep chooses on dev rows, and this run has none. "
                f"Set task.dev=FILE{alternative}, or set steps.{step}.sweep=null."
            )
        return [Trial(index, settings) for index, settings in enumerate(self._config.steps[step].sweep)]

    def _advance_sweep(self, sweep: StepSweep, selection: _Selection, scoring_steps: list[str]) -> None:
        """Replay the rounds of `sweep` from the stored scores, up to the first round that is unfinished."""
        seeds = self._config.seeds
        trials = sweep.trials
        for seed_count in list_seed_counts(len(seeds)):
            sweep.round_number += 1
            for trial in trials:
                for seed in seeds[len(trial.learners) : seed_count]:
                    chain = self._plan_chain((*selection, (sweep.step, trial.index)), scoring_steps, seed)
                    trial.learners[seed] = cast(Stage, chain.dev_stage)
                    if (dev_score := self._read_dev_score(trial.learners[seed], sweep.step)) is not None:
                        trial.dev_scores[seed] = dev_score
            if any(map(self._is_pending, trials)):
                return
            trials = self._eliminate_trials(trials, is_last_round=seed_count == len(seeds))
            if len(trials) < 2:
                break
        for trial in trials:
            trial.status = "selected"

    def _read_dev_score(self, learner: Stage, step: str) -> float | None:
        """Return the dev score of `learner`, which ranks a trial of `step`, or None if it is unfinished."""
        if (summary := self._store.read_summary(learner)) is None:
            return None
        if summary.get("dev_score") is None:
            raise UserError(
                f"steps.{step}.sweep compares dev scores, and {learner.name} does not compute one. "
                "Remove that sweep or that arm."
            )
        return summary["dev_score"]

    def _is_pending(self, trial: Trial) -> bool:
        """Return whether `trial` has a learner that is unfinished and has not been attempted."""
        learners = (stage for seed, stage in trial.learners.items() if seed not in trial.dev_scores)
        return any(stage.key not in self._attempted_keys for stage in learners)

    def _eliminate_trials(self, trials: list[Trial], *, is_last_round: bool) -> list[Trial]:
        """Return those of `trials` that continue after a finished round, and set the others' status."""
        metric = METRICS[self._config.task.type][self._config.task.metric]
        score_count = max(1, *(len(trial.dev_scores) for trial in trials))
        scores = {
            trial.index: metric.get_signed_score(fmean(trial.dev_scores.values()))
            for trial in trials
            if len(trial.dev_scores) == score_count
        }
        dev_row_count = len(cast(Task, self._base_planner.inputs.task).dev or ())
        retained_indices = select_continuing_trials(scores, dev_row_count, is_fraction=metric.is_fraction)
        retained_indices = retained_indices[:1] if is_last_round else retained_indices
        for trial in trials:
            if trial.index not in scores:
                trial.status = "failed"
            elif trial.index not in retained_indices:
                trial.status = "finished" if is_last_round else "stopped"
        return [trial for trial in trials if trial.index in retained_indices]

    def _plan_chain(self, selection: _Selection, steps: list[str], seed: int) -> Chain:
        """Return the chain of `steps` for `seed`, with the trials in `selection` and any folds."""
        planner = self._get_planner(selection)
        if not (planner.inputs.task and planner.inputs.task.folds):
            return extend_chain(planner, Chain(seed, self._config.model), steps)
        if selection not in self._fold_planners:
            self._fold_planners[selection] = FoldPlanner(planner)
        return self._fold_planners[selection].plan_chain(seed, steps)

    def _get_planner(self, selection: _Selection) -> Planner:
        """Return a planner whose steps have the settings of the trials in `selection`, and no sweep."""
        if selection not in self._planners:
            steps = {
                name: apply_trial(step, {}) if step.sweep else step
                for name, step in self._config.steps.items()
            }
            for name, index in selection:
                step = apply_trial(steps[name], self._config.steps[name].sweep[index])
                steps[name] = step.shrink_for_debug() if self._config.debug else step
            # A new planner, because a planner caches stages and corpora by step name.
            base_planner = self._base_planner
            self._planners[selection] = Planner(
                replace(self._config, steps=steps), base_planner.inputs, base_planner.find_model
            )
        return self._planners[selection]


def list_seed_counts(seed_count: int) -> list[int]:
    """Return the number of seeds on which a trial has run after each round, for a run with `seed_count`."""
    round_seed_counts = []
    round_seed_count = 1
    # A round that adds few seeds saves less time than its barrier costs.
    while 2 * round_seed_count <= seed_count:
        round_seed_counts.append(round_seed_count)
        round_seed_count *= _REDUCTION_FACTOR
    return [*round_seed_counts, seed_count]


def select_continuing_trials(
    signed_scores: Mapping[int, float], dev_row_count: int, *, is_fraction: bool
) -> list[int]:
    """Return the keys of `signed_scores` whose trials continue, best first. Ties keep the input order.

    They are the best third, rounded up, without those that trail the best by more than the sampling
    error on `dev_row_count` rows. Unless the metric `is_fraction`, that margin is relative to the best score.
    """
    # A correlation with constant predictions is NaN, which would make the order arbitrary.
    scores = {key: -math.inf if math.isnan(score) else score for key, score in signed_scores.items()}
    ranking = sorted(scores, key=lambda key: -scores[key])
    if not ranking:
        return []
    best_score = scores[ranking[0]]
    margin = max(_MIN_MARGIN, _MARGIN_PER_ROOT_ROW_COUNT / math.sqrt(dev_row_count))
    min_score = best_score - margin * (1 if is_fraction else abs(best_score))
    max_count = math.ceil(len(ranking) / _REDUCTION_FACTOR)
    return [key for key in ranking[:max_count] if scores[key] >= min_score]
