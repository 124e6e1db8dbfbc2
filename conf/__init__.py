"""Recipes. This directory is installed as `lit_adapt.conf`."""
