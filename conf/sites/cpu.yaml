# The cluster's default partition, with no GPUs.
trainer:
  accelerator: cpu
