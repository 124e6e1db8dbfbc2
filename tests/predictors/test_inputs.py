"""The inputs that a predictor accepts."""

import unicodedata
from pathlib import Path

import numpy as np
import pyarrow
import pytest

import lit_adapt
from tests.support.factories import write_jsonl


def test_prediction_normalizes_text_and_selects_table_columns(base_overrides):
    pandas = pytest.importorskip("pandas")
    texts = ["재미 최고", "지루 최악"] * 3
    labels = ["좋음", "나쁨"] * 3
    decomposed = [unicodedata.normalize("NFD", text) for text in texts]
    rows = [{"id": 1, "text": text, "label": label} for text, label in zip(decomposed, labels, strict=True)]
    path = write_jsonl(Path("korean.jsonl"), rows)
    settings = [*base_overrides, "arms=[tfidf]", f"task.train={path}", f"task.dev={path}", "task.test=null"]
    predictor = lit_adapt.load(lit_adapt.train(None, settings)["arms"]["tfidf"]["model"])
    assert np.array_equal(predictor.predict_proba(texts), predictor.predict_proba(decomposed))
    table = pandas.DataFrame(rows)
    mappings = {"text": texts}, table.rename(index=str).to_dict()
    for inputs in (texts, table, table["text"], rows, *mappings, pyarrow.Table.from_pylist(rows)):
        assert predictor.predict(inputs) == labels
    with pytest.raises(lit_adapt.UserError, match="no column 'text'"):
        predictor.predict(table[["id", "label"]])
    with pytest.raises(lit_adapt.UserError, match="not one row"):
        predictor.predict(rows[0])
