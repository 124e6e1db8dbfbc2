"""Prompt-based learners: `zero_shot`, and PET and iPET (Schick and Schütze 2021)."""
