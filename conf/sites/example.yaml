# A cluster's settings. Copy this file, edit it, and pass site=FILE.
slurm:
  partition: gpu
  cpu_partition: cpu
  account: my-group
  time: 04:00:00
  memory: 64G
  setup:
    - module load cuda
trainer:
  devices: 4  # GPUs per node
