"""Faster implementations of single operations, each equal to the plain torch one up to rounding."""
