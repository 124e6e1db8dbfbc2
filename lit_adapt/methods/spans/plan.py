"""Plans the steps for entities and answers."""

from dataclasses import replace
from typing import TypedDict

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.span_sources import SpanSource, read_span_source
from lit_adapt.errors import UserError
from lit_adapt.formats.files import expand_patterns
from lit_adapt.formats.spans.records import SpanOptions, build_records
from lit_adapt.methods.spans.arguments import (
    SYNTHETIC_FILE,
    GeneratorArguments,
    MultitaskArguments,
    ReaderArguments,
    SourceArguments,
    SourceTaggerArguments,
    SynthesisArguments,
    TaggerArguments,
    ZeroShotReaderArguments,
)
from lit_adapt.methods.spans.config import (
    EntityDAPTStep,
    MRCStep,
    MultitaskStep,
    QAStep,
    ReaderSelfTrainStep,
    SourceStep,
    SynNetStep,
    TaggerSelfTrainStep,
    TaggingStep,
    ZeroShotReaderStep,
)
from lit_adapt.methods.spans.entity_selection import plan_entity_dapt
from lit_adapt.methods.spans.entity_types import get_queries, match_source_types
from lit_adapt.methods.spans.self_training.plan import has_rows_to_label, plan_self_training
from lit_adapt.pipeline.chain import SHARED_SEED, Chain, Planner, format_training_size
from lit_adapt.pipeline.corpora import read_domain_corpus, read_training_contexts, read_unlabelled_corpus
from lit_adapt.pipeline.debugging import MAX_DEBUG_TEXTS
from lit_adapt.pipeline.learners import add_evaluation_stages, add_supervised_stage, get_supervised_fields
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, Output, Stage
from lit_adapt.pipeline.unlabelled import SampleArguments
from lit_adapt.registry import Method, StepDefinition


