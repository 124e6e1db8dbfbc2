"""Exported models at inference time: their base classes, loading, calibration and evaluation."""
