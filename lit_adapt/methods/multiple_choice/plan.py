"""Plans `finetune`, `multitask` and `self_train` for multiple-choice tasks."""

from dataclasses import dataclass, replace

from lit_adapt.datasets.choices import count_options, list_option_letters, read_choice_split
from lit_adapt.datasets.corpus import Corpus
from lit_adapt.datasets.fingerprints import compute_fingerprint, sample_bottom_k
from lit_adapt.datasets.split import Split
from lit_adapt.errors import UserError
from lit_adapt.formats.files import expand_patterns
from lit_adapt.methods.classification.plan import ClassifierArguments, read_unlabelled_rows
from lit_adapt.methods.multiple_choice.config import ChoiceMultitaskStep, ChoiceSelfTrainStep, ChoiceStep
from lit_adapt.methods.self_training.plan import has_text_to_label, plan_self_training
from lit_adapt.pipeline.chain import SHARED_SEED, Chain, Planner, format_training_size, read_model_config
from lit_adapt.pipeline.corpora import require_files
from lit_adapt.pipeline.learners import SupervisedArguments, add_supervised_stage, get_supervised_fields
from lit_adapt.pipeline.stage import Stage, Work
from lit_adapt.registry import Method, StepDefinition


@dataclass(frozen=True, kw_only=True, eq=False)
class ChoiceArguments(ClassifierArguments, SupervisedArguments):
    """Trains `model` on the questions `train`. It gets a new head unless it has a multiple-choice one."""

    kind = "multiple_choice"
    runner = "lit_adapt.methods.multiple_choice.stages:run_training"
    checker = "lit_adapt.methods.multiple_choice.stages:check_model"

    def describe_work(self) -> Work | None:
        mean_option_count = sum(map(count_options, self.train.texts)) / len(self.train)
        work = super().describe_work()
        return work and replace(
            work,
            batch_multiplier=mean_option_count,
            validation_text_count=round(work.validation_text_count * mean_option_count),
        )


def plan_finetuning(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by fine-tuning with the settings of `step`."""
    arguments = ChoiceArguments(
        model=planner.get_model(chain),
        settings=planner.config.steps[step].resolve_lr(read_model_config(planner, chain)),
        **get_supervised_fields(planner, chain, step),
    )
    return add_supervised_stage(planner, chain, step, arguments)


def plan_multitask(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` with training on the questions in the `files` of `step`."""
    settings: ChoiceMultitaskStep = planner.config.steps[step]
    chain = replace(chain, is_seeded=chain.is_seeded or settings.per_seed)
    train = _read_source_questions(planner, step)
    arguments = ChoiceArguments(
        model=planner.get_model(chain),
        settings=settings.resolve_lr(read_model_config(planner, chain)),
        train=train,
        dev=None,
        labels=list_option_letters([train]),
        text_columns=settings.text,
        metric=planner.config.task.metric,
        seed=chain.seed if settings.per_seed else SHARED_SEED,
        trainer=planner.config.trainer,
    )
    size_description = format_training_size(settings, len(train), exact=True)
    return replace(
        chain, model_stage=Stage(chain.name, step, arguments, size_description, "ranks", len(train))
    )


def _read_source_questions(planner: Planner, step: str) -> Split:
    """Return the sample of the questions in the `files` of `step` whose passages have no evaluation text."""
    settings: ChoiceMultitaskStep = planner.config.steps[step]
    setting = f"steps.{step}.files"
    splits = [
        read_choice_split(path, settings.text, settings.label, settings.answer_format)
        for path in expand_patterns(require_files(settings.files, step, setting), setting)
    ]
    splits.sort(key=lambda split: split.identity)  # so that renaming files does not change the stage's key
    questions = replace(
        splits[0],
        texts=[row for split in splits for row in split.texts],
        labels=[label for split in splits for label in split.labels],
        line_numbers=[line_number for split in splits for line_number in split.line_numbers],
    )
    corpus: Corpus = planner.inputs.make_corpus(step, list(dict.fromkeys(questions.passages)))
    planner.corpora[step] = {step: corpus}
    leaked_passages = {corpus.texts[match.text_index] for match in corpus.matches}
    indices = [index for index, passage in enumerate(questions.passages) if passage not in leaked_passages]
    if not indices:
        raise UserError(f"Every passage of {setting} overlaps dev, test or domain.exclude. Give other files.")
    if settings.sample and settings.sample < len(indices):
        hashed_indices = ((compute_fingerprint(questions.row_keys[index]), index) for index in indices)
        indices = sample_bottom_k(hashed_indices, settings.sample)
    return questions.select_rows(indices)


def plan_choice_self_training(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by self-training, if the teachers can label each unlabelled question."""
    require_files(planner.config.task.unlabelled, step, "task.unlabelled")
    max_option_count = len(planner.get_task(step).labels)
    for file in read_unlabelled_rows(planner, step).files:
        if any(count_options(row) > max_option_count for row in file.read_rows()):
            raise UserError(
                f"task.unlabelled has a question with more than the {max_option_count} options of the "
                f"labelled questions, for which {step} has no letter. Remove such questions."
            )
    return plan_self_training(planner, chain, step)


METHOD = Method(
    steps_by_task_type={
        "multiple_choice": {
            "finetune": StepDefinition(ChoiceStep(), plan_finetuning),
            "multitask": StepDefinition(
                ChoiceMultitaskStep(),
                plan_multitask,
                is_applicable=lambda config, step: bool(config.steps[step].files),
            ),
            "self_train": StepDefinition(
                ChoiceSelfTrainStep(), plan_choice_self_training, is_applicable=has_text_to_label
            ),
        }
    },
    predictors={"multiple_choice": "lit_adapt.methods.multiple_choice.predictor:ChoicePredictor"},
)
