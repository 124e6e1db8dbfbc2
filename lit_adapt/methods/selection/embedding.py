"""Selection by cosine similarity of a transformer's mean-pooled last layer."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.corpus import batch_by_characters
from lit_adapt.datasets.pool import Pool
from lit_adapt.methods.selection.ranking import Ranking
from lit_adapt.methods.selection.search import rank_by_cosine
from lit_adapt.nn.encoding import encode_examples
from lit_adapt.nn.forward import compute_mean_states
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.inference import prepare_for_inference, run_inference
from lit_adapt.nn.pretrained import load_encoder, load_tokenizer, resolve_max_length
from lit_adapt.pipeline.stage import StageArguments

_CHARACTER_CHUNK_SIZE = 2**18


def check_encoder(model_directory: Path, arguments: StageArguments) -> None:
    """Raise a `UserError` unless `model_directory` has an encoder and a tokenizer that load."""
    load_encoder(model_directory)
    load_tokenizer(model_directory)


def rank_by_embedding(
    queries: list[str], pool: Pool, depth: int, *, model: Path, trainer: TrainerConfig
) -> Ranking:
    """Rank the `depth` rows of `pool` nearest to each of `queries`, embedded by the encoder `model`."""
    hardware = choose_hardware(trainer)
    tokenizer = load_tokenizer(model)
    encoder = prepare_for_inference(load_encoder(model), hardware)
    max_length = min(resolve_max_length(model, None), tokenizer.model_max_length)

    def embed_texts(texts: Iterable[str]) -> Iterator[np.ndarray]:
        for chunk in batch_by_characters(texts, _CHARACTER_CHUNK_SIZE):
            encoded = encode_examples(tokenizer, [(text,) for text in chunk], max_length)
            yield run_inference(lambda batch: compute_mean_states(encoder, batch), encoded, hardware).numpy()

    return rank_by_cosine(embed_texts, queries, pool, depth, hardware.device)
