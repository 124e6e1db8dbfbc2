"""The `frozen` learner: a linear head on the features of a frozen transformer."""
