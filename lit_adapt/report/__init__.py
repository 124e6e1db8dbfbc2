"""Statistical comparison of arms, and the reports that are rendered from typed results."""
