"""Export of classifiers, regressors and taggers to ONNX, and prediction with ONNX Runtime."""
