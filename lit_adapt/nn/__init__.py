"""Forward passes, attention, heads and losses for transformers models. Nothing here imports Lightning."""
