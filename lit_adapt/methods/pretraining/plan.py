"""Plans continued pretraining: domain- and task-adaptive, as in Gururangan et al. 2020."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple

from lit_adapt.config.steps import keyed_as, keyed_unless
from lit_adapt.datasets.corpus import Corpus
from lit_adapt.datasets.corpus_views import iterate_documents
from lit_adapt.errors import UserError
from lit_adapt.methods.pretraining.config import CustomFilesStep, FromStep, MLMStep
from lit_adapt.pipeline.chain import SHARED_SEED, Chain, CorpusReader, Planner, format_training_size
from lit_adapt.pipeline.corpora import (
    read_domain_corpus,
    read_task_corpus,
    read_unlabelled_corpus,
    require_files,
)
from lit_adapt.pipeline.inputs import list_split_texts
from lit_adapt.pipeline.stage import (
    MODEL_DIRECTORY,
    ModelSource,
    Output,
    Stage,
    StageArguments,
    TextSource,
    TrainingArguments,
    Work,
)
from lit_adapt.registry import Method, StepDefinition

NEW_TOKENS_FILE = "new-tokens.json"
_DOCUMENT_SAMPLE_SIZE = 200
_STAGES = "lit_adapt.methods.pretraining.stages"


@dataclass(frozen=True, kw_only=True, eq=False)
class TokenizeArguments(StageArguments):
    """Writes `corpus` to a token store, which every stage that trains on it shares."""

    kind = "tokenize"
    version = 2
    runner = f"{_STAGES}:run_tokenization"

    model: ModelSource
    corpus: Corpus | Output
    """An `Output` is a selection's file."""
    packing: str
    max_length: int | None
    pairing: dict[str, Any] | None
    """For next-sentence prediction: the `language` to split sentences by, and the digests of the `files`."""

    def list_text_sources(self) -> Sequence[TextSource]:
        return [self.corpus]

    def describe_work(self) -> Work | None:
        return Work(tokenized_text_count=self.corpus.num_texts) if isinstance(self.corpus, Corpus) else None


@dataclass(frozen=True, kw_only=True, eq=False)
class ExtendVocabularyArguments(StageArguments):
    """Adds the `word_count` most fragmented words of `corpora` to the vocabulary of `model`."""

    kind = "extend"
    runner = f"{_STAGES}:run_vocabulary_extension"

    model: ModelSource
    corpora: list[Corpus | Output]
    word_count: int = field(metadata=keyed_as("count"))
    objective: str
    new_head: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class AdaptArguments(TrainingArguments):
    """Continues the pretraining of `model` on token stores."""

    kind = "adapt"
    runner = f"{_STAGES}:run_adaptation"
    checker = f"{_STAGES}:check_adaptation"

    model: ModelSource
    settings: MLMStep
    tokens: Output
    held_out: Output | None = field(default=None, metadata=keyed_unless(None))
    """The store on which to measure the loss. Default: a held-out part of `tokens`."""
    extra: Output | None = field(default=None, metadata=keyed_unless(None))
    """A second store to train on."""
    length_reference: Output | None = field(
        default=None, metadata=keyed_as("as_long_as") | keyed_unless(None)
    )
    """Train for as many updates as if this store were `extra`."""
    new_tokens: Output | None = field(default=None, metadata=keyed_unless(None))
    snapshots: int = field(default=0, metadata=keyed_unless(0))

    def list_text_sources(self) -> Sequence[TextSource]:
        return [self.tokens, *([self.extra] if self.extra else [])]

    def describe_work(self) -> Work:
        return Work(
            settings=self.settings,
            is_training=True,
            predicted_token_count=2 * self.settings.held_out_tokens,  # before and after training
            vocabulary_fraction=self.settings.mask_rate,
        )


class NamedTexts(NamedTuple):
    """Texts to tokenize, and their name in the plan."""

    name: str
    texts: Corpus | Output


