"""Metric logging: to the stage directory, Weights & Biases, TensorBoard or CSV files."""
