"""An arm's teachers and students as they appear in `results.json` and in its confidence interval.

Self-training is detected by summary keys: `exported` in the learner's last stage, and `ensemble_score` in an
extra stage whose upstream stages are the teachers. A cross-validated chain has one such stage per fold.
"""

from collections.abc import Callable

import numpy as np

from lit_adapt.pipeline.chain import Chain
from lit_adapt.pipeline.stage import Stage, Summary
from lit_adapt.report.records import SelfTraining
from lit_adapt.report.statistics import compute_mean

type _SummaryGetter = Callable[[Stage | None], Summary]
"""Returns a stage's summary, which is empty unless the stage finished."""


def describe_self_training(chains: list[Chain], get_summary: _SummaryGetter) -> SelfTraining | None:
    """Return the record of an arm's finished `chains`, or None if they have no student."""
    summaries = [get_summary(chain.model_stage) for chain in chains]
    if not summaries or "exported" not in summaries[0]:
        return None
    ensembles = [get_summary(stage) for chain in chains for stage in _list_ensembles(chain, get_summary)]
    return {
        "exported": [summary["exported"] for summary in summaries],
        "student_dev_scores": [summary.get("student_dev_score") for summary in summaries],
        "teacher_dev_scores": [summary.get("teacher_dev_score") for summary in summaries],
        "ensemble_score": compute_mean([ensemble["ensemble_score"] for ensemble in ensembles]),
        "ensemble_dev_score": compute_mean([ensemble["ensemble_dev_score"] for ensemble in ensembles]),
    }


def collect_shared_teacher_scores(chains: list[Chain], get_summary: _SummaryGetter) -> dict[str, float]:
    """Return the teachers' scores by stage key, or no scores if each of `chains` has separate teachers."""
    ensembles_by_seed = [stages for chain in chains if (stages := _list_ensembles(chain, get_summary))]
    if len({stages[0].key for stages in ensembles_by_seed}) == len(ensembles_by_seed):
        return {}
    teacher_scores: dict[str, float] = {}
    for stages in ensembles_by_seed:
        scores = np.mean([get_summary(stage)["teacher_scores"] for stage in stages], axis=0).tolist()
        teachers = stages[0].upstream
        # The difference between two kinds of teacher is systematic, so only the first stochastic kind counts.
        step = next((teacher.step for teacher in teachers if teacher.training_settings), None)
        teacher_scores |= {
            teacher.key: score
            for teacher, score in zip(teachers, scores, strict=False)
            if teacher.step == step
        }
    return teacher_scores


def _list_ensembles(chain: Chain, get_summary: _SummaryGetter) -> list[Stage]:
    return [stage for stage in chain.extra_stages if "ensemble_score" in get_summary(stage)]
