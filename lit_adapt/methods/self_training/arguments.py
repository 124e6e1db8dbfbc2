"""The arguments of the stages of `self_train`."""

from collections.abc import Sequence
from dataclasses import dataclass

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.corpus import Corpus
from lit_adapt.datasets.split import Split
from lit_adapt.methods.classification.plan import ClassifierArguments
from lit_adapt.methods.self_training.config import SelfTrainStep
from lit_adapt.methods.self_training.teacher_labels import TeacherLabels
from lit_adapt.pipeline.learners import SupervisedArguments
from lit_adapt.pipeline.stage import Output, StageArguments, TextSource, Work


@dataclass(frozen=True, kw_only=True, eq=False)
class StudentSampleArguments(StageArguments):
    """Samples up to `max_rows` distinct rows of a corpus, or of a selection's file.

    Unlike in `SampleArguments`, rows that differ in punctuation are distinct, as entity markers can be all
    that determines a label. The sample does not depend on the labelled rows, so all seeds share it.
    """

    kind = "student_sample"
    runner = "lit_adapt.methods.self_training.stages:run_sampling"

    source: Corpus | Output
    column_count: int
    max_rows: int

    def list_text_sources(self) -> Sequence[TextSource]:
        return [self.source]


@dataclass(frozen=True, kw_only=True, eq=False)
class EnsembleArguments(StageArguments):
    """The arguments of a stage that predicts with the models `teachers`."""

    teachers: list[Output]
    teacher_weights: list[float]
    trainer: TrainerConfig

    def get_model_source(self) -> Output:
        return self.teachers[0]

    def describe_prediction(self, row_count: int) -> Work | None:
        """Return the work of predicting `row_count` rows with each teacher."""
        work = self.teachers[0].stage.arguments.describe_work()
        return work and Work(settings=work.settings, predicted_text_count=row_count * len(self.teachers))


@dataclass(frozen=True, kw_only=True, eq=False)
class PseudoLabelArguments(EnsembleArguments):
    """Stores each teacher's predictions for the rows of `sample`."""

    kind = "pseudo_label"
    runner = "lit_adapt.methods.self_training.stages:run_pseudo_labelling"

    sample: Output

    def list_text_sources(self) -> Sequence[TextSource]:
        return [self.sample]

    def describe_work(self) -> Work | None:
        return self.describe_prediction(self.sample.stage.text_count or 0)


@dataclass(frozen=True, kw_only=True, eq=False)
class EnsembleEvaluationArguments(EnsembleArguments):
    """Scores the teachers and their weighted mean, for the report. No training stage depends on it."""

    kind = "evaluate_ensemble"
    runner = "lit_adapt.methods.self_training.stages:run_ensemble_evaluation"

    split: Split
    dev: Split | None
    labels: list[str]
    metric: str

    def list_text_sources(self) -> Sequence[TextSource]:
        return [self.split]

    def describe_work(self) -> Work | None:
        return self.describe_prediction(len(self.split) + len(self.dev or ()))


@dataclass(frozen=True, kw_only=True, eq=False)
class StudentArguments(ClassifierArguments):
    """Trains `model`, with a new head, on `pseudo_labels` and the labelled rows `train`."""

    kind = "student"
    runner = "lit_adapt.methods.self_training.stages:run_student_training"

    pseudo_labels: Output | TeacherLabels
    train: Split
    """It is empty if the task has no labelled rows."""
    task_type: str
    settings: SelfTrainStep

    def list_text_sources(self) -> Sequence[TextSource]:
        if isinstance(self.pseudo_labels, Output):
            return [self.pseudo_labels]
        return [Corpus([" ".join(row) for row in self.pseudo_labels.rows])]


@dataclass(frozen=True, kw_only=True, eq=False)
class StudentFinetuneArguments(ClassifierArguments, SupervisedArguments):
    """Continues training the student `model`, with its head, on the labelled rows alone."""

    kind = "student_finetune"
    runner = "lit_adapt.methods.self_training.stages:run_student_finetuning"
    checker = None
