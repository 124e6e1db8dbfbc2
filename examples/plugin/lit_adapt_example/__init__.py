"""An example plugin for lit-adapt."""
