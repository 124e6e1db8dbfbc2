"""Per-example statistics of predicted spans against gold spans, in the text's character offsets."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from lit_adapt.formats.spans.records import Span, find_nested_spans

_PUNCTUATION = str.maketrans("", "", string.punctuation)
# Kana and Han characters. SQuAD's whitespace tokenization would make one token of a whole sentence.
_UNSPACED = re.compile("([\u3005-\u9fff])")

SpansByRow = Sequence[Sequence[Span]]


def compute_entity_statistics(gold: SpansByRow, predicted: SpansByRow, types: Sequence[str]) -> np.ndarray:
    """Return (rows, 2 + 3 * types) counts for the `gold` and `predicted` entities of each row.

    The columns are the nested gold entities and those of them that were predicted, and then the correct,
    the gold and the predicted entities of each of `types`.
    """
    type_indices = {label: index for index, label in enumerate(types)}
    counts = np.zeros((len(gold), 3, len(types)), np.int32)
    nested_counts = np.zeros((len(gold), 2), np.int32)
    for row_index, (gold_spans, predicted_spans) in enumerate(zip(gold, predicted, strict=True)):
        gold_entities = {span[:3] for span in gold_spans}
        predicted_entities = {span[:3] for span in predicted_spans}
        for count_index, spans in enumerate(
            (gold_entities & predicted_entities, gold_entities, predicted_entities)
        ):
            for *_, label in spans:
                counts[row_index, count_index, type_indices[label]] += 1
        nested_entities = {span[:3] for span in find_nested_spans(gold_spans)}
        nested_counts[row_index] = len(nested_entities), len(nested_entities & predicted_entities)
    return np.hstack([nested_counts, counts.reshape(len(gold), -1)])


def _tokenize_answer(answer: str) -> list[str]:
    """Return the tokens of `answer` without case, ASCII punctuation and English articles, as SQuAD does."""
    answer = unicodedata.normalize("NFC", answer).lower().translate(_PUNCTUATION)
    answer = re.sub(r"\b(a|an|the)\b", " ", answer)
    return _UNSPACED.sub(r" \1 ", answer).split()


def score_answer(references: Sequence[str], prediction: str) -> tuple[float, float]:
    """Return the token F1 and the exact match of `prediction`, each the maximum over `references`.

    With no reference, only an empty prediction is correct.
    """
    tokens = _tokenize_answer(prediction)
    reference_tokens = list(filter(None, map(_tokenize_answer, references))) or [[]]
    f1 = max(
        2 * (Counter(tokens) & Counter(reference)).total() / len(tokens + reference)
        if tokens and reference
        else tokens == reference
        for reference in reference_tokens
    )
    return float(f1), float(tokens in reference_tokens)


def compute_answer_statistics(gold: SpansByRow, predicted: SpansByRow) -> np.ndarray:
    """Return (rows, 2): `score_answer` of each row's first `predicted` span against its `gold` spans."""
    return np.array(
        [
            score_answer([span.label for span in references], spans[0].label if spans else "")
            for references, spans in zip(gold, predicted, strict=True)
        ]
    )


def compute_span_statistics(task_type: str, gold: SpansByRow, predicted: SpansByRow) -> np.ndarray:
    """Return the statistics of `task_type`. Entities are counted for the types in `gold` or `predicted`."""
    if task_type == "qa":
        return compute_answer_statistics(gold, predicted)
    types = sorted({span.label for spans in (*gold, *predicted) for span in spans})
    return compute_entity_statistics(gold, predicted, types)
