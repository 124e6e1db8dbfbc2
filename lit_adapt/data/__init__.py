"""Token stores, tokenization, masking and the base DataModule."""
