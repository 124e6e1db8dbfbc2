"""Self-training: teachers label unlabelled text, and a student trains on their predictions."""
