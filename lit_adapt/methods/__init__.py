"""One package per method: its settings and plan (no torch), stages, modules and predictor."""
