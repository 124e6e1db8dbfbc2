"""Crash-safe writes to output directories: file locks, manifests, transactions and moved paths."""
