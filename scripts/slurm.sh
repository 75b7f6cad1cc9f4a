#!/usr/bin/env bash
# Run a recipe under Slurm, and go on after a preemption, a lost node or the time limit:
#
#   drafthead run RECIPE stages=fetch                      # on the login node, if the others have no network
#   sbatch --nodes 4 --time 4:00:00 scripts/slurm.sh RECIPE [key=value ...]
#
# Submit it from an environment that has drafthead. The output folder and HF_HOME must be shared by all nodes.
# The ranks also talk over gloo. If they cannot connect, name the network between the nodes before you submit:
#
#   export GLOO_SOCKET_IFNAME=eth0
#
#SBATCH --job-name drafthead
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
#SBATCH --exclusive
#SBATCH --mem 0
#SBATCH --requeue
#SBATCH --open-mode append
#SBATCH --signal B:USR1@300
set -euo pipefail
: "${1:?Usage: sbatch scripts/slurm.sh RECIPE [key=value ...]}"

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${MASTER_ADDR:-${nodes%%$'\n'*}} MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
gpus=${SLURM_GPUS_PER_NODE##*:}
export WORLD_SIZE=$((SLURM_NNODES * gpus)) LOCAL_WORLD_SIZE=$gpus

# Slurm starts the ranks itself. A launcher in between would kill them 30 seconds into their last checkpoint.
# With data.engine, a node's first rank starts its engines, which need all cores, and the ranks whose GPUs serve end early.
srun --ntasks "$WORLD_SIZE" --ntasks-per-node "$gpus" --kill-on-bad-exit --cpu-bind=none --wait=0 \
    bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python -m drafthead run "$@"' drafthead "$@" &
step=$!

# Five minutes before the limit, ask the ranks for a checkpoint. On a preemption Slurm does both things itself.
out_of_time() {
    scancel --signal TERM "$SLURM_JOB_ID"
    wait "$step" || scontrol requeue "$SLURM_JOB_ID"
    exit
}
trap out_of_time USR1
wait "$step" && exit || status=$?

# The ranks may notice a lost node before Slurm does, so a failure gets three more tries. Refused input (2) gets none.
failures=slurm-$SLURM_JOB_ID.failures
echo "$status" >> "$failures"
if [ "$status" != 2 ] && [ "$(wc -l < "$failures")" -le 3 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
