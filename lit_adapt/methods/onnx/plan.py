"""Registers the predictors of ONNX exports. There is no step: `lit-adapt export` creates these models."""

from lit_adapt.registry import Method

ONNX_KINDS = {"transformer": "onnx_classifier", "tagger": "onnx_tagger"}
"""For each kind of predictor that can be exported, the kind of its export."""

METHOD = Method(
    predictors={
        "onnx_classifier": "lit_adapt.methods.onnx.predictor:OnnxClassifierPredictor",
        "onnx_tagger": "lit_adapt.methods.onnx.predictor:OnnxTaggerPredictor",
    }
)
