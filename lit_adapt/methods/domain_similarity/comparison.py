"""Measures the similarity of corpora to each other, and to the pretraining text of models."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lit_adapt.config.domains import DomainsConfig
from lit_adapt.datasets.corpus import read_texts
from lit_adapt.datasets.fingerprints import compute_fingerprint, sample_bottom_k
from lit_adapt.errors import UserError
from lit_adapt.formats.downloads import resolve_local_path
from lit_adapt.formats.files import expand_patterns, write_json
from lit_adapt.formats.writing import check_output
from lit_adapt.lexical.ngrams import compute_cross_entropies
from lit_adapt.lexical.overlap import compute_jaccard_overlap, compute_top_word_overlap
from lit_adapt.lexical.vocabulary import count_words, rank_content_words
from lit_adapt.methods.domain_similarity.report import DomainResults, draw_heat_maps
from lit_adapt.pipeline.file_cache import FileCache
from lit_adapt.pipeline.graph import resolve_directory
from lit_adapt.pipeline.models import PretrainedModel, find_model
from lit_adapt.progress import create_progress_bar
from lit_adapt.storage.transaction import open_transaction

logger = logging.getLogger(__name__)

_RESULTS_FORMAT = 1
_RESULTS_FILE = "domains.json"
_OUTPUT_FILES = (_RESULTS_FILE, "overlap.svg", "jaccard.svg", "ngram.svg", "loss.svg")
_WORD_CHECK_SAMPLE_SIZE = 1000
_MAX_TEXT_LENGTH = 5_000  # in characters; it bounds a sample's memory


def compare_domains(settings: DomainsConfig, corpora: dict[str, list[str]]) -> DomainResults:
    """Compare `corpora`, which maps names to file patterns, and write the results to `settings.run_dir`."""
    output_directory = resolve_directory(settings.run_dir, "run_dir")
    cache_dir = resolve_directory(settings.cache_dir, "cache_dir")
    paths_by_corpus = {
        name: expand_patterns(
            [resolve_local_path(pattern, cache_dir, refresh=True) for pattern in patterns], name
        )
        for name, patterns in corpora.items()
    }
    results_path = output_directory / _RESULTS_FILE
    check_output(results_path, [path for paths in paths_by_corpus.values() for path in paths])
    file_cache = FileCache(cache_dir)
    models = {name: find_model(name, file_cache, download=True) for name in settings.model}
    samples = [_sample_texts(name, paths, settings) for name, paths in paths_by_corpus.items()]
    overlap, top_word_count = compute_top_word_overlap(samples)
    results: DomainResults = {
        "format": _RESULTS_FORMAT,
        "corpora": list(corpora),
        "texts": list(map(len, samples)),
        "top_words": top_word_count,
        "overlap": overlap,
        "jaccard": compute_jaccard_overlap(samples),
        "ngram": compute_cross_entropies(samples),
        "models": list(models),
        "loss": [_compute_losses(name, model, samples, settings) for name, model in models.items()],
        "run_dir": str(output_directory),
    }
    with open_transaction(output_directory) as transaction:
        if not transaction.is_tracked(_RESULTS_FILE) and results_path.is_file():
            transaction.track_files(_OUTPUT_FILES)
        write_json(transaction.staging_directory / _RESULTS_FILE, results)
        draw_heat_maps(results, transaction.staging_directory)
        transaction.commit(_OUTPUT_FILES)
    return results


def _compute_losses(
    name: str, model: PretrainedModel, samples: list[list[str]], settings: DomainsConfig
) -> list[float | None]:
    """Return the language-model loss of `model`, which the user calls `name`, on each of `samples`."""
    from lit_adapt.methods.pretraining.evaluation import compute_language_model_losses  # imports torch

    logger.info("Measuring %s.", name)
    model_directory = model.fetch_path()
    trainer = replace(settings.trainer, devices=1, num_nodes=1)
    try:
        return compute_language_model_losses(model_directory, samples, settings.loss_tokens, trainer)
    except UserError as error:
        raise UserError(str(error).replace(str(model_directory), name)) from error


def _sample_texts(name: str, paths: list[Path], settings: DomainsConfig) -> list[str]:
    """Return a uniform sample of the distinct texts in `paths`, ordered by their hashes."""

    def iterate_hashed_texts() -> Iterator[tuple[int, str]]:
        with create_progress_bar(f"read {name}", None, "texts", delay=2) as progress_bar:
            for path in paths:
                for text in read_texts(path, settings.text, "text="):
                    yield compute_fingerprint(text), text[:_MAX_TEXT_LENGTH]
                    progress_bar.update()

    sample = sample_bottom_k(iterate_hashed_texts(), settings.sample_texts)
    file_names = ", ".join(map(str, paths))
    if not sample:
        raise UserError(f"{name}: {file_names} is empty. Give files that hold text.")
    if not rank_content_words(count_words(sample[:_WORD_CHECK_SAMPLE_SIZE])):
        raise UserError(f"{name}: {file_names} has no words to compare. Check the files.")
    return sample
