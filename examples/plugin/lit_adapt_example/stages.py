"""Trains the learner. Only the process that runs the stage imports this module."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from lit_adapt.data.token_store import TokenStore
from lit_adapt.data.tokenizing import tokenize_examples
from lit_adapt.datasets.split import Split
from lit_adapt.methods.classification.data import TaskDataModule
from lit_adapt.methods.classification.module import ClassifierModule
from lit_adapt.nn.batch import MicroBatch
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.losses import LabelLoss
from lit_adapt.nn.pretrained import load_encoder, load_tokenizer, resolve_max_length
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, StageContext, Summary
from lit_adapt.predictors.layout import write_metadata
from lit_adapt.training.trainer import fit_with_early_stopping, is_global_zero
from lit_adapt_example.plan import PREDICTOR_KIND, EmbeddingBagArguments
from lit_adapt_example.predictor import WEIGHTS_FILE, EmbeddingBagClassifier


class EmbeddingBagModule(ClassifierModule):
    """Its base class supplies the loss, the optimizer, validation and DDP."""

    def compute_logits(self, micro_batch: MicroBatch) -> Tensor:
        return self.model(micro_batch.tokens)


def run_training(context: StageContext, arguments: EmbeddingBagArguments) -> Summary:
    """Train the classifier that `arguments` describes, and save it in the stage's model directory."""
    torch.manual_seed(arguments.seed)
    settings = arguments.settings
    labels = arguments.labels
    base_directory = context.get_path(arguments.model)
    tokenizer = load_tokenizer(base_directory)
    max_length = resolve_max_length(base_directory, settings.max_length)
    embeddings = load_encoder(base_directory).get_input_embeddings().weight.detach()
    loss = LabelLoss("classification", labels, settings, arguments.train.encode_targets(labels))
    module = EmbeddingBagModule(EmbeddingBagClassifier(embeddings, len(labels)), settings, loss)
    hardware = choose_hardware(arguments.trainer)
    with TemporaryDirectory(dir=context.directory) as token_directory:

        def tokenize_split(name: str, split: Split) -> tuple[TokenStore, np.ndarray]:
            store, _ = tokenize_examples(
                split.texts, tokenizer, Path(token_directory, name), max_length=max_length
            )
            return store, split.encode_targets(labels)

        data_module = TaskDataModule(
            tokenize_split("train", arguments.train),
            tokenize_split("dev", arguments.dev) if arguments.dev else None,
            batch_size=settings.batch_size,
            seed=arguments.seed,
        )
        summary = fit_with_early_stopping(
            module,
            data_module,
            hardware,
            arguments.metric,
            checkpoint_directory=context.directory,
            metrics_logger=context.metrics_logger,
        )
    if is_global_zero():
        output_directory = context.directory / MODEL_DIRECTORY
        tokenizer.save_pretrained(output_directory)
        save_file(module.model.state_dict(), output_directory / WEIGHTS_FILE)
        write_metadata(
            output_directory, PREDICTOR_KIND, arguments.text_columns, labels=labels, max_length=max_length
        )
    return summary
