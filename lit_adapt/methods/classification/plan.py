"""Plans the fine-tuning of a transformer with a classification or regression head."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

from lit_adapt.config.steps import keyed_unless
from lit_adapt.datasets.corpus import Corpus
from lit_adapt.datasets.split import Split
from lit_adapt.errors import UserError
from lit_adapt.methods.classification.config import FinetuneStep
from lit_adapt.pipeline.chain import Chain, Planner, read_model_config
from lit_adapt.pipeline.corpora import read_training_rows, read_unlabelled_corpus
from lit_adapt.pipeline.learners import (
    LearnerArguments,
    SupervisedArguments,
    add_supervised_stage,
    get_supervised_fields,
)
from lit_adapt.pipeline.stage import ModelSource, Output, Stage, TrainingArguments, Work
from lit_adapt.pipeline.unlabelled import SampleArguments
from lit_adapt.registry import Method, StepDefinition

_MAX_MASKED_LM_ROWS = 100_000  # every rank tokenizes them; `curated` is the step for larger corpora
_DECODER_ARCHITECTURE_SUFFIXES = ("ForCausalLM", "LMHeadModel")


@dataclass(frozen=True, kw_only=True, eq=False)
class ClassifierArguments(LearnerArguments, TrainingArguments):
    """The arguments of a stage that trains `model` as a sequence classifier."""

    checker: ClassVar[str | None] = "lit_adapt.methods.classification.stages:check_classifier"

    model: ModelSource
    settings: FinetuneStep

    def describe_work(self) -> Work | None:
        work = super().describe_work()
        return work and replace(work, validation_text_count=len(self.dev or ()))


@dataclass(frozen=True, kw_only=True, eq=False)
class FinetuneArguments(ClassifierArguments, SupervisedArguments):
    """Fine-tunes `model` on the labelled rows."""

    kind = "finetune"
    runner = "lit_adapt.methods.classification.stages:run_finetuning"
    checker = "lit_adapt.methods.classification.stages:check_finetuning"

    unlabelled: Output | None = field(default=None, metadata=keyed_unless(None))
    """Further rows for an encoder's masked-LM loss."""


def plan_finetuning(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by fine-tuning with the settings of `step`."""
    model_config = read_model_config(planner, chain)
    settings = planner.config.steps[step].resolve_lr(model_config)
    fields = get_supervised_fields(planner, chain, step)
    architectures = model_config.get("architectures") or ()
    is_decoder = any(name.endswith(_DECODER_ARCHITECTURE_SUFFIXES) for name in architectures)
    unlabelled = None
    if settings.lm_weight and not is_decoder and has_unlabelled_rows(planner, step, fields["train"]):
        unlabelled = Output(plan_unlabelled_sample(planner, step, _MAX_MASKED_LM_ROWS, fields["train"]))
    arguments = FinetuneArguments(
        model=planner.get_model(chain), settings=settings, unlabelled=unlabelled, **fields
    )
    return add_supervised_stage(planner, chain, step, arguments)


def has_unlabelled_rows(planner: Planner, step: str, labelled: Split) -> bool:
    """Return whether there is a `task.unlabelled`, or there are training rows other than `labelled`."""
    return bool(planner.config.task.unlabelled) or len(labelled) < len(planner.get_task(step).train)


def read_unlabelled_rows(planner: Planner, step: str) -> Corpus:
    """Return the cells of `task.unlabelled` or, without it, of the training split, as a corpus of rows."""
    task = planner.config.task
    corpus = planner.read_corpus(step, read_unlabelled_corpus if task.unlabelled else read_training_rows)
    if len(task.text) > 1 and (plain_paths := [file.path for file in corpus.files if file.is_plain]):
        raise UserError(
            f"{plain_paths[0]} is plain text, and {step} needs the columns {', '.join(task.text)}. "
            "Give a table."
        )
    return corpus


def plan_unlabelled_sample(planner: Planner, step: str, max_rows: int, labelled: Split | None) -> Stage:
    """Return the stage that samples `task.unlabelled` or, without it, the training rows not in `labelled`."""
    task = planner.config.task
    corpus = read_unlabelled_rows(planner, step)
    # The sample of `task.unlabelled` does not depend on the labelled rows, so that all seeds share it.
    labelled = None if task.unlabelled else labelled or None
    row_count = max(1, min(max_rows, corpus.num_texts // len(task.text) - len(labelled or ())))
    arguments = SampleArguments(
        corpus=corpus, column_count=len(task.text), max_rows=max_rows, labelled=labelled
    )
    return Stage("sample unlabelled", step, arguments, f"{row_count:,} rows", text_count=row_count)


METHOD = Method(
    steps={
        "finetune": StepDefinition(
            FinetuneStep(), plan_finetuning, description="supervised fine-tuning on the labelled rows"
        )
    },
    predictors={"transformer": "lit_adapt.methods.classification.predictor:TransformerPredictor"},
)
