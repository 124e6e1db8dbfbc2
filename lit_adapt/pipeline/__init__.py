"""Plans a comparison as a graph of stages, and stores their results. Nothing here imports torch."""
