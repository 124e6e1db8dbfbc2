"""Entity recognition and extractive question answering: taggers, readers, and transfer between tasks."""
