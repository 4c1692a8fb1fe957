#!/usr/bin/env bash
#SBATCH --job-name=halfbyte
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --exclusive
#SBATCH --signal=TERM@600
#
# usage: sbatch examples/slurm.sh RUN.toml [key=value ...]
#
# The first TRAINER_NODES nodes train, with a rank on each GPU. Each other node is one rollout server; if there is none,
# the trainer samples. Ten minutes before the time limit the run saves and stops, and the same command resumes it.
set -euo pipefail
: "${1:?usage: sbatch slurm.sh RUN.toml [key=value ...]}" "${TRAINER_NODES:=1}" "${SERVER_HOST:=0.0.0.0}" "${SERVER_PORT:=8000}"
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
((TRAINER_NODES >= 1 && TRAINER_NODES <= ${#nodes[@]})) || { echo "error: TRAINER_NODES must be from 1 to ${#nodes[@]}" >&2; exit 1; }

# Ranks find their indices, and their step's first node, in Slurm's own variables.
unset RANK WORLD_SIZE LOCAL_RANK MASTER_ADDR
export HALFBYTE_TOKEN=${HALFBYTE_TOKEN:-$(head --bytes 24 /dev/urandom | base64)}
step() {
  local list=$1 count=$2
  shift 2
  exec srun --nodelist="$list" --nodes="$count" --ntasks=$((count * SLURM_GPUS_ON_NODE)) \
    --ntasks-per-node="$SLURM_GPUS_ON_NODE" --kill-on-bad-exit=1 halfbyte "$@"
}
joined() { local IFS=,; echo "$*"; }

# A server has the run's parallel configuration if it has as many GPUs as the trainer.
layout=()
((TRAINER_NODES == 1)) || layout=(--gpus "$SLURM_GPUS_ON_NODE")
keep_serving() {
  local node=$1
  shift
  trap 'kill $!; exit' TERM
  for _ in {0..5}; do
    step "$node" 1 serve --host "$SERVER_HOST" --port "$SERVER_PORT" "${layout[@]}" --run "$@" &
    wait $! || true
  done
}
servers=() keepers=()
for node in "${nodes[@]:TRAINER_NODES}"; do
  keep_serving "$node" "$@" &
  servers+=("http://$node:$SERVER_PORT") keepers+=($!)
done
trap 'kill "${keepers[@]}" 2>/dev/null || true' EXIT

(step "$(joined "${nodes[@]:0:TRAINER_NODES}")" "$TRAINER_NODES" train "$@" ${servers:+"rl.servers=$(joined "${servers[@]}")"})
