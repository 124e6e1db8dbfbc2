"""The multi-label, regression and generation metrics, against reference libraries."""

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats
from sklearn import metrics

from lit_adapt.metrics.generation import compute_text_statistics
from lit_adapt.metrics.scores import METRICS, compute_label_statistics
from tests.support.factories import make_texts


@given(st.integers(0, 999))
def test_multilabel_and_regression_metrics_equal_the_libraries(seed):
    rng = np.random.default_rng(seed)
    (gold, predicted) = rng.random((2, 12, 3)) < 0.4
    weights = rng.integers(1, 4, 12)
    gold[0] = True
    expected = {
        f"{average}_f1": metrics.f1_score(gold, predicted, average=average, sample_weight=weights)
        for average in ("macro", "micro")
    }
    expected["accuracy"] = metrics.accuracy_score(gold, predicted, sample_weight=weights)
    statistics = compute_label_statistics(gold, predicted)
    assert {
        name: metric(statistics, weights) for name, metric in METRICS["multilabel"].items()
    } == pytest.approx(expected)

    statistics = rng.normal(size=(12, 2))
    gold, predicted = statistics.repeat(weights, axis=0).T
    errors = gold - predicted
    expected = [stats.pearsonr(gold, predicted)[0], stats.spearmanr(gold, predicted)[0]]
    expected += [1 - (errors**2).mean() / gold.var(), abs(errors).mean(), (errors**2).mean() ** 0.5]
    assert [metric(statistics, weights) for metric in METRICS["regression"].values()] == pytest.approx(
        expected
    )


def test_rouge_and_bleu_equal_the_reference_scorers():
    first_references = make_texts(30, 1)
    second_references = make_texts(30, 2)
    predictions = [
        f"{head[:20].title()}, {tail[-20:]}."
        for head, tail in zip(first_references, second_references, strict=True)
    ]
    predictions[:2] = "", first_references[1]
    references = list(zip(first_references, second_references, strict=True))
    statistics = compute_text_statistics(references, predictions)
    names = ["rouge1", "rouge2", "rougeL"]
    scores = list(map(RougeScorer(names).score_multi, references, predictions))
    expected = {name: np.mean([entry[name].fmeasure for entry in scores]) for name in names}
    expected |= {
        "exact_match": 1 / 30,
        "bleu": sacrebleu.corpus_bleu(predictions, [first_references, second_references]).score / 100,
    }
    assert {name: metric(statistics) for name, metric in METRICS["seq2seq"].items()} == pytest.approx(
        expected
    )


def test_rouge_and_bleu_read_other_scripts_and_tags():
    assert METRICS["seq2seq"]["bleu"](
        compute_text_statistics([["ありがとう"]], ["ありがとう"])
    ) == pytest.approx(1)
    assert compute_text_statistics([["x <name>"]], ["x <date>"])[0, 0] == 0.5
    statistics = compute_text_statistics([["Кот спит дома"], ["今天天气好"]], ["кот спит", "今天好"])
    assert statistics[:, 0].tolist() == pytest.approx([0.8, 0.75])
