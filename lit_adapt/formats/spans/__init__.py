"""Readers of entity, question and relation files. `files` is the entry point, and `records` the types."""
