"""Multiple choice: one sequence per option, and a softmax over each question's options."""
