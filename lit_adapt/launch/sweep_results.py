"""An arm's sweeps as they appear in `results.json`."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from lit_adapt.pipeline.stage import Stage, Summary
from lit_adapt.pipeline.sweep import StepSweep, Trial
from lit_adapt.report.records import Sweep, SweepTrial


def describe_sweeps(sweeps: list[StepSweep], get_summary: Callable[[Stage], Summary]) -> Sweep:
    """Return the record of one arm's decided `sweeps`. `get_summary` is empty for an unfinished stage.

    If the arm has several sweeps, each key of `selected` starts with its step's name.
    """
    selected: dict[str, Any] = {}
    for sweep in sweeps:
        prefix = f"{sweep.step}." if len(sweeps) > 1 else ""
        if sweep.selected_trial:
            selected |= {prefix + key: value for key, value in sweep.selected_trial.settings.items()}
    trials = [_describe_trial(sweep, trial, get_summary) for sweep in sweeps for trial in sweep.trials]
    return {"selected": selected, "trials": trials}


def _describe_trial(sweep: StepSweep, trial: Trial, get_summary: Callable[[Stage], Summary]) -> SweepTrial:
    assert trial.status != "running"
    summaries = map(get_summary, sweep.list_unshared_stages(trial))
    return {
        "step": sweep.step,
        "settings": trial.settings,
        "seeds": list(trial.dev_scores),
        "dev_scores": list(trial.dev_scores.values()),
        "dev_mean": fmean(trial.dev_scores.values()) if trial.dev_scores else None,
        "status": trial.status,
        "seconds": sum(summary.get("seconds", 0) for summary in summaries),
    }
