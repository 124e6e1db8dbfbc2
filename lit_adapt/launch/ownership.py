"""Exclusive use of a run directory, by either a running `train` command or the jobs of one submission."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lit_adapt.errors import UserError
from lit_adapt.launch.run_record import is_submitted_job, read_record, read_report_job
from lit_adapt.launch.status import get_run_status
from lit_adapt.pipeline.graph import Plan
from lit_adapt.pipeline.runs import Plans
from lit_adapt.storage.locks import acquire_lock, is_locked
from lit_adapt.storage.manifest import STATE_DIRECTORY

_OWNER_LOCK = f"{STATE_DIRECTORY}/owner.lock"


@contextmanager
def lock_run_directories(plans: Plans) -> Iterator[None]:
    """Lock the run directories of `plans`, waiting for any other `train` command that holds a lock."""
    with ExitStack() as locks:
        # A fixed lock order prevents a deadlock.
        for plan in sorted(plans.plans.values(), key=lambda plan: plan.run_dir):
            message = f"Waiting for another command that is using run_dir={plan.run_dir}."
            locks.enter_context(acquire_lock(plan.run_dir / _OWNER_LOCK, message))
            _check_no_other_submission(plan)
        yield


def is_run_directory_locked(run_dir: Path) -> bool:
    """Return whether a `train` command is using `run_dir`."""
    return is_locked(run_dir / _OWNER_LOCK)


def check_no_local_run(plans: Plans) -> None:
    """Raise `UserError` if a `train` that no submission started is using a run directory of `plans`."""
    for run_dir in (plan.run_dir for plan in plans.plans.values()):
        if is_run_directory_locked(run_dir) and not read_report_job(run_dir):
            raise UserError(f"`lit-adapt train` is using {run_dir}. Wait for it, or set another run_dir.")


def _check_no_other_submission(plan: Plan) -> None:
    """Raise `UserError` if a queued job would write results of other settings to `plan.run_dir`."""
    if not read_report_job(plan.run_dir) or is_submitted_job(plan):
        return
    record = read_record(plan.run_dir)
    # A sweep's stages differ between rounds, and an older record has no key of the plan.
    has_same_stages = {entry["key"] for entry in record["stages"]} == {stage.key for stage in plan.stages}
    if has_same_stages or record.get("key") == plan.key:
        return
    state = None
    with suppress(UserError):  # this machine has no SLURM commands
        state = get_run_status(plan.run_dir)[-1].state
    if state in ("queued", "running"):
        raise UserError(
            f"Submitted jobs with other settings are using {plan.run_dir}. Set another run_dir, or cancel "
            f"them with: lit-adapt cancel {shlex.quote(str(plan.run_dir))}"
        )
