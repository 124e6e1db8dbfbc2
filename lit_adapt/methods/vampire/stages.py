"""The stages that train VAMPIRE's autoencoder and its semi-supervised classifier."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from lit_adapt.datasets.pool import Pool
from lit_adapt.errors import UserError
from lit_adapt.formats.files import write_text
from lit_adapt.lexical.vocabulary import Vocabulary, count_words
from lit_adapt.methods.classification.data import TaskDataModule
from lit_adapt.methods.vampire.data import VampireDataModule, store_words
from lit_adapt.methods.vampire.model import VampireClassifier
from lit_adapt.methods.vampire.module import VampireClassifierModule, VampireModule, compute_npmi
from lit_adapt.methods.vampire.plan import AutoencoderArguments, VampireClassifierArguments
from lit_adapt.methods.vampire.predictor import load_vampire, save_vampire
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.losses import LabelLoss
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, StageContext, Summary
from lit_adapt.predictors.layout import write_metadata
from lit_adapt.training.trainer import fit_with_early_stopping, is_global_zero

_CHARACTERS_PER_WORD = 20  # an upper bound that includes the stop words between content words
_MAX_TASK_WORDS = 50_000


def run_autoencoder_training(context: StageContext, arguments: AutoencoderArguments) -> Summary:
    """Train and save the autoencoder. The summary lists its topics, most coherent first."""
    settings = arguments.settings
    torch.manual_seed(arguments.seed)
    task_texts = arguments.task_texts.get_distinct_texts()
    pool = Pool(context.get_path(arguments.pool), task_texts) if arguments.pool else None

    def sample_texts() -> Iterator[str]:
        max_characters = settings.max_length and settings.max_length * _CHARACTERS_PER_WORD
        task_indices = np.random.default_rng(arguments.seed).permutation(len(task_texts))[: settings.sample]
        yield from (task_texts[index][:max_characters] for index in task_indices)
        if pool:
            pool_rows = np.sort(pool.sample_rows(settings.sample, arguments.seed))
            yield from (text[:max_characters] for text in pool.read_texts(pool_rows))

    vocabulary = Vocabulary.of(sample_texts(), settings.vocabulary)
    with tempfile.TemporaryDirectory(dir=context.directory, ignore_cleanup_errors=True) as store_directory:
        bags, _ = store_words(sample_texts(), vocabulary, store_directory, max_length=settings.max_length)
        data_module = VampireDataModule(
            bags, len(vocabulary), batch_size=settings.batch_size, seed=arguments.seed
        )
        module = VampireModule(data_module.word_counts, settings)
        summary = fit_with_early_stopping(
            module,
            data_module,
            choose_hardware(arguments.trainer),
            "npmi",
            checkpoint_directory=context.directory,
            metrics_logger=context.metrics_logger,
        )
    top_word_ids = module.top_words()
    topic_order = np.argsort(-compute_npmi(top_word_ids, data_module.occurrence_matrix), kind="stable")
    topics = [" ".join(vocabulary.words[word_id] for word_id in topic) for topic in top_word_ids[topic_order]]
    if is_global_zero():
        save_vampire(context.directory / MODEL_DIRECTORY, module.model, vocabulary, settings.max_length)
        write_text(context.directory / "topics.txt", "".join(f"{topic}\n" for topic in topics))
    summary["npmi"] = summary.pop("dev_score")
    return summary | {"examples": len(data_module.train), "topics": topics}


def run_classifier_training(context: StageContext, arguments: VampireClassifierArguments) -> Summary:
    """Train the classifier on the labelled rows, and save it with its frozen autoencoder."""
    settings = arguments.settings
    train = arguments.train
    labels = arguments.labels
    vampire = None
    vampire_vocabulary = Vocabulary([])
    if arguments.model:
        vampire, vampire_vocabulary, _ = load_vampire(context.get_path(arguments.model))
    task_words = [word for word, _ in count_words(map(" ".join, train.texts)).most_common(_MAX_TASK_WORDS)]
    # The autoencoder's words come first, so that one id sequence serves both it and the word embeddings.
    if not (vocabulary := Vocabulary(list(dict.fromkeys([*vampire_vocabulary.words, *task_words])))):
        raise UserError(f"{train.path} contains no words. Set task.text= to the text column.")
    torch.manual_seed(arguments.seed)
    loss = LabelLoss(train.type, labels, settings, train.encode_targets(labels))
    module = VampireClassifierModule(VampireClassifier(len(vocabulary), len(labels), vampire), settings, loss)
    splits = {"train": train} | ({"dev": arguments.dev} if arguments.dev else {})
    with tempfile.TemporaryDirectory(dir=context.directory, ignore_cleanup_errors=True) as store_directory:
        encoded_splits = []
        truncated_counts = {}
        for name, split in splits.items():
            texts = map(" ".join, split.texts)
            store, truncated_counts[name] = store_words(
                texts, vocabulary, Path(store_directory, name), max_length=settings.max_length
            )
            encoded_splits.append((store, split.encode_targets(labels)))
        data_module = TaskDataModule(
            *encoded_splits, batch_size=settings.batch_size, seed=arguments.seed, micro_batch_tokens=2**20
        )
        summary = fit_with_early_stopping(
            module,
            data_module,
            choose_hardware(arguments.trainer),
            arguments.metric,
            checkpoint_directory=context.directory,
            metrics_logger=context.metrics_logger,
        )
    if is_global_zero():
        model_directory = context.directory / MODEL_DIRECTORY
        save_vampire(model_directory, module.model, vocabulary, settings.max_length, labels=labels)
        write_metadata(model_directory, "vampire", arguments.text_columns)
    return summary | {"truncated": truncated_counts}
