"""Plans cross-validation (`task.folds`): a chain per fold, and the stage that pools their predictions."""

import json
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from lit_adapt.datasets.corpus import CorpusFile
from lit_adapt.datasets.folds import select_fold
from lit_adapt.datasets.split import Split
from lit_adapt.datasets.task import Task
from lit_adapt.errors import UserError
from lit_adapt.formats.streams import read_lines
from lit_adapt.formats.writing import write_rows
from lit_adapt.metrics.scores import METRICS
from lit_adapt.pipeline.chain import Chain, Planner
from lit_adapt.pipeline.inputs import Inputs, list_evaluation_texts
from lit_adapt.pipeline.stage import (
    PREDICTIONS_FILE,
    STATISTICS_FILE,
    Output,
    Stage,
    StageArguments,
    StageContext,
    Summary,
)
from lit_adapt.pipeline.steps import extend_chain


@dataclass(frozen=True, kw_only=True, eq=False)
class CrossValidationArguments(StageArguments):
    """Pools the folds' `evaluations` into one out-of-fold prediction for each labelled row."""

    kind = "cross_validate"
    runner = "lit_adapt.pipeline.folds:run_cross_validation"

    evaluations: list[Output]
    folds: list[list[int]]
    """The row indices of each evaluation."""
    task_type: str
    metric: str


class _FoldInputs(Inputs):
    """The inputs of `parent` for a model that learns `task`, and must not adapt to the rows of `held_out`."""

    def __init__(self, parent: Inputs, task: Task, held_out: Split | None) -> None:
        super().__init__(parent.config, parent.file_cache)
        self.task = task
        # The run's test splits stay excluded, because a fold's model may be the exported one.
        self.evaluation_texts = list_evaluation_texts(replace(cast(Task, parent.task), dev=held_out))
        self._parent = parent

    def read_files(self, *arguments: Any, **keyword_arguments: Any) -> list[CorpusFile]:
        # The parent removes the texts of all folds, so that the folds share one scan and one adapted model.
        return self._parent.read_files(*arguments, **keyword_arguments)


class FoldPlanner:
    """Plans the cross-validated chains of `planner`, whose task has folds."""

    def __init__(self, planner: Planner) -> None:
        self._config = planner.config
        self._task = cast(Task, planner.inputs.task)

        def create_planner(task: Task, held_out: Split | None) -> Planner:
            return Planner(planner.config, _FoldInputs(planner.inputs, task, held_out), planner.find_model)

        fold_tasks = [select_fold(self._task, index) for index in range(len(self._task.folds))]
        self._fold_planners = [create_planner(task, task.test) for task in fold_tasks]
        final_task = replace(self._task, dev=None, folds=[])
        if self._config.task.refit:
            self._final_planner = create_planner(final_task, None)
        else:
            # Its training stages have the first fold's keys, so they run only once.
            self._final_planner = create_planner(
                replace(final_task, train=fold_tasks[0].train), fold_tasks[0].test
            )
        self._final_planner.corpora = planner.corpora

    def plan_chain(self, seed: int, steps: list[str]) -> Chain:
        """Return the chain of the exported model for `seed` and `steps`, with its cross-validation.

        Without a test split, the cross-validation is also the chain's evaluation.
        """
        for step in steps:
            if getattr(self._config.steps[step], "snapshots", 0):
                raise UserError(f"steps.{step}.snapshots needs a dev split. Remove it, or remove task.folds.")
        initial_chain = Chain(seed, self._config.model)
        chain = extend_chain(self._final_planner, initial_chain, steps)
        fold_chains = [
            extend_chain(planner, replace(initial_chain, fold=index + 1), steps)
            for index, planner in enumerate(self._fold_planners)
        ]
        arguments = CrossValidationArguments(
            evaluations=[Output(cast(Stage, fold_chain.evaluation)) for fold_chain in fold_chains],
            folds=self._task.folds,
            task_type=self._task.train.type,
            metric=self._config.task.metric,
        )
        size_description = f"{len(self._task.train):,} rows in {len(fold_chains)} folds"
        stage = Stage(f"cross-validate {chain.name}", "evaluate", arguments, size_description)
        if self._task.test:
            return replace(chain, cross_validation=stage)
        extra_stages = tuple(
            extra_stage for fold_chain in fold_chains for extra_stage in fold_chain.extra_stages
        )
        return replace(chain, cross_validation=stage, evaluation=stage, extra_stages=extra_stages)


def run_cross_validation(context: StageContext, arguments: CrossValidationArguments) -> Summary:
    """Write the out-of-fold predictions and statistics in the order of the training rows, and score them."""
    directories = [context.get_path(evaluation) for evaluation in arguments.evaluations]
    rows_by_fold = [
        list(map(json.loads, read_lines(directory / PREDICTIONS_FILE))) for directory in directories
    ]
    rows = [row for fold_rows in rows_by_fold for row in fold_rows]
    order = np.argsort(np.concatenate(arguments.folds))
    write_rows(context.directory / PREDICTIONS_FILE, [rows[index] for index in order])
    statistics = np.concatenate([np.load(directory / STATISTICS_FILE) for directory in directories])[order]
    np.save(context.directory / STATISTICS_FILE, statistics)
    # Each fold's model may collapse to another prediction. A fold of one row cannot show a collapse.
    is_collapsed = len(rows) > len(rows_by_fold) and all(
        row["prediction"] == fold_rows[0]["prediction"] for fold_rows in rows_by_fold for row in fold_rows
    )
    return {
        "rows": len(rows),
        "dev_score": METRICS[arguments.task_type][arguments.metric](statistics),
        "collapsed": is_collapsed,
    }
