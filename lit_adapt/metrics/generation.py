"""Per-example statistics of generated texts: ROUGE from torchmetrics, and BLEU's counts from sacreBLEU."""

import re
from collections.abc import Sequence

import numpy as np
from sacrebleu import BLEU
from torchmetrics.functional.text.rouge import rouge_score

from lit_adapt.lexical.words import is_unspaced, tokenize_words
from lit_adapt.metrics.scores import TEXT_MEAN_METRICS

_UNSPACED = re.compile("([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3001-\u9fff\uff01-\uff65])")
# A tag is part of a target, and `tokenize_words` would drop it.
_MARKUP_TO_SPACES = str.maketrans("<>;", "   ")


def compute_text_statistics(references: Sequence[Sequence[str]], predictions: Sequence[str]) -> np.ndarray:
    """Return a row of statistics for each of `predictions`. ROUGE is the maximum over its `references`."""
    bleu = BLEU(effective_order=True)
    rows = []
    for row_references, prediction in zip(references, predictions, strict=True):
        candidate, *tokenized_references = map(
            _join_rouge_tokens,
            tokenize_words([text.translate(_MARKUP_TO_SPACES) for text in (prediction, *row_references)]),
        )
        # The default normalizer of torchmetrics would drop every letter that is not ASCII.
        scores_by_reference = [
            rouge_score(candidate, reference, normalizer=str, rouge_keys=TEXT_MEAN_METRICS[:3])
            for reference in tokenized_references
        ]
        rouge = [
            max(float(scores[f"{name}_fmeasure"]) for scores in scores_by_reference)
            for name in TEXT_MEAN_METRICS[:3]
        ]
        is_exact = prediction.split() in [reference.split() for reference in row_references]
        spaced_texts = [_UNSPACED.sub(r" \1 ", text) for text in (prediction, *row_references)]
        bleu_statistics = bleu.sentence_score(spaced_texts[0], spaced_texts[1:])
        rows.append(
            [
                *rouge,
                is_exact,
                bleu_statistics.sys_len,
                bleu_statistics.ref_len,
                *bleu_statistics.counts,
                *bleu_statistics.totals,
            ]
        )
    return np.array(rows, float)


def _join_rouge_tokens(words: list[str]) -> str:
    """Join `words` with spaces. In a script without spaces, keep the characters and drop the bigrams."""
    return " ".join(word for word in words if len(word) == 1 or not is_unspaced(word))
