"""Plans `self_train` for entities and answers: teachers, soft labels, a student and its final updates.

As in Li et al. (2021), the student starts from the same weights as its teachers, and trains on the labelled
rows and on the teachers' mean probabilities.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lit_adapt.config.schema import Config
from lit_adapt.datasets.corpus import Corpus
from lit_adapt.datasets.span_sources import SpanSource, read_span_source, read_unlabelled_questions
from lit_adapt.errors import UserError
from lit_adapt.formats.files import expand_patterns, require_path
from lit_adapt.formats.spans.records import SpanOptions, SpanRecord
from lit_adapt.methods.classification.plan import has_unlabelled_rows, read_unlabelled_rows
from lit_adapt.methods.self_training.arguments import (
    EnsembleEvaluationArguments,
    PseudoLabelArguments,
    StudentSampleArguments,
)
from lit_adapt.methods.self_training.rounds import Ensemble, get_final_overrides, plan_ensemble, plan_rounds
from lit_adapt.methods.spans.arguments import ReaderArguments, TaggerArguments
from lit_adapt.methods.spans.config import ReaderSelfTrainStep, TaggerSelfTrainStep
from lit_adapt.methods.spans.entity_types import match_source_types
from lit_adapt.pipeline.chain import Chain, Planner, format_training_size
from lit_adapt.pipeline.corpora import read_domain_corpus, require_files
from lit_adapt.pipeline.debugging import MAX_DEBUG_TEXTS
from lit_adapt.pipeline.learners import get_learner_fields, get_supervised_fields
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, Output, Stage, TextSource

_STAGES = "lit_adapt.methods.spans.self_training.stages"

type SelfTrainStep = TaggerSelfTrainStep | ReaderSelfTrainStep


@dataclass(frozen=True, kw_only=True, eq=False)
class SoftLabelArguments(PseudoLabelArguments):
    """Stores the teachers' mean probabilities for each window of `sample`, and the spans that they give."""

    kind = "span_pseudo_label"
    runner = f"{_STAGES}:run_pseudo_labelling"

    max_length: int | None
    """The student's `max_length`, because the teachers and the student must have the same windows."""


@dataclass(frozen=True, kw_only=True, eq=False)
class SpanEnsembleEvaluationArguments(EnsembleEvaluationArguments):
    """Scores the teachers and their mean probabilities, for the report."""

    kind = "evaluate_span_ensemble"
    runner = f"{_STAGES}:run_ensemble_evaluation"


@dataclass(frozen=True, kw_only=True, eq=False)
class TaggerStudentArguments(TaggerArguments):
    """Trains `model` as a tagger on `pseudo_labels` and on `train`, which may be empty."""

    kind = "tagger_student"
    version = 1
    runner = f"{_STAGES}:run_tagger_student"

    settings: TaggerSelfTrainStep
    pseudo_labels: Output | SpanSource

    def list_text_sources(self) -> Sequence[TextSource]:
        return [self.pseudo_labels]


@dataclass(frozen=True, kw_only=True, eq=False)
class ReaderStudentArguments(ReaderArguments):
    """Trains `model` as a reader on `pseudo_labels` and on `train`, which may be empty."""

    kind = "reader_student"
    version = 1
    runner = f"{_STAGES}:run_reader_student"

    settings: ReaderSelfTrainStep
    pseudo_labels: Output | SpanSource

    def list_text_sources(self) -> Sequence[TextSource]:
        return [self.pseudo_labels]


def has_rows_to_label(config: Config, step: str) -> bool:
    """Return whether `config` has input for the self-training `step`. Domain text has no questions."""
    task = config.task
    has_other_text = task.type == "ner" and (config.domain.files or task.shots)
    return bool(config.steps[step].teacher_labels or task.unlabelled or has_other_text)


