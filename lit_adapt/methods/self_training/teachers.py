"""Plans teachers, and exports a student or its teacher. Nothing here depends on the task type."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched, count, islice

from lit_adapt.errors import UserError, format_suggestion
from lit_adapt.metrics.scores import METRICS
from lit_adapt.pipeline.chain import Chain, Planner
from lit_adapt.pipeline.stage import (
    MODEL_DIRECTORY,
    Output,
    Stage,
    StageArguments,
    StageContext,
    Summary,
    TrainingArguments,
    Work,
    compute_digest,
)
from lit_adapt.pipeline.steps import extend_chain
from lit_adapt.pipeline.store import Store


def plan_teacher(planner: Planner, prefix: Chain, step: str, teacher_step: str) -> Stage:
    """Return the learner stage of the arm `prefix` + `teacher_step`, as a teacher for `step`."""
    steps = planner.config.steps
    task_type = planner.config.task.type
    learners = [
        name
        for name, settings in steps.items()
        if settings.is_learner
        and type(settings) is not type(steps[step])
        and task_type in (settings.task_types or [task_type])
    ]
    if teacher_step not in learners:
        raise UserError(
            f"steps.{step}.teachers: {teacher_step} is not a learner that can teach a {task_type} task. "
            f"{format_suggestion(teacher_step, learners)}"
        )
    stage = extend_chain(planner, prefix, [teacher_step]).model_stage
    assert stage is not None
    return stage


def plan_teacher_seeds(
    planner: Planner, prefix: Chain, step: str, teacher_step: str, seed_count: int, *, is_shared: bool
) -> list[Stage]:
    """Return `seed_count` teachers for the seed of `prefix`, or one if `teacher_step` is deterministic.

    One of them is that seed's own learner stage. With `is_shared`, the others are those of the neighbouring
    seeds of the run. They are trained anew if that would give the student another seed's labelled rows or
    adapted model.
    """
    if is_shared and not prefix.is_seeded and planner.get_task(step).shots is None:
        seeds = _get_seed_group(planner.config.seeds, prefix.seed, seed_count)
        stages = [plan_teacher(planner, replace(prefix, seed=seed), step, teacher_step) for seed in seeds]
        return list({stage.key: stage for stage in stages}.values())
    learner = plan_teacher(planner, prefix, step, teacher_step)
    stages = [learner]
    if isinstance(learner.arguments, TrainingArguments):
        for index in range(1, seed_count):
            seed = int(compute_digest(["teacher", prefix.seed, index])[:8], 16)
            name = f"{learner.name} teacher {index + 1}"
            stages.append(replace(learner, name=name, arguments=replace(learner.arguments, seed=seed)))
    return stages


def _get_seed_group(run_seeds: Sequence[int], seed: int, group_size: int) -> list[int]:
    """Return the batch of `run_seeds` that contains `seed`, padded with the lowest unused seeds."""
    group = next((group for group in batched(run_seeds, group_size) if seed in group), (seed,))
    unused_seeds = (candidate for candidate in count() if candidate not in (seed, *run_seeds))
    return sorted([*group, *islice(unused_seeds, group_size - len(group))])


@dataclass(frozen=True, kw_only=True, eq=False)
class ExportArguments(StageArguments):
    """Copies the model with the best dev score, among each round's student and `teacher`.

    A tie, or a task with no dev split, goes to the last student.
    """

    kind = "self_train"
    runner = "lit_adapt.methods.self_training.teachers:run_export"

    students: list[Output]
    teacher: Output | None
    task_type: str
    metric: str

    def get_model_source(self) -> Output:
        return self.students[-1]

    def describe_work(self) -> Work | None:
        # The evaluation stage reads the student's settings here.
        work = self.students[-1].stage.arguments.describe_work()
        return work and Work(settings=work.settings, examples_per_text=work.examples_per_text)


def run_export(context: StageContext, arguments: ExportArguments) -> Summary:
    """Copy the selected model, and return the dev scores from which it was selected."""
    store = Store(context.directory.parents[1])
    get_signed_score = METRICS[arguments.task_type][arguments.metric].get_signed_score

    def read_dev_score(output: Output | None) -> float | None:
        return (store.read_summary(output.stage) or {}).get("dev_score") if output else None

    def rank_by_dev_score(output: Output) -> float:
        return get_signed_score(read_dev_score(output) or 0.0)

    student = max(reversed(arguments.students), key=rank_by_dev_score)
    selected_model = student
    if arguments.teacher and None not in (read_dev_score(student), read_dev_score(arguments.teacher)):
        selected_model = max(student, arguments.teacher, key=rank_by_dev_score)
    shutil.copytree(context.get_path(selected_model), context.directory / MODEL_DIRECTORY, dirs_exist_ok=True)
    return {
        "exported": "student" if selected_model is student else "teacher",
        "dev_score": read_dev_score(selected_model),
        "student_dev_score": read_dev_score(student),
        "teacher_dev_score": read_dev_score(arguments.teacher),
        "round": arguments.students.index(student) + 1,
    }
