"""The stages that train and export taggers and readers."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from lit_adapt.formats.spans.records import SpanRecord, build_records, filter_located, has_overlaps
from lit_adapt.methods.spans.arguments import (
    MultitaskArguments,
    ReaderArguments,
    SourceTaggerArguments,
    TaggerArguments,
    ZeroShotReaderArguments,
)
from lit_adapt.methods.spans.config import ReaderStep
from lit_adapt.methods.spans.data import ReaderDataModule, TaggingDataModule
from lit_adapt.methods.spans.decoding import Decoder
from lit_adapt.methods.spans.module import ReaderModule, TaggingModule
from lit_adapt.methods.spans.reader import SNAPSHOT_PATTERN, add_span_scorer, load_reader, save_reader
from lit_adapt.methods.spans.reweighting import compute_similarity_weights
from lit_adapt.methods.spans.segmentation import Segmentation, read_segmentation
from lit_adapt.methods.spans.synnet import group_answers_by_context, read_synthetic_records
from lit_adapt.methods.spans.tagging import get_tag_names, make_tag_names
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.heads import get_output_layer, load_for_answers, load_for_tags, load_tagger
from lit_adapt.nn.pretrained import load_tokenizer, resolve_max_length, save_with_max_length
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, Output, StageContext, Summary
from lit_adapt.predictors.layout import read_metadata, write_metadata
from lit_adapt.training.snapshots import SnapshotCallback
from lit_adapt.training.trainer import fit, fit_with_early_stopping, is_global_zero


def check_tagger(model_directory: Path, arguments: TaggerArguments | SourceTaggerArguments) -> None:
    """Raise UserError unless `model_directory` is an encoder that supports `arguments`."""
    load_for_tags(model_directory, make_tag_names(["entity"]))
    load_tokenizer(model_directory)
    resolve_max_length(model_directory, arguments.settings.max_length)


def run_tagger_training(context: StageContext, arguments: TaggerArguments) -> Summary:
    """Fine-tune and export a tagger, with early stopping on the dev split if there is one."""
    train = build_records(arguments.train.texts, arguments.train.labels, None)
    dev = build_records(arguments.dev.texts, arguments.dev.labels, None) if arguments.dev else []
    module, data_module = prepare_tagger(context, arguments, arguments.labels, train, dev)
    summary = fit_learner(context, arguments, module, data_module)
    return summary | export_tagger(
        context, arguments, module.model, data_module.segmentation, arguments.text_columns
    )


def run_source_tagger_training(context: StageContext, arguments: SourceTaggerArguments) -> Summary:
    """Train and export a tagger for all entity types of the sources."""
    records = [record for source in arguments.sources for record in source.merge_types()]
    types = sorted({label for source in arguments.sources for label in source.queries})
    module, data_module = prepare_tagger(context, arguments, types, records, [])
    hardware = choose_hardware(arguments.trainer)
    summary = fit(
        module,
        data_module,
        hardware,
        checkpoint_directory=context.directory,
        metrics_logger=context.metrics_logger,
    )
    export_tagger(context, arguments, module.model, data_module.segmentation, ["text"])
    return summary | {"examples": len(data_module.train)}


def prepare_tagger(
    context: StageContext,
    arguments: TaggerArguments | SourceTaggerArguments,
    types: Sequence[str],
    train: Sequence[SpanRecord],
    dev: Sequence[SpanRecord],
    **kwargs: Any,
) -> tuple[TaggingModule, TaggingDataModule]:
    """Return the seeded module and the data with which to train a tagger. `kwargs` are the DataModule's."""
    torch.manual_seed(arguments.seed)
    model_directory = context.get_path(arguments.model)
    tags = make_tag_names(types)
    data_module = TaggingDataModule(
        load_tokenizer(model_directory),
        tags,
        train,
        dev,
        max_length=resolve_max_length(model_directory, arguments.settings.max_length),
        batch_size=arguments.settings.batch_size,
        seed=arguments.seed,
        micro_batch_tokens=choose_hardware(arguments.trainer).micro_batch_tokens,
        **kwargs,
    )
    model = load_for_tags(model_directory, tags)
    if isinstance(arguments, TaggerArguments) and arguments.inherited_types is not None:
        inherit_head(model, load_tagger(model_directory), arguments.inherited_types)
    return TaggingModule(
        model, arguments.settings, targets=np.concatenate(data_module.train.targets)
    ), data_module


@torch.no_grad()
def inherit_head(model: Any, source_model: Any, inherited_types: Mapping[str, str]) -> None:
    """Copy the output rows of `O` and of the values of `inherited_types` from `source_model` to `model`."""
    tag_ids = [get_tag_names(model).index(tag) for tag in make_tag_names(list(inherited_types))]
    source_tags = make_tag_names(list(inherited_types.values()))
    source_tag_ids = [get_tag_names(source_model).index(tag) for tag in source_tags]
    source_parameters = get_output_layer(source_model).parameters()
    for parameter, source_parameter in zip(
        get_output_layer(model).parameters(), source_parameters, strict=True
    ):
        parameter[tag_ids] = source_parameter[source_tag_ids]


