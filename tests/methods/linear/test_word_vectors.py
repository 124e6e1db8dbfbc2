"""Static word vectors and the `word2vec` learner."""

from pathlib import Path

import numpy as np
import pytest

import lit_adapt
from lit_adapt.formats.vectors import read_vectors
from lit_adapt.methods.linear.word_vectors import WordVectors
from tests.support.factories import (
    FUNCTION_WORDS,
    TOPIC_WORDS,
    make_texts,
)

GENSIM_SKIP_REASON = "word2vec needs gensim; run `make install-gensim`"


@pytest.mark.parametrize("method", ["skipgram", "cbow", "fasttext"])
def test_word_vectors_learn_the_task_and_load_without_pickles(base_overrides, method):
    pytest.importorskip("gensim.models", reason=GENSIM_SKIP_REASON)
    settings = f"steps.word2vec={{method: {method}, epochs: 30, dimensions: 16}}"
    arm = lit_adapt.train(None, [*base_overrides, "arms=[word2vec]", settings])["arms"]["word2vec"]
    assert arm["mean"] > 0.85
    assert {path.suffix for path in Path(arm["model"]).iterdir()} == {".json", ".md", ".npz"}
    unseen_probabilities, empty_probabilities = lit_adapt.load(arm["model"]).predict_proba(["cheeses", ""])
    assert np.allclose(unseen_probabilities, empty_probabilities) == (method != "fasttext")


def test_mean_vectors_equal_gensims_with_subwords_for_unseen_words():
    vectors = (
        pytest.importorskip("gensim.models", reason=GENSIM_SKIP_REASON)
        .FastText([text.split() for text in make_texts(50, 0)], vector_size=8, bucket=500, min_count=1)
        .wv
    )
    word_vectors = WordVectors(vectors.index_to_key, vectors.vectors, vectors.vectors_ngrams)
    expected = np.hstack(
        [
            vectors.get_mean_vector(text, pre_normalize=False, ignore_missing=False)
            for text in (["the", "moons", "the"], ["soup"])
        ]
    )
    assert word_vectors.embed_examples([("The moons, the", "soup")])[0] == pytest.approx(expected, abs=1e-6)


def test_glove_file_is_used_and_an_edit_invalidates_the_cache(base_overrides):
    lines = [
        f"{word.title()} {' '.join(str(int(topic == other_topic)) for other_topic in TOPIC_WORDS)}"
        for topic in TOPIC_WORDS
        for word in TOPIC_WORDS[topic]
    ]
    settings = [*base_overrides, "arms=[word2vec]", "steps.word2vec.vectors=glove.txt"]
    Path("glove.txt").write_text("\n".join(lines))
    assert lit_adapt.train(None, settings)["arms"]["word2vec"]["mean"] == 1
    Path("glove.txt").write_text("\n".join(f"{word} 1 2 3" for word in FUNCTION_WORDS))
    assert lit_adapt.train(None, settings)["arms"]["word2vec"]["mean"] < 0.5


def test_vector_file_accepts_a_header_and_words_with_spaces_but_no_short_row(tmp_path):
    (path := tmp_path / "a.vec").write_bytes("\ufeff3 2\r\nThe 1 2 \r\nthe 3 4\r\n. . . 5 6\r\n".encode())
    words, vectors = read_vectors(path)
    assert (words, vectors.tolist()) == (["the", ". . ."], [[1, 2], [5, 6]])
    path.write_text("a 1 2\nb 3\n")
    with pytest.raises(lit_adapt.UserError, match="line 2: not a word and 2 numbers"):
        read_vectors(path)
