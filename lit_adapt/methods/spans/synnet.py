"""SynNet's question generator and its synthetic rows (Golub et al. 2017), with round-trip filtering.

For entities the queries are fixed, so synthesis is pseudo-labelling with a confidence filter.
"""

import random
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any, cast

import torch

from lit_adapt.datasets.corpus import batch_by_characters, split_sentences
from lit_adapt.datasets.split import Split
from lit_adapt.formats.records import read_records
from lit_adapt.formats.spans.records import Span, SpanRecord, build_records
from lit_adapt.formats.writing import write_rows
from lit_adapt.methods.seq2seq.plan import GenerationSettings, Seq2SeqArguments
from lit_adapt.methods.seq2seq.predictor import Seq2SeqPredictor
from lit_adapt.methods.seq2seq.stages import check_model, run_finetuning
from lit_adapt.methods.spans.arguments import SYNTHETIC_FILE, GeneratorArguments, SynthesisArguments
from lit_adapt.methods.spans.decoding import Decoder
from lit_adapt.methods.spans.predictor import ReaderPredictor
from lit_adapt.metrics.spans import score_answer
from lit_adapt.pipeline.stage import StageContext, Summary
from lit_adapt.pipeline.unlabelled import read_sampled_rows
from lit_adapt.predictors.loading import load_predictor
from lit_adapt.progress import create_progress_bar

_GENERATION = GenerationSettings(prefix="", max_target_length=48, beams=1)
_CONTEXT_CHARACTERS = 200  # on each side of an answer
_PARAGRAPH_CHARACTERS = 700  # about the mean length of a SQuAD paragraph
_PARAGRAPH_CHUNK_SIZE = 64
_MIN_UNCERTAIN_PROBABILITY = 0.2  # a text with a mention this probable is unreliable as a negative example
_MAX_ANSWER_WORDS = 20


def format_generator_input(context: str, answer: Span) -> str:
    """Return the prompt for a question about `answer`. Asterisks mark it, as T5 has no token for `<hl>`."""
    segments = context[: answer.start], context[answer.start : answer.end], context[answer.end :]
    left_context, answer_text, right_context = (unicodedata.normalize("NFC", segment) for segment in segments)
    excerpt = f"{left_context[-_CONTEXT_CHARACTERS:]}* {answer_text} *{right_context[:_CONTEXT_CHARACTERS]}"
    return f"Write a question. Answer: {answer_text} Context: {excerpt}"


def group_answers_by_context(questions: Iterable[SpanRecord]) -> list[SpanRecord]:
    """Return the answer tagger's records: each context of `questions` with all its answers, and no query."""
    answers: dict[str, set[Span]] = {}
    for record in questions:
        answers.setdefault(record.context, set()).update(record.spans[:1])
    return [
        SpanRecord("", context, tuple(sorted(spans)), row_index=row_index)
        for row_index, (context, spans) in enumerate(answers.items())
    ]


def check_generator(model_directory: Path, arguments: GeneratorArguments) -> None:
    """Raise UserError unless `model_directory` is an encoder-decoder that supports `arguments`."""
    check_model(model_directory, arguments.settings.max_length, _GENERATION.max_target_length)


def run_generator_training(context: StageContext, arguments: GeneratorArguments) -> Summary:
    """Fine-tune an encoder-decoder to generate each source question from its answer and context."""
    records = [record for source in arguments.sources for record in source.records if record.spans]
    texts: list[tuple[str, ...]] = [
        (format_generator_input(record.context, record.spans[0]),) for record in records
    ]
    questions = [(unicodedata.normalize("NFC", record.query),) for record in records]
    finetuning = Seq2SeqArguments(
        model=arguments.model,
        settings=arguments.settings,
        seed=arguments.seed,
        trainer=arguments.trainer,
        generation=_GENERATION,
        train=Split(context.directory, texts, questions, [0] * len(texts), "seq2seq"),
        dev=None,
        labels=[],
        text_columns=["text"],
        metric="",
    )
    summary = run_finetuning(context, finetuning)
    return {name: summary[name] for name in ("updates", "tokens", "train_seconds")}


def run_synthesis(context: StageContext, arguments: SynthesisArguments) -> Summary:
    """Write the synthetic rows that pass the reader's filter."""
    torch.manual_seed(arguments.seed)
    rows = read_sampled_rows(context.get_path(arguments.unlabelled))
    paragraphs = list(
        dict.fromkeys(
            paragraph for (text,) in rows for paragraph in _split_paragraphs(text, arguments.language)
        )
    )
    paragraphs = random.Random(arguments.seed).sample(
        paragraphs, min(arguments.max_paragraphs, len(paragraphs))
    )
    reader = cast(ReaderPredictor, load_predictor(context.get_path(arguments.reader), arguments.trainer))
    reader.decoder = replace(reader.decoder, threshold=_MIN_UNCERTAIN_PROBABILITY, may_abstain=False)
    synthesize = _label_entities if arguments.queries else _QuestionSynthesizer(context, arguments)
    retained_records: list[SpanRecord] = []
    generated_count = 0
    with create_progress_bar("synthesize", len(paragraphs), "paragraphs", delay=2) as progress_bar:
        for chunk in batched(paragraphs, _PARAGRAPH_CHUNK_SIZE):
            records, candidate_count = synthesize(chunk, reader, arguments)
            retained_records += records
            generated_count += candidate_count
            progress_bar.update(len(chunk))
    write_rows(context.directory / SYNTHETIC_FILE, map(_format_row, retained_records))
    positive_count = sum(bool(record.spans) for record in retained_records)
    return {"generated": generated_count, "kept": len(retained_records), "with_spans": positive_count}


