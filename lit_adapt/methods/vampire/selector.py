"""Selection by cosine similarity of VAMPIRE embeddings (Gururangan et al. 2020, section 5.2)."""

from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.pool import Pool
from lit_adapt.methods.selection.ranking import Ranking
from lit_adapt.methods.selection.search import rank_by_cosine
from lit_adapt.methods.vampire.predictor import load_vampire
from lit_adapt.nn.batch import pack_sequences
from lit_adapt.nn.hardware import choose_hardware

# The paper's script uses its classifier's softmax logits directly as weights. Their softmax is `mean`.
_LAYER_WEIGHTS = {"mean": [0.5, 0.0, 0.5], "paper": [1.0, -20.0, 1.0]}
_TEXT_CHUNK_SIZE = 4096


def rank_by_vampire(
    queries: list[str], pool: Pool, depth: int, *, model: Path, embedding: str, trainer: TrainerConfig
) -> Ranking:
    """Rank the `depth` rows of `pool` nearest to each of `queries`, embedded by the autoencoder `model`.

    `embedding` is a key of `_LAYER_WEIGHTS`.
    """
    vampire, vocabulary, max_length = load_vampire(model)
    layer_weights = torch.tensor(_LAYER_WEIGHTS[embedding])

    def embed_texts(texts: Iterable[str]) -> Iterator[np.ndarray]:
        sequences = (word_ids[:max_length] for word_ids in vocabulary.encode(texts))
        for chunk in batched(sequences, _TEXT_CHUNK_SIZE):
            batch = pack_sequences(chunk)
            # Without the mask, all texts with no in-vocabulary word would share the bias as their embedding.
            has_words = torch.tensor(batch.lengths)[:, None] > 0
            yield (vampire.encode(batch).stack_layers() @ layer_weights * has_words).numpy()

    return rank_by_cosine(embed_texts, queries, pool, depth, choose_hardware(trainer).device)
