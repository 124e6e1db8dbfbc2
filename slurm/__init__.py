"""The job template. This directory is installed as `lit_adapt.slurm`."""