def plan_tagger(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by the fine-tuning of a tagger, which continues a source tagger's head."""
    arguments = TaggerArguments(
        model=planner.get_model(chain),
        settings=planner.config.steps[step],
        inherited_types=match_source_types(planner, chain, step),
        **get_supervised_fields(planner, chain, step),
    )
    return add_supervised_stage(planner, chain, step, arguments)


def plan_reader(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by the fine-tuning of a reader."""
    train = planner.get_task(step).train
    answers = [spans[0] for spans in train.labels if spans]
    if 2 * (unlocated_count := sum(not answer.has_offsets for answer in answers)) > len(answers):
        raise UserError(
            f"{train.path}: {unlocated_count:,} of {len(answers):,} answers do not occur in their context, "
            "so a reader cannot learn them. Check task.label=, or use task.type=seq2seq."
        )
    arguments = ReaderArguments(
        model=planner.get_model(chain),
        settings=planner.config.steps[step],
        queries=get_queries(planner, step),
        **get_supervised_fields(planner, chain, step),
    )
    return add_supervised_stage(planner, chain, step, arguments)


def plan_zero_shot_reader(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by the export and the evaluation of its current reader."""
    queries = get_queries(planner, step)
    if chain.model_stage:
        previous_arguments = chain.model_stage.arguments
        sources = previous_arguments.sources if isinstance(previous_arguments, MultitaskArguments) else []
        if not any(_has_questions(source) == (queries is None) for source in sources):
            expected = "questions" if queries is None else "entities"
            raise UserError(
                f"Arm {chain.name}: {step} needs a reader that was trained on {expected}. "
                f"Put `multitask` with head=reader and files of {expected} directly before it."
            )
    arguments = ZeroShotReaderArguments(
        model=planner.get_model(chain),
        settings=planner.config.steps[step],
        queries=queries,
        text_columns=planner.config.task.text,
    )
    return add_evaluation_stages(planner, chain, Stage(chain.name, step, arguments, "no training"), "gpu")


def _has_questions(source: SpanSource) -> bool:
    return source.records[0].kind == "answer"


def plan_multitask(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` with training on the labelled files of `step`."""
    settings: MultitaskStep = planner.config.steps[step]
    groups = _read_sources(planner, step)
    fields = _get_source_fields(planner, chain, step)
    # With `task.shots`, each seed's rows give other weights.
    has_seeded_weights = settings.reweight and planner.get_task(step).shots is not None
    chain = replace(chain, is_seeded=chain.is_seeded or settings.per_seed or has_seeded_weights)
    model = planner.get_model(chain)
    if settings.head == "tagger":
        if not all(source.queries for source in fields["sources"]):
            raise UserError(
                f"steps.{step}.head=tagger needs entity files only. Set steps.{step}.head=reader."
            )
        tagger = SourceTaggerArguments(model=model, settings=settings, **fields)
        return replace(chain, model_stage=_make_source_stage(chain.name, step, tagger))
    # An entry's weight is divided among the files that it matches, by their sizes.
    source_weights = [
        weight * source.num_texts / sum(group_source.num_texts for group_source in group)
        for weight, group in zip(settings.weights, groups, strict=False)
        for source in group
    ]
    arguments = MultitaskArguments(
        model=model,
        settings=settings,
        source_weights=source_weights or None,
        reweighting_target=_build_target_source(planner, chain, step) if settings.reweight else None,
        **fields,
    )
    return replace(chain, model_stage=_make_source_stage(chain.name, step, arguments))


def _build_target_source(planner: Planner, chain: Chain, step: str) -> SpanSource:
    train = planner.get_train_split(chain, step)
    if train.type not in ("ner", "qa"):
        raise UserError(f"steps.{step}.reweight needs task.type=ner or qa, got {train.type}. Remove it.")
    return SpanSource(build_records(train.texts, train.labels, get_queries(planner, step)), len(train))


def plan_synnet(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` with a reader that is trained on the source, and then also on synthetic target rows."""
    settings: SynNetStep = planner.config.steps[step]
    fields = _get_source_fields(planner, chain, step)
    is_qa = get_queries(planner, step) is None
    if any(_has_questions(source) != is_qa for source in fields["sources"]):
        expected = "questions" if is_qa else "entities"
        raise UserError(f"steps.{step}.files must all hold {expected}, as the task does.")
    chain = replace(chain, is_seeded=chain.is_seeded or settings.per_seed)
    source_reader = MultitaskArguments(model=planner.get_model(chain), settings=settings.reader, **fields)
    reader = Output(_make_source_stage(f"{chain.name} reader", step, source_reader), MODEL_DIRECTORY)
    arguments = MultitaskArguments(
        model=reader,
        settings=settings,
        synthetic=_plan_synthesis(planner, chain, step, reader) if settings.use_synthetic else None,
        source_batches=settings.source_batches,
        checkpoint_count=settings.average,
        **fields,
    )
    return replace(chain, model_stage=_make_source_stage(chain.name, step, arguments))


def _plan_synthesis(planner: Planner, chain: Chain, step: str, reader: Output) -> Output:
    """Return the file of synthetic rows that `reader` has filtered."""
    config = planner.config
    settings: SynNetStep = config.steps[step]
    fields = _get_source_fields(planner, chain, step)
    tagger = None
    generator = None
    if (queries := get_queries(planner, step)) is None:
        tagger_arguments = MultitaskArguments(
            model=planner.get_model(chain), settings=settings.tagger, without_queries=True, **fields
        )
        tagger = Output(_make_source_stage(f"{chain.name} tagger", step, tagger_arguments), MODEL_DIRECTORY)
        generator_arguments = GeneratorArguments(
            model=planner.find_model(settings.generator_model), settings=settings.generator, **fields
        )
        generator = Output(
            _make_source_stage(f"{chain.name} generator", step, generator_arguments), MODEL_DIRECTORY
        )
    fallback_reader = read_domain_corpus if config.domain.files else read_training_contexts
    corpus = planner.read_corpus(step, read_unlabelled_corpus if config.task.unlabelled else fallback_reader)
    sample = SampleArguments(corpus=corpus, column_count=1, max_rows=settings.paragraphs, labelled=None)
    size_description = f"at most {settings.paragraphs:,} paragraphs"
    arguments = SynthesisArguments(
        reader=reader,
        unlabelled=Output(Stage("sample unlabelled", step, sample, size_description)),
        queries=queries,
        tagger=tagger,
        generator=generator,
        max_paragraphs=settings.paragraphs,
        answers_per_paragraph=settings.answers,
        questions_per_answer=settings.questions,
        threshold=settings.threshold,
        language=config.domain.language,
        seed=fields["seed"],
        trainer=config.trainer,
    )
    return Output(Stage(f"{chain.name} examples", step, arguments, size_description, "gpu"), SYNTHETIC_FILE)


class _SourceFields(TypedDict):
    """The fields of `SourceArguments`, except `model` and `settings`."""

    sources: list[SpanSource]
    seed: int
    trainer: TrainerConfig


def _get_source_fields(planner: Planner, chain: Chain, step: str) -> _SourceFields:
    return {
        "sources": [source for group in _read_sources(planner, step) for source in group],
        "seed": chain.seed if planner.config.steps[step].per_seed else SHARED_SEED,
        "trainer": planner.config.trainer,
    }


def _make_source_stage(name: str, step: str, arguments: SourceArguments) -> Stage:
    text_count = sum(source.num_texts for source in arguments.sources)
    size_description = format_training_size(arguments.settings, text_count, exact=False)
    return Stage(name, step, arguments, size_description, "ranks", text_count)


def _read_sources(planner: Planner, step: str) -> list[list[SpanSource]]:
    """Return, for each entry of `steps.STEP.files`, the sources that it matches. Each file is read once."""
    config = planner.config
    settings: SourceStep = config.steps[step]
    if not settings.files:
        raise UserError(f"{step} has no labelled files to train on. Set steps.{step}.files=FILES.")
    max_rows = MAX_DEBUG_TEXTS if config.debug else settings.sample
    cache = planner.corpora.setdefault(step, {})
    options = SpanOptions(["text"], settings.label, settings.offsets, settings.tags, f"steps.{step}")
    groups = [expand_patterns([pattern], f"steps.{step}.files") for pattern in settings.files]
    for path in (path for group in groups for path in group if path not in cache):
        cache[path] = read_span_source(
            path, config.task.descriptions, planner.inputs.exclusions, max_rows, options
        )
    return [[cache[path] for path in group] for group in groups]


_ZERO_SHOT = StepDefinition(
    ZeroShotReaderStep(),
    plan_zero_shot_reader,
    description="extracting spans with no training on the labelled rows",
)
_SELF_TRAINING = "training a new model on unlabelled text that other models have labelled"
METHOD = Method(
    steps={
        "entity_dapt": StepDefinition(
            EntityDAPTStep(),
            plan_entity_dapt,
            is_applicable=lambda config, _: bool(config.domain.files),
            description="continued pretraining on the domain texts that contain known entities",
        ),
        "multitask": StepDefinition(
            MultitaskStep(),
            plan_multitask,
            is_applicable=lambda config, step: bool(config.steps[step].files),
            description="supervised training on other tasks' labelled files",
        ),
        "synnet": StepDefinition(
            SynNetStep(),
            plan_synnet,
            description="training on a labelled source and on synthetic examples from the target's text",
        ),
        "mrc": StepDefinition(
            MRCStep(),
            plan_reader,
            description="fine-tuning to find entities by the descriptions of their types",
        ),
    },
    steps_by_task_type={
        "ner": {
            "finetune": StepDefinition(
                TaggingStep(), plan_tagger, description="fine-tuning a BIO tagger on the labelled rows"
            ),
            "zero_shot": _ZERO_SHOT,
            "self_train": StepDefinition(
                TaggerSelfTrainStep(),
                plan_self_training,
                is_applicable=has_rows_to_label,
                description=_SELF_TRAINING,
            ),
        },
        "qa": {
            "finetune": StepDefinition(
                QAStep(), plan_reader, description="fine-tuning on the labelled questions"
            ),
            "zero_shot": _ZERO_SHOT,
            "self_train": StepDefinition(
                ReaderSelfTrainStep(),
                plan_self_training,
                is_applicable=has_rows_to_label,
                description=_SELF_TRAINING,
            ),
        },
    },
    predictors={
        "tagger": "lit_adapt.methods.spans.predictor:TaggerPredictor",
        "reader": "lit_adapt.methods.spans.predictor:ReaderPredictor",
    },
)
