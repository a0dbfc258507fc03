#!/bin/bash
# One pytest suite as a job array. A task that Slurm requeues goes on where it was.
#
#   sbatch suite.sbatch RESULTS_FOLDER [PYTEST ARG...]
#SBATCH --array=0-2
#SBATCH --gpus=2
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append

# The number of shards is fixed here, and not taken from the array, so that
# `sbatch --array=1` repeats one shard of the same split.
accelshard pytest --shard "$SLURM_ARRAY_TASK_ID/3" --resume --results "$@"