def export_tagger(
    context: StageContext,
    arguments: TaggerArguments | SourceTaggerArguments,
    model: Any,
    segmentation: Segmentation | None,
    text_columns: list[str],
) -> Summary:
    """On the first rank, save the tagger `model` in the stage's directory. Return its `max_length`."""
    input_directory = context.get_path(arguments.model)
    output_directory = context.directory / MODEL_DIRECTORY
    max_length = resolve_max_length(input_directory, arguments.settings.max_length)
    if is_global_zero():
        save_with_max_length(model, input_directory, max_length, output_directory)
        stored_segmentation = segmentation and segmentation.to_json()
        write_metadata(output_directory, "tagger", text_columns, "ner", segmentation=stored_segmentation)
    return {"max_length": max_length}


def fit_learner(
    context: StageContext,
    arguments: TaggerArguments | ReaderArguments,
    module: TaggingModule | ReaderModule,
    data: TaggingDataModule | ReaderDataModule,
) -> Summary:
    """Train `module` on `data`, and restore the weights with the best `arguments.metric` on dev."""
    return fit_with_early_stopping(
        module,
        data,
        choose_hardware(arguments.trainer),
        arguments.metric,
        checkpoint_directory=context.directory,
        metrics_logger=context.metrics_logger,
    )


def check_reader(
    model_directory: Path, arguments: ReaderArguments | MultitaskArguments | ZeroShotReaderArguments
) -> None:
    """Raise UserError unless `model_directory` is an encoder that supports `arguments`."""
    load_for_answers(model_directory)
    load_tokenizer(model_directory)
    resolve_max_length(model_directory, arguments.settings.max_length)


def run_reader_training(context: StageContext, arguments: ReaderArguments) -> Summary:
    """Fine-tune and export a reader, with early stopping on the dev split if there is one."""
    queries = arguments.queries
    # A type that is only described is queried on dev, but its absence from train is no negative example.
    seen_types = {label for labels in arguments.train.class_names for label in labels}
    training_queries = queries and {label: query for label, query in queries.items() if label in seen_types}
    all_records = build_records(arguments.train.texts, arguments.train.labels, training_queries)
    records = filter_located(all_records)
    dev = build_records(arguments.dev.texts, arguments.dev.labels, queries) if arguments.dev else []
    module, data_module = prepare_reader(context, arguments, arguments.settings, [records], dev)
    summary = fit_learner(context, arguments, module, data_module)
    export_reader(context, arguments, module, data_module.segmentation, queries, arguments.text_columns)
    return summary | {"unlocated_answers": len(all_records) - len(records)}


