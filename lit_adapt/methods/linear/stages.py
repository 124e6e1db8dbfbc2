"""The stages that fit the linear learners, and those that train or import word vectors."""

import tempfile
import time
from itertools import chain
from typing import Any

import joblib
from sklearn.preprocessing import StandardScaler

from lit_adapt.datasets.corpus import batch_by_characters
from lit_adapt.errors import UserError
from lit_adapt.formats.vectors import read_vectors
from lit_adapt.lexical.words import CHARACTER_CHUNK_SIZE, tokenize_words
from lit_adapt.methods.linear.config import Word2VecStep
from lit_adapt.methods.linear.model import FeatureFunction, LinearModel, fit_linear_model
from lit_adapt.methods.linear.plan import (
    LinearArguments,
    TfidfArguments,
    VectorImportArguments,
    VectorTrainingArguments,
    Word2VecArguments,
)
from lit_adapt.methods.linear.tfidf import TfidfFeatures
from lit_adapt.methods.linear.word_vectors import SUBWORD_LENGTH_RANGE, WordVectors, import_gensim_models
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, StageContext, Summary
from lit_adapt.predictors.layout import write_metadata

_SUBWORD_BUCKET_COUNT = 2**18  # fastText's default of 2 million would make every export 800 MB


def run_tfidf(context: StageContext, arguments: TfidfArguments) -> Summary:
    """Fit and save TF-IDF features and a linear model on them."""
    start_time = time.perf_counter()
    features = TfidfFeatures(len(arguments.text_columns))
    train_features = features.transform(arguments.train.texts, fit=True)
    model, summary = _fit_best_model(train_features, features.transform, arguments)
    train_seconds = time.perf_counter() - start_time
    _save_model(context, arguments, model, features)
    return summary | {"train_seconds": train_seconds}


def run_word2vec(context: StageContext, arguments: Word2VecArguments) -> Summary:
    """Fit and save a linear model on standardized mean word vectors."""
    start_time = time.perf_counter()
    vectors = WordVectors.load(context.get_path(arguments.vectors))
    if not (mean_vectors := vectors.embed_examples(arguments.train.texts)).any():
        raise UserError(f"No word in {arguments.train.path} has a vector. Use vectors for its language.")
    scaler = StandardScaler()
    model, summary = _fit_best_model(
        scaler.fit_transform(mean_vectors),
        lambda examples: scaler.transform(vectors.embed_examples(examples)),
        arguments,
    )
    train_seconds = time.perf_counter() - start_time
    # The standardization is folded into the weights, so that the predictor needs no scaler.
    weights = model.weights / scaler.scale_
    _save_model(context, arguments, LinearModel(weights, model.bias - weights @ scaler.mean_), vectors)
    return summary | {"train_seconds": train_seconds}


def run_vector_import(context: StageContext, arguments: VectorImportArguments) -> Summary:
    """Convert a text file of word vectors to the stored format."""
    WordVectors(*read_vectors(context.get_path(arguments.file))).save(context.directory)
    return {}


def run_vector_training(context: StageContext, arguments: VectorTrainingArguments) -> Summary:
    """Train and save word vectors with gensim."""
    settings = arguments.settings
    model = _create_gensim_model(settings)
    start_time = time.perf_counter()
    # With `corpus_file`, gensim trains on all cores without contending for the GIL.
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=context.directory) as corpus_file:
        for chunk in batch_by_characters(chain(*arguments.corpora), CHARACTER_CHUNK_SIZE):
            corpus_file.writelines(" ".join(words) + "\n" for words in tokenize_words(chunk))
        corpus_file.flush()
        model.build_vocab(corpus_file=corpus_file.name)
        if not len(model.wv):
            raise UserError(f"No word occurs {settings.min_count} times. Add more text, or lower min_count.")
        model.train(
            corpus_file=corpus_file.name, total_words=model.corpus_total_words, epochs=settings.epochs
        )
    train_seconds = time.perf_counter() - start_time
    subwords = model.wv.vectors_ngrams if settings.method == "fasttext" else None
    WordVectors(model.wv.index_to_key, model.wv.vectors, subwords).save(context.directory)
    return {"tokens": model.corpus_total_words * settings.epochs, "train_seconds": train_seconds}


def _create_gensim_model(settings: Word2VecStep) -> Any:
    gensim_models = import_gensim_models()
    options = {
        "vector_size": settings.dimensions,
        "window": settings.window,
        "min_count": settings.min_count,
        "sg": int(settings.method != "cbow"),
        "workers": joblib.cpu_count(),  # respects a SLURM job's CPU allocation
    }
    if settings.method != "fasttext":
        return gensim_models.Word2Vec(**options)
    min_length, max_length = SUBWORD_LENGTH_RANGE
    return gensim_models.FastText(min_n=min_length, max_n=max_length, bucket=_SUBWORD_BUCKET_COUNT, **options)


def _fit_best_model(
    train_features: Any, extract_features: FeatureFunction, arguments: LinearArguments
) -> tuple[LinearModel, Summary]:
    return fit_linear_model(
        train_features,
        extract_features,
        arguments.train,
        arguments.labels,
        dev=arguments.dev,
        metric=arguments.metric,
        c_values=arguments.c_values,
    )


def _save_model(
    context: StageContext,
    arguments: LinearArguments,
    model: LinearModel,
    features: TfidfFeatures | WordVectors,
) -> None:
    model_directory = context.directory / MODEL_DIRECTORY
    write_metadata(
        model_directory, arguments.kind, arguments.text_columns, arguments.train.type, labels=arguments.labels
    )
    features.save(model_directory)
    model.save(model_directory)