def plan_self_training(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by self-training with the settings of `step`."""
    return plan_rounds(
        planner,
        chain,
        step,
        read_teacher_labels=_read_teacher_labels,
        plan_teachers=_plan_teachers,
        plan_pseudo_labels=_plan_soft_labels,
        plan_student=_plan_student,
        evaluation_class=SpanEnsembleEvaluationArguments,
    )


def _plan_teachers(planner: Planner, prefix: Chain, step: str) -> Ensemble:
    """Return the `teachers` of `step`, which continue the chain `prefix`."""
    task_type = planner.config.task.type
    has_labels = bool(planner.get_task(step).sample_few_shot(prefix.seed))
    if task_type == "qa" and not has_labels:
        # Without labelled rows, the model must already be a reader, and is its own teacher.
        return plan_ensemble(planner, prefix, step, ["zero_shot"])
    if not has_labels:
        raise UserError(
            f"{step} has no labelled rows for its teachers. Set task.train=FILE with task.shots above 0, "
            f"or steps.{step}.teacher_labels=FILE."
        )
    teachers, weights = plan_ensemble(planner, prefix, step, planner.config.steps[step].teachers)
    for teacher in teachers:
        if task_type == "ner" and not isinstance(teacher.stage.arguments, TaggerArguments):
            raise UserError(
                f"steps.{step}.teachers: {teacher.stage.step} is not a tagger. Use finetune or a copy of it."
            )
    return teachers, weights


def _plan_soft_labels(
    planner: Planner, chain: Chain, step: str, teachers: list[Output], weights: list[float], name: str
) -> Output:
    """Return the output of the stage `name`, in which `teachers` label a sample of the unlabelled rows."""
    settings = _resolve_student_settings(planner, step)
    corpus = _read_unlabelled_rows(planner, chain, step)
    column_count = len(planner.config.task.text)
    row_count = min(settings.unlabelled, corpus.num_texts // column_count)
    size_description = f"at most {row_count:,} rows"
    sample = StudentSampleArguments(source=corpus, column_count=column_count, max_rows=settings.unlabelled)
    arguments = SoftLabelArguments(
        teachers=teachers,
        teacher_weights=weights,
        trainer=planner.config.trainer,
        sample=Output(Stage(f"sample for {step}", step, sample, size_description, text_count=row_count)),
        max_length=settings.max_length,
    )
    return Output(Stage(name, step, arguments, f"{size_description} x {len(teachers)}", "gpu", row_count))


def _read_unlabelled_rows(planner: Planner, chain: Chain, step: str) -> Corpus:
    """Return the cells of the rows to label, from the first source of text that the run has."""
    config = planner.config
    if config.steps[step].teacher_labels:  # for the rounds after the first
        rows = map(SpanRecord.get_texts, _read_teacher_labels(planner, step).merge_types())
        return Corpus([text for row in rows for text in row])
    if config.task.type == "qa":
        paths = expand_patterns(
            require_files(config.task.unlabelled, step, "task.unlabelled"), "task.unlabelled"
        )
        cache = planner.corpora.setdefault(step, {})
        for path in (path for path in paths if path not in cache):
            max_rows = MAX_DEBUG_TEXTS if config.debug else None
            cache[path] = read_unlabelled_questions(
                path, config.task.text, planner.inputs.exclusions, max_rows
            )
        records = [record for path in paths for record in cache[path].records]
        return Corpus([text for record in records for text in record.get_texts()])
    if has_unlabelled_rows(planner, step, planner.get_task(step).sample_few_shot(chain.seed)):
        return read_unlabelled_rows(planner, step)
    if config.domain.files:
        return planner.read_corpus(step, read_domain_corpus)
    raise UserError(
        f"{step} needs unlabelled text. Set task.unlabelled=FILES, domain.files=FILES or "
        f"steps.{step}.teacher_labels=FILE."
    )


def _read_teacher_labels(planner: Planner, step: str) -> SpanSource:
    """Return the rows of `steps.STEP.teacher_labels`, which is in a format of the task's own files."""
    task = planner.config.task
    setting = f"steps.{step}.teacher_labels"
    path = require_path(planner.config.steps[step].teacher_labels, setting)
    cache = planner.corpora.setdefault(step, {})
    if path not in cache:
        options = SpanOptions(task.text, task.label, task.offsets, task.tags)
        max_rows = MAX_DEBUG_TEXTS if planner.config.debug else None
        cache[path] = read_span_source(path, {}, planner.inputs.exclusions, max_rows, options)
    source: SpanSource = cache[path]
    if (task.type == "ner") != bool(source.queries):
        raise UserError(f"{setting}: {path} does not hold rows of task.type={task.type}. Give another file.")
    if unknown_types := sorted(source.queries.keys() - planner.get_task(step).labels):
        raise UserError(
            f"{setting}: {path} has the type {unknown_types[0]!r}, which the task lacks. Rename it, or "
            "add it with task.descriptions.TYPE=."
        )
    return source


def _resolve_student_settings(planner: Planner, step: str) -> SelfTrainStep:
    """Return the settings of `step`, with the `max_length` and the LoRA of `finetune` where it has none."""
    settings: SelfTrainStep = planner.config.steps[step]
    finetune = planner.config.steps["finetune"]
    settings = replace(settings, max_length=settings.max_length or finetune.max_length)
    if finetune.lora_rank and not settings.lora_rank:
        lora = {"lora_rank": finetune.lora_rank, "lora_alpha": finetune.lora_alpha}
        has_default_lr = settings.lr == type(settings).lr
        settings = replace(
            settings, **lora, **(settings.get_implied_defaults(lora) if has_default_lr else {})
        )
    return settings


def _plan_student(
    planner: Planner, chain: Chain, step: str, pseudo_labels: Output | SpanSource, name: str
) -> Output:
    """Return the model of a student of `pseudo_labels`, after its final updates on the labelled rows."""
    settings = _resolve_student_settings(planner, step)
    task = planner.get_task(step)
    train = task.sample_few_shot(chain.seed)
    fields: dict[str, Any] = {
        "model": planner.get_model(chain),
        "pseudo_labels": pseudo_labels,
        "train": train,
        "seed": chain.seed,
        "trainer": planner.config.trainer,
        **get_learner_fields(planner, step),
    }
    arguments: TaggerArguments | ReaderArguments
    if isinstance(settings, TaggerSelfTrainStep):
        inherited_types = match_source_types(planner, chain, step)
        arguments = TaggerStudentArguments(settings=settings, inherited_types=inherited_types, **fields)
    else:
        arguments = ReaderStudentArguments(settings=settings, queries=None, **fields)
    row_count = len(train) + (
        pseudo_labels.num_texts
        if isinstance(pseudo_labels, SpanSource)
        else pseudo_labels.stage.text_count or 0
    )
    size_description = format_training_size(settings, row_count, exact=False)
    student = Output(Stage(name, step, arguments, size_description, "ranks", row_count), MODEL_DIRECTORY)
    if not (train and settings.final_steps):
        return student
    final_settings = replace(planner.config.steps["finetune"], **get_final_overrides(settings))
    fields = {"model": student, "settings": final_settings, **get_supervised_fields(planner, chain, step)}
    if isinstance(settings, TaggerSelfTrainStep):
        arguments = TaggerArguments(inherited_types={label: label for label in task.labels}, **fields)
    else:
        arguments = ReaderArguments(queries=None, **fields)
    size_description = format_training_size(final_settings, len(train), exact=False)
    return Output(
        Stage(f"{name} finetune", step, arguments, size_description, "ranks", len(train)), MODEL_DIRECTORY
    )
