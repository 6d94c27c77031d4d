#!/bin/bash
# A job that continues itself until the run is done:  sbatch examples/slurm_requeue.sh [finetune options]
#SBATCH --job-name=finetune
#SBATCH --time=04:00:00
#SBATCH --gpus=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# The same line starts the run and continues it. Later options replace earlier ones.
finetune train --model sentence-transformers/all-MiniLM-L6-v2 --train examples/data/tickets.csv \
    --output "runs/job-$SLURM_JOB_ID" --resume --time-limit 3h50m "$@" &
training=$!

# Slurm signals this shell. A signal also ends `wait` early, so wait until the training has really gone.
trap 'kill -USR1 "$training"' USR1 TERM
while true; do
    wait "$training"
    status=$?
    kill -0 "$training" 2>/dev/null || break
done

if [ "$status" -eq 75 ]; then  # paused, with a checkpoint
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
