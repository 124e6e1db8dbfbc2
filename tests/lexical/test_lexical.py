"""Words, vocabularies and overlap, compared with plain Python and scikit-learn."""

import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import CountVectorizer

from lit_adapt.lexical.overlap import compute_jaccard_overlap, compute_top_word_overlap
from lit_adapt.lexical.vocabulary import Vocabulary, count_words
from lit_adapt.lexical.words import find_words, hash_words, tokenize_words
from tests.support.factories import make_texts

TEXTS = st.lists(st.text("abcABé ,.-_12\n\0😀", max_size=30), max_size=8)


@given(TEXTS)
def test_words_equal_a_regular_expression_and_have_distinct_hashes(texts):
    expected = [re.findall(r"[^\W_]+", text.lower()) for text in texts]
    assert tokenize_words(texts) == expected
    all_words = [word for text in expected for word in text]
    assert find_words(texts).hashes.tolist() == hash_words(all_words).tolist()
    assert len(set(hash_words(all_words).tolist())) == len(set(all_words))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("股票上涨\uff0cA股", ["股", "股票", "票", "票上", "上", "上涨", "涨", "a", "股"]),
        ("영화가 좋다", ["영", "영화", "화", "화가", "가", "좋", "좋다", "다"]),
        ("हिन्दी भाषा", ["हिन्दी", "भाषा"]),
        ("\uff26\uff55ll Cafe\u0301", ["full", "café"]),
        ('A<br />b <a href="x.html">c</a> &quot;d #39;s', ["a", "b", "c", "d", "s"]),
        ("p<a and q>b; so", ["p", "a", "and", "q", "b", "so"]),
    ],
)
def test_tokenization_of_scripts_and_markup(text, words):
    assert tokenize_words([text]) == [words]


@given(TEXTS)
def test_counting_and_encoding_equal_plain_python(texts):
    expected = tokenize_words(texts)
    assert count_words(texts) == Counter(word for text in expected for word in text)
    assert count_words(texts, once_per_text=True) == Counter(word for text in expected for word in set(text))
    known_words = ["ab", "a", "1", "é"]
    expected_ids = [[known_words.index(word) for word in text if word in known_words] for text in expected]
    assert [word_ids.tolist() for word_ids in Vocabulary(known_words).encode(texts)] == expected_ids


def test_vocabulary_has_the_most_frequent_content_words():
    texts = ["The cells and the cells of p53 in vitro", "ok cells, vitro, zebra, apple"]
    assert Vocabulary.of(texts, 3).words == ["cells", "vitro", "apple"]


def test_overlap_equals_scikit_learns_vocabularies():
    first_texts = [text for text in make_texts(60, 0) if "orbit" not in text and "goal" not in text]
    second_texts = [text for text in make_texts(12, 1) if "bread" not in text]
    first_vocabulary, second_vocabulary = (
        set(CountVectorizer(stop_words="english", min_df=3).fit(texts).vocabulary_)
        for texts in (first_texts, second_texts)
    )
    assert (
        0
        < compute_jaccard_overlap([first_texts, second_texts])[0][1]
        == len(first_vocabulary & second_vocabulary) / len(first_vocabulary | second_vocabulary)
        < 1
    )
    samples = [["cat cat dog dog emu fox"], ["cat gnu the"]]
    assert compute_top_word_overlap(samples) == ([[1, 0.5], [0.5, 1]], 2)
