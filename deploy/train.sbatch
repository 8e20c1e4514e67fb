#!/bin/bash
# One process for each GPU. The arguments are those of `trainer train`:
#   sbatch --nodes=8 deploy/train.sbatch llama_8b mesh.mdl=4 --workdir /shared/runs/llama
# Every node must see the workdir and the data. Submitting it again resumes the run.
#
#SBATCH --job-name=trainer
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
# SIGTERM makes the run save and stop. Five minutes leaves a large checkpoint time to finish.
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

exec srun --kill-on-bad-exit "${PYTHON:-python}" -m trainer train "$@" --cluster slurm
