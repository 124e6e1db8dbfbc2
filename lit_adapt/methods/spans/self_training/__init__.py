"""Self-training for entities and answers, on soft labels per token."""
