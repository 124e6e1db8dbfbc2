"""Submits a plan's stages as SLURM jobs."""
