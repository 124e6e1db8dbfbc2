"""The stages of the `frozen` learner: feature extraction, and training of the head."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from lit_adapt.data.token_store import TokenStore, TokenWriter
from lit_adapt.methods.classification.data import TaskDataModule
from lit_adapt.methods.frozen.model import HEAD_WEIGHTS_FILE, FeatureExtractor
from lit_adapt.methods.frozen.module import FrozenModule
from lit_adapt.methods.frozen.plan import FEATURES_FILE, FeatureArguments, FrozenArguments
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.losses import LabelLoss
from lit_adapt.nn.pretrained import load_encoder, load_tokenizer, resolve_max_length, save_model_and_tokenizer
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, StageContext, Summary
from lit_adapt.predictors.layout import BACKBONE_DIRECTORY, write_metadata
from lit_adapt.progress import create_progress_bar
from lit_adapt.training.trainer import fit_with_early_stopping, is_global_zero

_ROW_CHUNK_SIZE = 512


def check_feature_extraction(model_directory: Path, arguments: FeatureArguments) -> None:
    """Raise a `UserError` unless `model_directory` loads as an encoder that accepts `max_length` tokens."""
    load_encoder(model_directory)
    load_tokenizer(model_directory)
    resolve_max_length(model_directory, arguments.max_length)


def run_feature_extraction(context: StageContext, arguments: FeatureArguments) -> Summary:
    """Write the (rows, 1 + layers, hidden_size) features of `arguments.split` to `FEATURES_FILE`."""
    backbone_directory = context.get_path(arguments.model)
    max_length = resolve_max_length(backbone_directory, arguments.max_length)
    extractor = FeatureExtractor(
        backbone_directory, max_length, arguments.truncation_options, arguments.trainer
    )
    examples = arguments.split.texts
    first_features, _ = extractor.extract_features(examples[:1])
    shape = (len(examples), *first_features.shape[1:])
    features = np.lib.format.open_memmap(context.directory / FEATURES_FILE, "w+", np.float32, shape)
    truncated_count = 0
    with create_progress_bar("features", len(examples), "rows", delay=2) as progress_bar:
        for start in range(0, len(examples), _ROW_CHUNK_SIZE):
            chunk = examples[start : start + _ROW_CHUNK_SIZE]
            features[start : start + len(chunk)], chunk_truncated_count = extractor.extract_features(chunk)
            truncated_count += chunk_truncated_count
            progress_bar.update(len(chunk))
    features.flush()
    return {"truncated": {arguments.split_name: truncated_count}}


def run_head_training(context: StageContext, arguments: FrozenArguments) -> Summary:
    """Train the head for one seed, and save it with the backbone."""
    settings = arguments.settings
    train = arguments.train
    labels = arguments.labels
    torch.manual_seed(arguments.seed)
    loss = LabelLoss(train.type, labels, settings, train.encode_targets(labels))
    features = [np.load(context.get_path(output), mmap_mode="r") for output in arguments.features]
    module = FrozenModule(features, loss, settings)
    with tempfile.TemporaryDirectory(dir=context.directory, ignore_cleanup_errors=True) as store_root:
        indexed_splits = []
        for split_index, split in enumerate(filter(None, (train, arguments.dev))):
            store_directory = Path(store_root, str(split_index))
            with TokenWriter(store_directory, len(split)) as writer:
                writer.write([[row_index] for row_index in range(len(split))])
            indexed_splits.append((TokenStore(store_directory), split.encode_targets(labels)))
        summary = fit_with_early_stopping(
            module,
            TaskDataModule(*indexed_splits, batch_size=settings.batch_size, seed=arguments.seed),
            choose_hardware(arguments.trainer),
            arguments.metric,
            checkpoint_directory=context.directory,
            metrics_logger=context.metrics_logger,
        )
    if is_global_zero():
        _save_predictor(
            context.directory / MODEL_DIRECTORY, context.get_path(arguments.model), module, arguments
        )
    return summary | {"layer_shares": module.model.get_layer_weights().tolist()}


def _save_predictor(
    model_directory: Path, backbone_directory: Path, module: FrozenModule, arguments: FrozenArguments
) -> None:
    encoder = load_encoder(backbone_directory)
    save_model_and_tokenizer(
        encoder, load_tokenizer(backbone_directory), model_directory / BACKBONE_DIRECTORY
    )
    save_file(module.model.cpu().state_dict(), model_directory / HEAD_WEIGHTS_FILE)
    write_metadata(
        model_directory,
        "frozen",
        arguments.text_columns,
        arguments.train.type,
        labels=arguments.labels,
        max_length=resolve_max_length(backbone_directory, arguments.settings.max_length),
        long_texts=arguments.settings.truncation_options,
    )