def run_multitask_training(context: StageContext, arguments: MultitaskArguments) -> Summary:
    """Train and export a reader on the mixture of the sources and any synthetic rows."""
    sources = arguments.sources
    settings = arguments.settings
    records = [
        group_answers_by_context(source.records) if arguments.without_queries else source.records
        for source in sources
    ]
    target = arguments.reweighting_target
    record_weights = compute_similarity_weights(records, target.records) if target else None
    source_weights = arguments.source_weights
    if arguments.synthetic and (synthetic := read_synthetic_records(context.get_path(arguments.synthetic))):
        source_text_counts = [source.num_texts for source in sources]
        records.append(synthetic)
        source_weights = [*source_text_counts, sum(source_text_counts) / arguments.source_batches]
    if settings.nested is None:  # relations and answers have no `queries`, and their overlaps do not count
        is_nested = any(has_overlaps(source.records) for source in sources if source.queries)
        settings = replace(settings, nested=is_nested)
    module, data_module = prepare_reader(
        context,
        arguments,
        settings,
        records,
        [],
        source_weights=source_weights,
        record_weights=record_weights,
    )
    if source_batches := arguments.source_batches:
        # Counted from the sources only, so that the control has as many updates, whatever was synthesized.
        source_size = sum(sampler.epoch_size for sampler in data_module.samplers[: len(sources)])
        update_count = settings.count_updates(source_size * (source_batches + 1) // source_batches)
        module.settings = replace(module.settings, epochs=None, max_steps=update_count)
    snapshots = SnapshotCallback(
        arguments.checkpoint_count - 1,
        lambda _: {name: weight.to("cpu", copy=True) for name, weight in module.model.state_dict().items()},
    )
    summary = fit(
        module,
        data_module,
        choose_hardware(arguments.trainer),
        checkpoint_directory=context.directory,
        metrics_logger=context.metrics_logger,
        callbacks=[snapshots],
    )
    if any(source_records[0].kind == "answer" for source_records in records):
        export_reader(context, arguments, module, data_module.segmentation, None, ["question", "context"])
    else:
        queries = {label: query for source in sources for label, query in source.queries.items()}
        export_reader(context, arguments, module, data_module.segmentation, queries, ["text"])
    for index, snapshot in enumerate(snapshots.records if is_global_zero() else (), start=1):
        save_file(
            snapshot["kept"], context.directory / MODEL_DIRECTORY / SNAPSHOT_PATTERN.replace("*", str(index))
        )
    return summary | {"examples": len(data_module.train)}


def prepare_reader(
    context: StageContext,
    arguments: ReaderArguments | MultitaskArguments,
    settings: ReaderStep,
    sources: Sequence[Sequence[SpanRecord]],
    dev: Sequence[SpanRecord],
    **kwargs: Any,
) -> tuple[ReaderModule, ReaderDataModule]:
    """Return the seeded module and the data with which to train a reader. `kwargs` are the DataModule's.

    Decoding `settings` that are None are inferred from `sources`.
    """
    torch.manual_seed(arguments.seed)
    model_directory = context.get_path(arguments.model)
    records = [record for source in sources for record in source]
    if settings.nested is None:
        settings = replace(settings, nested=any(map(has_overlaps, sources)))
    if settings.may_abstain is None:
        has_unanswerable = any(record.kind == "answer" and not record.spans for record in records)
        settings = replace(settings, may_abstain=has_unanswerable)
    data_module = ReaderDataModule(
        load_tokenizer(model_directory),
        sources,
        dev,
        empty_ratio=settings.empty_ratio,
        max_length=resolve_max_length(model_directory, settings.max_length),
        batch_size=settings.batch_size,
        seed=arguments.seed,
        micro_batch_tokens=choose_hardware(arguments.trainer).micro_batch_tokens,
        **kwargs,
    )
    model = load_for_answers(model_directory)
    if any(record.kind == "mentions" for record in records):
        add_span_scorer(
            model, model_directory, data_module.train.compute_positive_rate(settings.max_span_words)
        )
    return ReaderModule(model, settings), data_module


def export_reader(
    context: StageContext,
    arguments: ReaderArguments | MultitaskArguments,
    module: ReaderModule,
    segmentation: Segmentation | None,
    queries: dict[str, str] | None,
    text_columns: list[str],
) -> None:
    """On the first rank, save the model and the decoder of `module` in the stage's directory."""
    if is_global_zero():
        input_directory = context.get_path(arguments.model)
        output_directory = context.directory / MODEL_DIRECTORY
        max_length = resolve_max_length(input_directory, arguments.settings.max_length)
        save_reader(module.model, input_directory, max_length, output_directory)
        _write_reader_metadata(output_directory, module.get_decoder(), segmentation, queries, text_columns)


def _write_reader_metadata(
    model_directory: Path,
    decoder: Decoder,
    segmentation: Segmentation | None,
    queries: dict[str, str] | None,
    text_columns: list[str],
) -> None:
    write_metadata(
        model_directory,
        "reader",
        text_columns,
        "qa" if queries is None else "ner",
        queries=queries,
        decoding=asdict(decoder),
        segmentation=segmentation and segmentation.to_json(),
    )


def check_zero_shot_reader(model_directory: Path, arguments: ZeroShotReaderArguments) -> None:
    """As `check_reader`. Unless an earlier stage trains it, `model_directory` must also be a reader."""
    if not isinstance(arguments.model, Output):
        load_reader(model_directory, finds_mentions=arguments.queries is not None)
    check_reader(model_directory, arguments)


def run_zero_shot_export(context: StageContext, arguments: ZeroShotReaderArguments) -> Summary:
    """Export the reader with the task's queries. Decoding settings that are None keep its stored values."""
    settings = arguments.settings
    input_directory = context.get_path(arguments.model)
    output_directory = context.directory / MODEL_DIRECTORY
    metadata = read_metadata(input_directory)
    overrides = {
        "max_span_words": settings.max_span_words,
        "nested": settings.nested,
        "may_abstain": settings.may_abstain,
        "threshold": settings.min_confidence,
    }
    decoding = metadata.get("decoding", {}) | {
        name: override for name, override in overrides.items() if override is not None
    }
    max_length = settings.max_length
    if max_length is None and "decoding" in metadata:
        max_length = load_tokenizer(input_directory).model_max_length
    model = load_reader(input_directory, finds_mentions=arguments.queries is not None)
    save_reader(model, input_directory, resolve_max_length(input_directory, max_length), output_directory)
    _write_reader_metadata(
        output_directory,
        Decoder(**decoding),
        read_segmentation(metadata),
        arguments.queries,
        arguments.text_columns,
    )
    for path in input_directory.glob(SNAPSHOT_PATTERN):
        shutil.copy(path, output_directory)
    return {}
