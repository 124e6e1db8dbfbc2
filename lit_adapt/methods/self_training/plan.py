"""Plans `self_train`: teachers, their pseudo-labels, a student, and its final updates on the labelled rows.

The student has input noise (Noisy Student, Xie et al. 2020), starts from the same weights as its teachers
(Li et al. 2021), and ends on the labelled rows (STraTA, Vu et al. 2021).
"""

from dataclasses import replace

from lit_adapt.config.schema import Config
from lit_adapt.datasets.corpus import Corpus
from lit_adapt.errors import UserError
from lit_adapt.methods.classification.config import FinetuneStep
from lit_adapt.methods.classification.plan import has_unlabelled_rows, read_unlabelled_rows
from lit_adapt.methods.selection.config import SelectionStep
from lit_adapt.methods.selection.plan import SELECTION_FILE, plan_select_stage
from lit_adapt.methods.self_training.arguments import (
    EnsembleEvaluationArguments,
    PseudoLabelArguments,
    StudentArguments,
    StudentFinetuneArguments,
    StudentSampleArguments,
)
from lit_adapt.methods.self_training.config import SelfTrainStep
from lit_adapt.methods.self_training.rounds import Ensemble, get_final_overrides, plan_ensemble, plan_rounds
from lit_adapt.methods.self_training.teacher_labels import TeacherLabels, load_teacher_labels
from lit_adapt.pipeline.chain import Chain, Planner, format_training_size, read_model_config
from lit_adapt.pipeline.learners import get_learner_fields, get_supervised_fields
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, Output, Stage
from lit_adapt.registry import Method, StepDefinition


