"""Runs the stages of `self_train` for entities and answers. `plan.py` describes each one's inputs."""

import math
from collections.abc import Sequence
from itertools import batched
from statistics import fmean
from typing import NamedTuple, cast

import numpy as np

from lit_adapt.data.base import BaseDataModule
from lit_adapt.datasets.fingerprints import to_duplicate_key
from lit_adapt.datasets.span_sources import SpanSource
from lit_adapt.datasets.split import Split
from lit_adapt.errors import UserError
from lit_adapt.formats.files import read_versioned_json, write_json
from lit_adapt.formats.spans.records import Span, SpanRecord, build_records, filter_located
from lit_adapt.methods.classification.data import InputNoise
from lit_adapt.methods.self_training.arguments import EnsembleArguments
from lit_adapt.methods.self_training.stages import read_sample
from lit_adapt.methods.spans.data import ReaderDataModule, TaggingDataModule
from lit_adapt.methods.spans.segmentation import Segmentation, learn_segmentation, read_segmentation
from lit_adapt.methods.spans.self_training.plan import (
    ReaderStudentArguments,
    SoftLabelArguments,
    SpanEnsembleEvaluationArguments,
    TaggerStudentArguments,
)
from lit_adapt.methods.spans.self_training.soft_labels import (
    StudentDataset,
    Teacher,
    average_probabilities,
    decode_probabilities,
    predict_probabilities,
)
from lit_adapt.methods.spans.stages import (
    export_reader,
    export_tagger,
    fit_learner,
    prepare_reader,
    prepare_tagger,
)
from lit_adapt.methods.spans.tagging import make_tag_names
from lit_adapt.methods.spans.windows import Windows
from lit_adapt.metrics.scores import METRICS
from lit_adapt.metrics.spans import compute_span_statistics
from lit_adapt.nn.pretrained import load_tokenizer, resolve_max_length
from lit_adapt.pipeline.stage import Output, StageContext, Summary
from lit_adapt.predictors.loading import load_predictor
from lit_adapt.progress import create_progress_bar

_FORMAT = 1
_ROWS_FILE = "pseudo-labels.json"
_PROBABILITIES_FILE = "probabilities.npy"
"""The probabilities of all windows, concatenated in the order of the rows."""
_ROW_CHUNK_SIZE = 256

type StudentArguments = TaggerStudentArguments | ReaderStudentArguments


class PseudoLabelledRow(NamedTuple):
    """An unlabelled row with the spans that its teachers predicted."""

    texts: Sequence[str]
    spans: Sequence[Span]
    soft_labels: Sequence[np.ndarray] = ()
    """The teachers' probabilities for each window of the row. Empty for rows from `teacher_labels`."""


def _load_teachers(context: StageContext, arguments: EnsembleArguments) -> list[Teacher]:
    return [
        cast(Teacher, load_predictor(context.get_path(model), arguments.trainer))
        for model in arguments.teachers
    ]


def run_pseudo_labelling(context: StageContext, arguments: SoftLabelArguments) -> Summary:
    """Write the teachers' mean probabilities for the sample, and the spans that they decode to."""
    teachers = _load_teachers(context, arguments)
    segmentation = teachers[0].segmentation
    max_length = resolve_max_length(context.get_path(arguments.teachers[0]), arguments.max_length)
    sample = read_sample(context.get_path(arguments.sample))
    spans: list[list[Span]] = []
    window_sizes: list[list[int]] = []
    chunks = []
    with create_progress_bar("label", len(sample), "texts", delay=2) as progress_bar:
        for rows in batched(sample, _ROW_CHUNK_SIZE):
            windows = Windows(
                teachers[0].tokenizer, build_records(rows, None, None), max_length, segmentation
            )
            probabilities_by_teacher = [predict_probabilities(teacher, windows) for teacher in teachers]
            probabilities = average_probabilities(probabilities_by_teacher, arguments.teacher_weights)
            spans += decode_probabilities(teachers[0], windows, probabilities)
            sizes_by_row: list[list[int]] = [[] for _ in rows]
            for index, window_probabilities in enumerate(probabilities):
                sizes_by_row[windows.get_record(index).row_index].append(len(window_probabilities))
            window_sizes += sizes_by_row
            chunks.append(np.concatenate(probabilities).astype(np.float16))
            progress_bar.update(len(rows))
    np.save(context.directory / _PROBABILITIES_FILE, np.concatenate(chunks))
    content = {
        "spans": spans,
        "window_sizes": window_sizes,
        "segmentation": segmentation and segmentation.to_json(),
    }
    write_json(context.directory / _ROWS_FILE, {"format": _FORMAT, **content})
    return {"teachers": len(teachers), "rows": len(sample)}


def run_ensemble_evaluation(context: StageContext, arguments: SpanEnsembleEvaluationArguments) -> Summary:
    """Return the scores of each teacher and of their mean probabilities."""
    teachers = _load_teachers(context, arguments)

    def score_split(split: Split) -> list[float]:
        """Return each teacher's score on `split`, followed by the ensemble's score."""
        windows = teachers[0].make_windows(build_records(split.texts, None, None))
        outputs = [predict_probabilities(teacher, windows) for teacher in teachers]
        outputs.append(average_probabilities(outputs, arguments.teacher_weights))
        predictions = (decode_probabilities(teachers[0], windows, probabilities) for probabilities in outputs)
        metric = METRICS[split.type][arguments.metric]
        return [metric(compute_span_statistics(split.type, split.labels, spans)) for spans in predictions]

    *teacher_scores, ensemble_score = score_split(arguments.split)
    return {
        "teachers": len(teachers),
        "teacher_scores": teacher_scores,
        "ensemble_score": ensemble_score,
        "ensemble_dev_score": score_split(arguments.dev)[-1] if arguments.dev else None,
    }


