#!/bin/bash
# sbatch recipes/slurm.sbatch config.yaml --out /shared/runs/big
#
# Five minutes before the time limit, the run saves and the job goes back into the queue. A job
# that is preempted, or loses a node, is requeued by Slurm itself. Either way, the same command
# then resumes. The run folder must be on a file system that all nodes share.
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240  # seconds that torchrun leaves the ranks to save

out_of_time=
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1  # signals the step, not this script

srun --kill-on-bad-exit=0 torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=gpu \
    --rdzv-backend=c10d --rdzv-endpoint="$head:29500" --rdzv-id="$SLURM_JOB_ID" \
    -m modelyard train "$@" &
wait $!
status=$?

if [ -n "$out_of_time" ]; then
    wait  # the first wait ended with the signal; this one lasts until the run has saved
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
