"""Vocabulary overlap between corpora (Gururangan et al. 2020, section 3.1).

The paper describes one measure and its script computes another, so both are provided.
"""

from collections.abc import Sequence

from lit_adapt.lexical.vocabulary import count_words, rank_content_words

_MAX_TOP_WORDS = 10_000
_MIN_DOCUMENT_FREQUENCY = 3

Matrix = list[list[float | None]]


def compute_top_word_overlap(samples: Sequence[Sequence[str]]) -> tuple[Matrix, int]:
    """Return the fraction of their N most frequent content words that each pair of `samples` shares, and N.

    N is 10,000, or the size of the smallest vocabulary.
    """
    ranked_words = [rank_content_words(count_words(sample)) for sample in samples]
    word_count = min(_MAX_TOP_WORDS, *map(len, ranked_words))
    word_sets = [set(words[:word_count]) for words in ranked_words]
    matrix = [
        [len(left & right) / word_count if word_count else None for right in word_sets] for left in word_sets
    ]
    return matrix, word_count


def compute_jaccard_overlap(samples: Sequence[Sequence[str]]) -> Matrix:
    """Return each pair of `samples`' Jaccard index, over content words that occur in at least three texts."""
    word_sets = []
    for sample in samples:
        counts = count_words(sample, once_per_text=True)
        word_sets.append(
            {word for word in rank_content_words(counts) if counts[word] >= _MIN_DOCUMENT_FREQUENCY}
        )
    return [
        [len(left & right) / len(left | right) if left | right else None for right in word_sets]
        for left in word_sets
    ]