def plan_self_training(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by self-training with the settings of `step`."""
    return plan_rounds(
        planner,
        chain,
        step,
        read_teacher_labels=load_teacher_labels,
        plan_teachers=_plan_teachers,
        plan_pseudo_labels=_plan_pseudo_labels,
        plan_student=_plan_student,
        evaluation_class=EnsembleEvaluationArguments,
    )


def _plan_teachers(planner: Planner, prefix: Chain, step: str) -> Ensemble:
    """Return the `teachers` of `step`, which continue the chain `prefix`."""
    planner.get_train_split(prefix, step)  # raises if there are no labelled rows for the teachers
    return plan_ensemble(planner, prefix, step, planner.config.steps[step].teachers)


def _plan_pseudo_labels(
    planner: Planner, chain: Chain, step: str, teachers: list[Output], weights: list[float], name: str
) -> Output:
    """Return the output of the stage `name`, in which `teachers` predict the unlabelled sample."""
    sample = _plan_sample(planner, chain, step)
    arguments = PseudoLabelArguments(
        teachers=teachers, teacher_weights=weights, trainer=planner.config.trainer, sample=Output(sample)
    )
    return Output(
        Stage(name, step, arguments, f"{sample.size_description} x {len(teachers)}", "gpu", sample.text_count)
    )


def _plan_sample(planner: Planner, chain: Chain, step: str) -> Stage:
    """Return the stage that samples the rows to label, from the first source of text that the run has."""
    config = planner.config
    settings: SelfTrainStep = config.steps[step]
    column_count = len(config.task.text)
    source: Corpus | Output
    if settings.teacher_labels:
        source = Corpus([text for row in load_teacher_labels(planner, step).rows for text in row])
    elif has_unlabelled_rows(planner, step, planner.get_train_split(chain, step)):
        source = read_unlabelled_rows(planner, step)
    elif config.domain.files and column_count == 1:
        selections = [name for name in chain.steps if isinstance(config.steps[name], SelectionStep)]
        stage = planner.get_shared_stage(plan_select_stage, selections[-1] if selections else "selected")
        source = Output(stage, SELECTION_FILE)
    else:
        alternative = "domain.files=FILES, " if column_count == 1 else ""
        raise UserError(
            f"{step} needs unlabelled text. Set task.unlabelled=FILES, {alternative}or "
            f"steps.{step}.teacher_labels=FILE."
        )
    row_count = settings.unlabelled
    if isinstance(source, Corpus):
        row_count = min(row_count, source.num_texts // column_count)
    arguments = StudentSampleArguments(source=source, column_count=column_count, max_rows=settings.unlabelled)
    return Stage(f"sample for {step}", step, arguments, f"at most {row_count:,} rows", text_count=row_count)


def _plan_student(
    planner: Planner, chain: Chain, step: str, pseudo_labels: Output | TeacherLabels, name: str
) -> Output:
    """Return the model of a student of `pseudo_labels`, after its final updates on the labelled rows."""
    settings = _resolve_student_settings(planner, chain, step)
    train = planner.get_task(step).sample_few_shot(chain.seed)
    if isinstance(pseudo_labels, TeacherLabels):
        # An external model's label distribution may be more accurate than that of a few labelled rows.
        settings = replace(settings, balance=False)
        row_count = len(pseudo_labels.rows) + len(train)
    else:
        row_count = (pseudo_labels.stage.text_count or 0) + len(train)
    arguments = StudentArguments(
        model=planner.get_model(chain),
        pseudo_labels=pseudo_labels,
        train=train,
        task_type=planner.config.task.type,
        settings=settings,
        seed=chain.seed,
        trainer=planner.config.trainer,
        **get_learner_fields(planner, step),
    )
    size_description = format_training_size(settings, row_count, exact=False)
    student = Output(Stage(name, step, arguments, size_description, "ranks", row_count), MODEL_DIRECTORY)
    if not (train and settings.final_steps):
        return student
    final_settings = _make_final_settings(settings, planner.config.steps["finetune"])
    final_arguments = StudentFinetuneArguments(
        model=student, settings=final_settings, **get_supervised_fields(planner, chain, step)
    )
    size_description = format_training_size(final_settings, len(train), exact=True)
    return Output(
        Stage(f"{name} finetune", step, final_arguments, size_description, "ranks", len(train)),
        MODEL_DIRECTORY,
    )


def _resolve_student_settings(planner: Planner, chain: Chain, step: str) -> SelfTrainStep:
    """Return the settings of `step`, with the defaults that depend on `finetune` and on the model."""
    settings: SelfTrainStep = planner.config.steps[step]
    finetune: FinetuneStep = planner.config.steps["finetune"]
    settings = replace(settings, max_length=settings.max_length or finetune.max_length)
    if settings.long_texts == "truncate" and not settings.lm_weight:
        settings = replace(settings, **finetune.truncation_options)
    if not settings.lora_rank:
        settings = replace(settings, lora_rank=finetune.lora_rank, lora_alpha=finetune.lora_alpha)
    if finetune.class_weights is not None:
        settings = replace(settings, balance=False)  # which would cancel the effect of those weights
    return settings.resolve_lr(read_model_config(planner, chain))


def _make_final_settings(student: SelfTrainStep, finetune: FinetuneStep) -> FinetuneStep:
    """Return the settings of the final updates: the loss and batch size of `finetune`, and no input noise."""
    return replace(
        finetune,
        mask_rate=0.0,
        drop_rate=0.0,
        head_lr_scale=1.0,
        lm_weight=0.0,  # a saved classifier has no language-model head
        **get_final_overrides(student),
        **student.truncation_options,
    )


def has_text_to_label(config: Config, step: str) -> bool:
    """Return whether `config` has one of the sources of unlabelled text that `step` can use."""
    task = config.task
    has_domain_text = config.domain.files and len(task.text) == 1
    return bool(task.unlabelled or task.shots or config.steps[step].teacher_labels or has_domain_text)


METHOD = Method(
    steps={
        "self_train": StepDefinition(
            SelfTrainStep(),
            plan_self_training,
            is_applicable=has_text_to_label,
            description="training a new model on unlabelled text that other models have labelled",
        )
    }
)
