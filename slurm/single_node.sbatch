#!/usr/bin/env bash
# A whole comparison in one job with 4 GPUs. Small stages run concurrently on them, and a large stage
# uses all four with DDP. From the project's directory:
#
#   sbatch slurm/single_node.sbatch task.train=train.csv domain.files=corpus.txt 'arms=[base,dapt]'
#
# Five minutes before the time limit it writes checkpoints and requeues itself.
#SBATCH --job-name=lit-adapt
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# No srun: lit-adapt starts its own workers and ranks. With exec, the signal reaches lit-adapt.
exec .venv/bin/lit-adapt train "$@" trainer.devices="$SLURM_NTASKS_PER_NODE"
