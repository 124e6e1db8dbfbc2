"""Word-level text statistics that need no neural model: tokenization, counts, n-gram models and overlap."""
