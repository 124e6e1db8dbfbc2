"""The terminal summary and the model card of an ONNX export."""

from typing import Any

from lit_adapt.predictors.layout import PredictorMetadata
from lit_adapt.report.formatting import Table
from lit_adapt.report.render import print_lines, print_table, render_markdown_table

_MODEL_CARD = """\
---
tags:
- lit-adapt
- onnx
---

# ONNX export

A {task_type} model with {precision} weights, exported by lit-adapt.

## Usage

From this directory:

```python
import lit_adapt

model = lit_adapt.load(".")
print(model.predict([{example}]))
```

With only `onnxruntime` and a tokenizer:

```python
import onnxruntime
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
session = onnxruntime.InferenceSession("model.onnx")
inputs = tokenizer({tokenizer_arguments}, padding=True, truncation=True, return_tensors="np")
(logits,) = session.run(None, dict(inputs))
```

{output_description}

{table}

{agreement}
"""
_OUTPUT_DESCRIPTIONS = {
    "classification": "The softmax of `logits` is the probability of each of `id2label` in `config.json`.",
    "multilabel": "A label of `id2label` in `config.json` applies if its logit is above 0.",
    "regression": "`logits[:, 0]` is the predicted value.",
    "ner": "`logits` scores the tags of `id2label` in `config.json` at each token. Only the first token of a "
    "word is trained. `lit_adapt.load` also applies the word segmentation and the windows of training.",
}


def print_export(results: dict[str, Any]) -> None:
    """Print `results`, which `lit_adapt.export` returned."""
    print_table(_build_comparison_table(results))
    print_lines(
        [f"{_format_agreement(results)} The texts are from {results['source']}.", f"Wrote {results['out']}"]
    )


def render_onnx_model_card(metadata: PredictorMetadata, results: dict[str, Any]) -> str:
    """Return the README of an export with `metadata` and `results`. It has no user text, label or path."""
    is_pair = len(metadata["text"] or ()) > 1
    return _MODEL_CARD.format(
        task_type=metadata["type"],
        precision="int8" if results["quantized"] else "float32",
        example='("A first text.", "A second text.")' if is_pair else '"A text."',
        tokenizer_arguments='["A first text."], ["A second text."]' if is_pair else '["A text."]',
        output_description=_OUTPUT_DESCRIPTIONS[metadata["type"]],
        table=render_markdown_table(_build_comparison_table(results)),
        agreement=_format_agreement(results),
    )


def _build_comparison_table(results: dict[str, Any]) -> Table:
    measurements_by_model = {
        "original, float32": results["original"],
        f"ONNX, {'int8' if results['quantized'] else 'float32'}": results["onnx"],
    }
    rows = [
        [
            name,
            f"{measurements['megabytes']:,.1f}",
            f"{measurements['latency_ms']:,.1f}",
            f"{measurements['rows_per_second']:,.0f}",
        ]
        for name, measurements in measurements_by_model.items()
    ]
    return Table("Size, and speed on the exporting CPU", ["model", "MB", "ms for one text", "rows/s"], rows)


def _format_agreement(results: dict[str, Any]) -> str:
    sentence = f"It agrees with the original on {results['agreement']:.1%} of {results['rows']:,} texts"
    if results["max_difference"] is None:
        return f"{sentence}."
    return f"{sentence}, and no output differs by more than {results['max_difference']:.2g}."