def plan_from(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` with the step's `model` as its base model."""
    if not (model := planner.config.steps[step].model):
        raise UserError(f"{step} has no model to start from. Set steps.{step}.model=NAME.")
    return replace(chain, base_model_name=model)


def plan_corpus_adaptation(planner: Planner, chain: Chain, step: str, *, reader: CorpusReader) -> Chain:
    """Return `chain` with adaptation to the corpus that `reader` returns."""
    corpus = planner.read_corpus(step, reader)
    return _add_adaptation_stage(planner, chain, step, corpus.num_texts, NamedTexts(step, corpus))


def plan_task_adaptation(
    planner: Planner,
    chain: Chain,
    step: str,
    *,
    extra: NamedTexts | None = None,
    extra_text_count: int = 0,
    length_reference: NamedTexts | None = None,
) -> Chain:
    """Return `chain` with adaptation to the task's texts and to about `extra_text_count` `extra` texts.

    With `length_reference`, it trains for as many updates as if that were `extra`.
    """
    corpus = planner.read_corpus(step, read_task_corpus)
    # The task's text is too scarce to hold any out, so the loss is measured on dev if there is one.
    dev = planner.get_task(step).dev
    return _add_adaptation_stage(
        planner,
        chain,
        step,
        corpus.num_texts + extra_text_count,
        NamedTexts("train", corpus),
        held_out=NamedTexts("dev", Corpus(list_split_texts(dev))) if dev else None,
        extra=extra,
        length_reference=length_reference,
    )


def plan_curated_adaptation(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` with adaptation to `task.unlabelled`, and to the task's texts if there are any."""
    if not planner.inputs.task:
        return plan_corpus_adaptation(planner, chain, step, reader=read_unlabelled_corpus)
    corpus = planner.read_corpus(step, read_unlabelled_corpus)
    return plan_task_adaptation(
        planner, chain, step, extra=NamedTexts(step, corpus), extra_text_count=corpus.num_texts
    )


def _read_step_corpus(planner: Planner, step: str, *, section: Literal["domain", "task"]) -> Corpus:
    """Return the texts of `steps.STEP.files`, read with the settings of `section`."""
    settings = planner.config.steps[step]
    setting = f"steps.{step}.files"
    columns = settings.text or getattr(planner.config, section).text
    language = planner.config.domain.sentence_language if section == "domain" else None
    patterns = require_files(settings.files, step, setting)
    files = planner.inputs.read_files(patterns, setting, columns, f"steps.{step}.text", language)
    return planner.inputs.make_corpus(step, files=files)


def _add_adaptation_stage(
    planner: Planner,
    chain: Chain,
    step: str,
    text_count: int,
    primary: NamedTexts,
    *,
    held_out: NamedTexts | None = None,
    extra: NamedTexts | None = None,
    length_reference: NamedTexts | None = None,
) -> Chain:
    settings: MLMStep = planner.config.steps[step]
    corpora = [source.texts for source in (primary, extra) if source]
    if settings.objective == "next_sentence":
        _check_documents(step, corpora, planner.config.domain.language)
    if settings.new_words:
        chain = _add_vocabulary_stage(planner, chain, step, corpora)
    tokenize = partial(_plan_tokenization, planner, chain, step)
    arguments = AdaptArguments(
        model=planner.get_model(chain),
        tokens=tokenize(primary),
        held_out=tokenize(held_out) if held_out else None,
        extra=tokenize(extra) if extra else None,
        length_reference=tokenize(length_reference) if length_reference else None,
        new_tokens=Output(chain.model_stage, NEW_TOKENS_FILE)
        if settings.new_words and chain.model_stage
        else None,
        snapshots=settings.snapshots,
        settings=settings,
        seed=chain.seed if settings.per_seed else SHARED_SEED,
        trainer=planner.config.trainer,
    )
    chain = replace(chain, is_seeded=chain.is_seeded or settings.per_seed)
    size_description = format_training_size(settings, text_count, exact=False)
    return replace(
        chain, model_stage=Stage(chain.name, step, arguments, size_description, "ranks", text_count)
    )


def _add_vocabulary_stage(planner: Planner, chain: Chain, step: str, corpora: list[Corpus | Output]) -> Chain:
    settings: MLMStep = planner.config.steps[step]
    arguments = ExtendVocabularyArguments(
        model=planner.get_model(chain),
        corpora=corpora,
        word_count=settings.new_words,
        objective=settings.objective,
        new_head=settings.new_head,
    )
    stage = Stage(f"{chain.name} vocabulary", "extend", arguments, f"{settings.new_words:,} words")
    return replace(chain, model_stage=stage, tokenizer_stage=stage)


def _plan_tokenization(planner: Planner, chain: Chain, step: str, source: NamedTexts) -> Output:
    settings: MLMStep = planner.config.steps[step]
    corpus = source.texts if isinstance(source.texts, Corpus) else None
    pairing = None
    if settings.objective == "next_sentence":
        # Blank lines separate documents, and a corpus's identity omits them.
        files = corpus.files if corpus is not None else []
        digests = [planner.inputs.file_cache.get_digest(file.path) for file in files]
        pairing = {"language": planner.config.domain.language, "files": digests}
    arguments = TokenizeArguments(
        # Training does not change the tokenizer, so `tapt` and `dapt+tapt` share their tokens.
        model=Output(chain.tokenizer_stage, MODEL_DIRECTORY)
        if chain.tokenizer_stage
        else planner.find_model(chain.base_model_name),
        corpus=source.texts,
        packing=settings.packing,
        max_length=settings.max_length,
        pairing=pairing,
    )
    text_count = None if corpus is None else corpus.num_texts
    size_description = "the selected texts" if text_count is None else f"{text_count:,} texts"
    return Output(
        Stage(f"tokenize {source.name}", "tokenize", arguments, size_description, text_count=text_count)
    )


def _check_documents(step: str, sources: list[Corpus | Output], language: str) -> None:
    """Raise a `UserError` unless most documents at the start of `sources` have several sentences."""
    sentence_counts = [
        len(document)
        for source in sources
        if isinstance(source, Corpus)
        for document in islice(iterate_documents(source, language), _DOCUMENT_SAMPLE_SIZE)
    ]
    if len(sentence_counts) < 2 or 2 * sentence_counts.count(1) > len(sentence_counts):
        raise UserError(
            f"{step}: next_sentence needs several documents, most of them with several sentences. Put one "
            "document on each line, or a blank line between documents. Or remove objective."
        )


METHOD = Method(
    steps={
        "from": StepDefinition(FromStep(), plan_from, description="starting from another pretrained model"),
        "dapt": StepDefinition(
            MLMStep(),
            partial(plan_corpus_adaptation, reader=read_domain_corpus),
            is_applicable=lambda config, _: bool(config.domain.files),
            description="continued pretraining on unlabelled text from the domain",
        ),
        "tapt": StepDefinition(
            MLMStep(auto_epochs=10),
            plan_task_adaptation,
            description="continued pretraining on the task's training texts",
        ),
        "curated": StepDefinition(
            MLMStep(auto_epochs=3),
            plan_curated_adaptation,
            is_applicable=lambda config, _: bool(config.task.unlabelled),
            description="continued pretraining on the task's labelled and unlabelled texts",
        ),
        "not_dapt": StepDefinition(
            CustomFilesStep(),
            partial(plan_corpus_adaptation, reader=partial(_read_step_corpus, section="domain")),
            inherits_from="dapt",
            is_applicable=lambda config, step: bool(config.steps[step].files),
            description="continued pretraining on text from another domain, as a control",
        ),
        "transfer": StepDefinition(
            CustomFilesStep(auto_epochs=10),
            partial(plan_corpus_adaptation, reader=partial(_read_step_corpus, section="task")),
            inherits_from="tapt",
            is_applicable=lambda config, step: bool(config.steps[step].files),
            description="continued pretraining on the texts of another task",
        ),
    }
)
