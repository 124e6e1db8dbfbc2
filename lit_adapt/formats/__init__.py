"""Readers and writers of file formats. Nothing here knows about tasks, settings or models."""
