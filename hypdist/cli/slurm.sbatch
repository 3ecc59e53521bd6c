#!/bin/bash
# sbatch tools/slurm.sbatch python recipes/geonames.py --out /shared/runs/geonames --cache /shared/cache
#
# Runs any command, such as a recipe, with one process for each GPU. For `hypdist train`,
# `hypdist launch slurm` writes a script like this one.
# The job takes what nodes it can get, and a requeued job resumes on them.
#SBATCH --job-name=hypdist
#SBATCH --nodes=1-4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=4:00:00
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
#SBATCH --requeue

# Before the time limit this shell gets USR1. The tasks then get TERM, save, and exit with 143.
trap 'requeue=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap : TERM  # From scancel or a preemption. The shell must outlive the save.
requeue=
srun --wait=60 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$@" --cluster slurm &
tasks=$!
# A trapped signal ends a wait early, so wait again for as long as srun is alive.
while wait $tasks; status=$?; kill -0 $tasks 2>/dev/null; do :; done
((status > 128)) && { wait $tasks; status=$?; }  # A trap may have cut the last wait short.

# Requeue, up to 50 times, if a signal ended the tasks (status > 128) because of the time limit, a preemption
# or a dead node. A cancelled job is not RUNNING, and one that failed by itself would only fail again.
read -r state preempted < <(squeue --noheader --job="$SLURM_JOB_ID" --Format=State,PreemptTime)
if ((status > 128 && ${SLURM_RESTART_COUNT:-0} < 50)) && [[ $state == RUNNING ]]; then
    # If a trivial command cannot run on every node, one of them is dead.
    every_node=(--overlap --nodes="$SLURM_NNODES" --ntasks="$SLURM_NNODES" --ntasks-per-node=1)
    if [[ $requeue || $preempted == [0-9]* ]] || ! timeout 60 srun "${every_node[@]}" true; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