def _split_paragraphs(text: str, language: str) -> Iterator[str]:
    """Yield `text`, or if it is long, groups of its sentences."""
    if len(text) <= 2 * _PARAGRAPH_CHARACTERS:
        yield text
    else:
        yield from map(" ".join, batch_by_characters(split_sentences(text, language), _PARAGRAPH_CHARACTERS))


def _label_entities(
    paragraphs: Sequence[str], reader: ReaderPredictor, arguments: SynthesisArguments
) -> tuple[list[SpanRecord], int]:
    """Return the (paragraph, type) records that have no uncertain mention, and the number of all records."""
    texts = [(paragraph,) for paragraph in paragraphs]
    predicted_spans = reader.find_spans(build_records(texts, None, arguments.queries))
    records = build_records(texts, predicted_spans, arguments.queries)
    retained_records = [
        record for record in records if all(span.confidence >= arguments.threshold for span in record.spans)
    ]
    return retained_records, len(records)


class _QuestionSynthesizer:
    """Proposes answers with the answer tagger, and samples questions for them from the generator."""

    def __init__(self, context: StageContext, arguments: SynthesisArguments) -> None:
        assert arguments.tagger
        assert arguments.generator
        self.tagger = cast(
            ReaderPredictor, load_predictor(context.get_path(arguments.tagger), arguments.trainer)
        )
        # Few of the possible answers are ever annotated, so even the top spans have a low probability.
        self.tagger.decoder = Decoder(max_span_words=_MAX_ANSWER_WORDS, threshold=0.0)
        self.generator = cast(
            Seq2SeqPredictor, load_predictor(context.get_path(arguments.generator), arguments.trainer)
        )
        self.generator.model.generation_config.update(do_sample=True, top_k=25, top_p=0.95)

    def __call__(
        self, paragraphs: Sequence[str], reader: ReaderPredictor, arguments: SynthesisArguments
    ) -> tuple[list[SpanRecord], int]:
        """Return the distinct questions whose answer `reader` recovers, and the number that was generated."""
        contexts = [SpanRecord("", text, row_index=index) for index, text in enumerate(paragraphs)]
        answers = []
        for text, spans in zip(paragraphs, self.tagger.find_spans(contexts), strict=True):
            best_spans = sorted(spans, key=lambda span: -span.confidence)[: arguments.answers_per_paragraph]
            for start, end, *_ in best_spans * arguments.questions_per_answer:
                answers.append((text, Span(start, end, text[start:end])))
        questions = self.generator.predict(
            [format_generator_input(*context_and_answer) for context_and_answer in answers]
        )
        answers_by_question = {
            (question, text): span for question, (text, span) in zip(questions, answers, strict=True)
        }
        records = [
            SpanRecord(question, text, (span,), "answer", row_index=index)
            for index, ((question, text), span) in enumerate(answers_by_question.items())
            if question and span.label.casefold() not in question.casefold()
        ]
        retained_records = [
            record
            for record, predicted_spans in zip(
                records, reader.find_spans(records) if records else [], strict=True
            )
            if predicted_spans
            and score_answer([record.spans[0].label], predicted_spans[0].label)[0] >= arguments.threshold
        ]
        return retained_records, len(answers)


def _format_row(record: SpanRecord) -> dict[str, Any]:
    spans = [
        {"start": start, "end": end, "text": record.context[start:end]} for start, end, *_ in record.spans
    ]
    query = (
        {"question": record.query}
        if record.kind == "answer"
        else {"label": record.label, "query": record.query}
    )
    return {"model_generated": True, **query, "spans": spans, "context": record.context}


def read_synthetic_records(path: Path) -> list[SpanRecord]:
    """Return the records that `run_synthesis` wrote to `path`, or none if not one of them has a span."""
    records: list[SpanRecord] = []
    row_indices: dict[str, int] = {}
    for _, cells, _ in read_records(path, (), ""):
        spans = tuple(Span(span["start"], span["end"]) for span in cells["spans"])
        text = cells["context"]
        if "question" in cells:
            records.append(SpanRecord(cells["question"], text, spans, "answer", row_index=len(records)))
        else:
            row_index = row_indices.setdefault(text, len(row_indices))
            records.append(SpanRecord(cells["query"], text, spans, "mentions", cells["label"], row_index))
    return records if any(record.spans for record in records) else []
