"""Executes a plan's stages locally or as SLURM jobs, and writes the run directory."""
