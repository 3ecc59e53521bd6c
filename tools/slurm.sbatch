#!/bin/bash
# sbatch tools/slurm.sbatch python recipes/geonames.py --out /shared/runs/geonames --cache /shared/cache
#
# One process a GPU. The job takes what nodes it can get, and a requeued job resumes on them.
#SBATCH --job-name=hypdist
#SBATCH --nodes=1-4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the limit, the processes get SIGTERM, save, and exit with 143.
#SBATCH --signal=TERM@300

trap : TERM  # The shell must outlive the save.
srun "$@" --cluster slurm
status=$?

# Above 128 a signal ended it: the warning above, or a dead peer. Bad input (2) and divergence (1) would repeat.
if ((status > 128 && ${SLURM_RESTART_COUNT:-0} < 50)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
