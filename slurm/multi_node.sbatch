#!/usr/bin/env bash
# A large adaptation on two nodes with 4 GPUs each. From the project's directory:
#
#   sbatch slurm/multi_node.sbatch domain.files=corpus.txt steps.dapt.batch_size=2048
#
# Every training stage uses all eight GPUs with DDP, which is wasted on fine-tuning. Run the comparison
# afterwards with single_node.sbatch or `lit-adapt submit`, which find the adapted model in the cache.
# Five minutes before the time limit it writes a checkpoint and requeues itself.
#SBATCH --job-name=lit-adapt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# No srun: lit-adapt starts each stage's ranks with it. With exec, the signal reaches lit-adapt.
exec .venv/bin/lit-adapt train "$@" \
    trainer.devices="$SLURM_NTASKS_PER_NODE" trainer.num_nodes="$SLURM_JOB_NUM_NODES"
