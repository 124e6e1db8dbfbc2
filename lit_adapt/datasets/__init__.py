"""Tasks, splits and corpora: what the rows of the input files mean, and their decontamination."""
