#!/usr/bin/env bash
#SBATCH --job-name=hocket
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --propagate=NONE
#SBATCH --time=04:00:00
#
# Serves a model on two or more nodes, with a pipeline stage on each:
#
#   sbatch deploy/slurm.sh MODEL [OPTION...]
#
# Submit it with hocket's environment active, on a file system that every node mounts. The job's output gives the
# server's address. Clients need a key: yours, from HOCKET_API_KEY, VLLM_API_KEY or the options, or else a random one,
# whose file the output names. Anyone on the nodes' network can reach NCCL.
set -euo pipefail
: "${1:?Usage: sbatch deploy/slurm.sh MODEL [OPTION...]}"

nodes=$SLURM_JOB_NUM_NODES
gpus=$SLURM_GPUS_ON_NODE
head=$SLURMD_NODENAME # the node that runs this script

random_key() {
  od -An -v -N32 -tx1 /dev/urandom | tr -d ' \n'
}

# With --block, Ray ends when its commands below do. `ray stop` would end every Ray of yours on the node.
key_file=
trap 'rm -f "$key_file"; kill $(jobs -p) 2>/dev/null || true; wait' EXIT
# Slurm signals every process, and kills the rest once this script ends. A trap lets the server end first.
trap 'exit 143' TERM

if [[ ! -v HOCKET_API_KEY && ! -v VLLM_API_KEY ]]; then
  key_file=$(mktemp "$PWD/hocket-api-key.XXXXXX") # Only you can read it.
  HOCKET_API_KEY=$(random_key | tee "$key_file")
  export HOCKET_API_KEY
  echo "Unless your options give one, the API key is in $key_file"
fi

# InfiniBand pins memory. Slurm would pass on the login node's low limit, were it not for --propagate.
ulimit -l hard
if [[ $(ulimit -l) != unlimited ]]; then
  echo "Locked memory is limited to $(ulimit -l) KiB here, which may be too little for InfiniBand." >&2
fi

# Triton's cache goes on each node's own disk, and not in the shared home. `install` fails if it is another user's.
if [[ ! -v TRITON_CACHE_DIR ]]; then
  export TRITON_CACHE_DIR=${TMPDIR:-/tmp}/hocket-triton-$UID
  srun --nodes="$nodes" --ntasks="$nodes" /usr/bin/install -d -m 700 "$TRITON_CACHE_DIR"
fi

RAY_AUTH_TOKEN=$(random_key)
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
# By default Ray lowers its workers' priority, and can take their mapped weights for a leak.
export RAY_worker_niceness=0 RAY_memory_monitor_refresh_ms=0

# Another node looks the head up, because a machine's own name may resolve to loopback.
ip=$(srun --nodes=1 --ntasks=1 --exclude="$head" getent ahostsv4 "$head" | awk 'NR == 1 { print $1 }')
address=$ip:6379

# Gives up if the command last put in the background ends, or after START_SECONDS.
wait_for_gpus() {
  local deadline=$((SECONDS + ${START_SECONDS:-300}))
  until [[ $(ray status --address="$address" 2>/dev/null) == *"/$1.0 GPU"* ]]; do
    if ! kill -0 $! 2>/dev/null || ((SECONDS >= deadline)); then
      echo "Ray did not come up with $1 GPUs." >&2
      exit 1
    fi
    sleep 2
  done
}

ray start --block --head --node-ip-address="$ip" --port=6379 --num-gpus="$gpus" --include-dashboard=false &
wait_for_gpus "$gpus"

srun --nodes=$((nodes - 1)) --ntasks=$((nodes - 1)) --exclude="$head" --cpu-bind=none --export=ALL --kill-on-bad-exit \
  --propagate=MEMLOCK ray start --block --address="$address" --num-gpus="$gpus" &
wait_for_gpus $((nodes * gpus))

# Later options win, so the caller's may divide the GPUs another way.
hocket serve --tp "$gpus" --pp "$nodes" --ray-address "$address" --host "$ip" "$@"
