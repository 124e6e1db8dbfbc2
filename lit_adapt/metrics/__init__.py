"""Metrics as functions of per-example statistics."""
