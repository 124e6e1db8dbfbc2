"""Data selection: ranks a domain corpus by similarity to the task, and adapts to the top-ranked texts."""
