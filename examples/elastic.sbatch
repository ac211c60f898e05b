#!/bin/bash
# Runs elastic.py under Slurm: `sbatch examples/elastic.sbatch`, from a checkout on a shared disk.
# This script has not been run on a cluster. Its options follow Slurm's manual pages.
#
# torchrun restarts the workers when one dies. If a whole node fails, Slurm requeues the job.
# Either way it resumes from the checkpoint, since a requeued job keeps its id.

#SBATCH --job-name=accl-elastic
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
each_node=(srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1)
torchrun=(
  torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu
  --rdzv-backend=c10d --rdzv-endpoint="${nodes[0]}:29400"
)
attempt=$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}

# Stops here if a node is slow or set up differently.
"${each_node[@]}" "${torchrun[@]}" --rdzv-id="doctor.$attempt" -m accl doctor

"${each_node[@]}" "${torchrun[@]}" --rdzv-id="$attempt" --max-restarts=3 \
  examples/elastic.py --device cuda --checkpoint "checkpoints/$SLURM_JOB_ID/model.pt"
