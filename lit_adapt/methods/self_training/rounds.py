"""The order of the stages of `self_train`, which is the same for every task type."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from lit_adapt.methods.self_training.arguments import EnsembleEvaluationArguments
from lit_adapt.methods.self_training.config import SelfTrainSettings
from lit_adapt.methods.self_training.teachers import ExportArguments, plan_teacher, plan_teacher_seeds
from lit_adapt.pipeline.chain import Chain, Planner
from lit_adapt.pipeline.learners import add_evaluation_stages
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, Output, Stage

type Ensemble = tuple[list[Output], list[float]]
"""The teachers' models and their weights."""


def plan_rounds[FileLabels](
    planner: Planner,
    chain: Chain,
    step: str,
    *,
    read_teacher_labels: Callable[[Planner, str], FileLabels],
    plan_teachers: Callable[[Planner, Chain, str], Ensemble],
    plan_pseudo_labels: Callable[[Planner, Chain, str, list[Output], list[float], str], Output],
    plan_student: Callable[[Planner, Chain, str, Output | FileLabels, str], Output],
    evaluation_class: type[EnsembleEvaluationArguments],
) -> Chain:
    """Return `chain` ended by the teachers, each round's student, and the export of the best model.

    Args:
        planner: The run's planner.
        chain: The chain, whose last step is `step`.
        step: The name of the self-training step.
        read_teacher_labels: Returns the content of the step's `teacher_labels`.
        plan_teachers: Returns the teachers that continue the chain before `step`.
        plan_pseudo_labels: Takes teachers, their weights and a stage name, and returns their predictions.
        plan_student: Takes pseudo-labels and a stage name, and returns the student's model.
        evaluation_class: The arguments of the stage that scores the teachers for the report.
    """
    settings: SelfTrainSettings = planner.config.steps[step]
    task = planner.get_task(step)
    prefix = replace(chain, steps=chain.steps[:-1])
    chain = replace(chain, is_seeded=True)
    pseudo_labels: Output | FileLabels
    if settings.teacher_labels:
        pseudo_labels = read_teacher_labels(planner, step)
    else:
        teachers, weights = plan_teachers(planner, prefix, step)
        name = f"{chain.name} pseudo-labels"
        pseudo_labels = plan_pseudo_labels(planner, chain, step, teachers, weights, name)
        evaluation = _plan_ensemble_evaluation(planner, chain, step, teachers, weights, evaluation_class)
        chain = replace(chain, extra_stages=(evaluation,))
    students = [plan_student(planner, chain, step, pseudo_labels, f"{chain.name} student")]
    for round_number in range(2, settings.rounds + 1):
        name = f"{chain.name} round {round_number}"
        pseudo_labels = plan_pseudo_labels(
            planner, chain, step, students[-1:], [1.0], f"{name} pseudo-labels"
        )
        students.append(plan_student(planner, chain, step, pseudo_labels, f"{name} student"))
    teacher = None
    if settings.fallback and task.dev and task.sample_few_shot(chain.seed):
        # The seed's own teacher, not the best one: all seeds would otherwise export copies of one model.
        teacher = Output(plan_teacher(planner, prefix, step, settings.teachers[0]), MODEL_DIRECTORY)
    task_settings = planner.config.task
    arguments = ExportArguments(
        students=students, teacher=teacher, task_type=task_settings.type, metric=task_settings.metric
    )
    return add_evaluation_stages(
        planner, chain, Stage(chain.name, step, arguments, "best model on dev"), "gpu"
    )


def plan_ensemble(planner: Planner, prefix: Chain, step: str, teacher_steps: Iterable[str]) -> Ensemble:
    """Return the models of `teacher_steps` after `prefix`, and weights that sum to 1 for each such step."""
    settings: SelfTrainSettings = planner.config.steps[step]
    teachers = []
    weights = []
    for teacher_step in dict.fromkeys(teacher_steps):
        stages = plan_teacher_seeds(
            planner, prefix, step, teacher_step, settings.teacher_seeds, is_shared=settings.share_teachers
        )
        teachers += [Output(stage, MODEL_DIRECTORY) for stage in stages]
        weights += [1 / len(stages)] * len(stages)
    return teachers, weights


def _plan_ensemble_evaluation(
    planner: Planner,
    chain: Chain,
    step: str,
    teachers: list[Output],
    weights: list[float],
    evaluation_class: type[EnsembleEvaluationArguments],
) -> Stage:
    """Return the stage that scores `teachers`, and their mean by `weights`, for the report."""
    task = planner.get_task(step)
    arguments = evaluation_class(
        teachers=teachers,
        teacher_weights=weights,
        trainer=planner.config.trainer,
        split=task.scored_split,
        dev=task.dev,
        labels=task.labels,
        metric=planner.config.task.metric,
    )
    size_description = f"{len(task.scored_split):,} rows x {len(teachers)}"
    return Stage(f"evaluate {chain.name} teachers", "evaluate", arguments, size_description, "gpu")


def get_final_overrides(student: Any) -> dict[str, Any]:
    """Return the settings that turn `finetune` into the final updates of the self-training step `student`."""
    return {
        "lr": round(student.lr * student.final_lr_scale, 12),
        "max_steps": student.final_steps,
        "epochs": None,
        "max_time": None,
        "validate_every": student.final_steps,
        "max_length": student.max_length,
        "lora_rank": student.lora_rank,
        "lora_alpha": student.lora_alpha,
    }