def run_tagger_student(context: StageContext, arguments: TaggerStudentArguments) -> Summary:
    """Train and export a tagger on the pseudo-labelled and the labelled rows."""
    rows, records, segmentation = _build_training_records(context, arguments)
    dev = build_records(arguments.dev.texts, arguments.dev.labels, None) if arguments.dev else []
    module, data_module = prepare_tagger(
        context, arguments, arguments.labels, records, dev, segmentation=segmentation
    )
    _use_soft_labels(context, arguments, data_module, rows)
    summary = fit_learner(context, arguments, module, data_module)
    export_tagger(context, arguments, module.model, data_module.segmentation, arguments.text_columns)
    return summary | {"pseudo_labelled": len(rows)}


def run_reader_student(context: StageContext, arguments: ReaderStudentArguments) -> Summary:
    """Train and export a reader on the pseudo-labelled and the labelled questions."""
    rows, records, segmentation = _build_training_records(context, arguments)
    dev = build_records(arguments.dev.texts, arguments.dev.labels, None) if arguments.dev else []
    module, data_module = prepare_reader(
        context, arguments, arguments.settings, [records], dev, segmentation=segmentation
    )
    _use_soft_labels(context, arguments, data_module, rows)
    summary = fit_learner(context, arguments, module, data_module)
    export_reader(context, arguments, module, data_module.segmentation, None, arguments.text_columns)
    return summary | {"pseudo_labelled": len(rows)}


def _build_training_records(
    context: StageContext, arguments: StudentArguments
) -> tuple[list[PseudoLabelledRow], list[SpanRecord], Segmentation | None]:
    """Return the pseudo-labelled rows, their records followed by the labelled ones, and a segmentation.

    With soft labels the segmentation is the teachers', so that the student has the same windows.
    """
    train = arguments.train
    if isinstance(source := arguments.pseudo_labels, SpanSource):
        records = source.merge_types()
        rows = [PseudoLabelledRow(record.get_texts(), record.spans) for record in records]
        segmentation: Segmentation | None = learn_segmentation(
            [*records, *build_records(train.texts, train.labels, None)]
        )
    else:
        rows, segmentation = _read_soft_labels(context, source)
    labelled_keys = {tuple(map(to_duplicate_key, row)) for row in train.texts}
    rows = [row for row in rows if tuple(map(to_duplicate_key, row.texts)) not in labelled_keys]
    if not rows:
        raise UserError("Every unlabelled row is also a labelled row. Give the teachers other text to label.")
    rows = select_confident_rows(rows, arguments.settings.confident_fraction)
    repeat_count = arguments.settings.count_gold_repeats(len(rows), len(train))
    texts = [*(row.texts for row in rows), *train.texts * repeat_count]
    spans = [*(row.spans for row in rows), *train.labels * repeat_count]
    return rows, filter_located(build_records(texts, spans, None)), segmentation


def _read_soft_labels(
    context: StageContext, source: Output
) -> tuple[list[PseudoLabelledRow], Segmentation | None]:
    """Return the rows that `run_pseudo_labelling` wrote to `source`, and the teachers' segmentation."""
    directory = context.get_path(source)
    content = read_versioned_json(directory / _ROWS_FILE, _FORMAT)
    sample = read_sample(context.get_path(cast(SoftLabelArguments, source.stage.arguments).sample))
    offsets = np.cumsum(
        [window_size for window_sizes in content["window_sizes"] for window_size in window_sizes]
    )
    windows = iter(np.split(np.load(directory / _PROBABILITIES_FILE), offsets))
    rows = [
        PseudoLabelledRow(texts, [Span(*span) for span in spans], [next(windows) for _ in window_sizes])
        for texts, spans, window_sizes in zip(sample, content["spans"], content["window_sizes"], strict=True)
    ]
    return rows, read_segmentation(content)


def select_confident_rows(rows: list[PseudoLabelledRow], fraction: float) -> list[PseudoLabelledRow]:
    """Return the `fraction` of `rows` with the highest mean span confidence, in their order.

    Rows without a span have no confidence. The same fraction of them is retained, to preserve their rate.
    """
    empty_indices = [index for index, row in enumerate(rows) if not row.spans]
    ranking = sorted(
        (index for index, row in enumerate(rows) if row.spans),
        key=lambda index: -fmean(span.confidence for span in rows[index].spans),
    )
    indices = [
        index for group in (ranking, empty_indices) for index in group[: math.ceil(fraction * len(group))]
    ]
    return [rows[index] for index in sorted(indices)]


def _use_soft_labels(
    context: StageContext,
    arguments: StudentArguments,
    data_module: TaggingDataModule | ReaderDataModule,
    rows: list[PseudoLabelledRow],
) -> None:
    """Wrap `data_module.train`, whose first windows are those of `rows`, in a `StudentDataset`."""
    settings = arguments.settings
    soft_labels = dict(enumerate(window_labels for row in rows for window_labels in row.soft_labels))
    tokenizer = load_tokenizer(context.get_path(arguments.model))
    input_noise = InputNoise(tokenizer, mask_rate=settings.mask_rate, seed=arguments.seed)
    tag_count = len(make_tag_names(arguments.labels))
    dataset = StudentDataset(data_module.train, soft_labels, settings.temperature, input_noise, tag_count)
    cast(BaseDataModule, data_module).train = dataset
