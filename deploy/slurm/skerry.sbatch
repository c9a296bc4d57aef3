#!/usr/bin/env bash
# Makes a Slurm allocation a Skerry cluster, with the head and the server on its first node.
# With a command, it ends when and as that does. Without one, it serves until it is cancelled.
#   sbatch skerry.sbatch skerry submit job.yaml --watch --idempotency-key first-run
# `skerry` must be on PATH, and the current folder on a file system that all nodes share.
#SBATCH --job-name=skerry
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --signal=B:USR1@300
set -euo pipefail

export SKERRY_HOME=${SKERRY_HOME:-$PWD/skerry-home}
export SKERRY_NODE_SOCKET_IFNAME=${SKERRY_NODE_SOCKET_IFNAME:-eth0}
export SKERRY_NODE_BLOCK_IFNAME=${SKERRY_NODE_BLOCK_IFNAME-ib0}
export RAY_AUTH_TOKEN_PATH=$SKERRY_HOME/ray-token-$SLURM_JOB_ID
export SKERRY_URL=http://127.0.0.1:${SKERRY_SERVE_PORT:-8470}
unset RAY_AUTH_TOKEN SKERRY_TOKEN # those of another cluster would win over the files
head=$SLURMD_NODENAME
paused=$SKERRY_HOME/paused-at-time-limit

# Runs on each node. Its block is what Slurm's topology has right above it: `b` of `top.b.node7`.
start_node() {
  local above=${SLURM_TOPOLOGY_ADDR:-} role=(--address "$1:6379" --wait 300)
  [[ $above == *.* ]] && above=${above%.*} || above=default
  [[ $SLURMD_NODENAME == "$1" ]] && role=(--head)
  exec skerry node "${role[@]}" --block "${above##*.}"
}

unfinished() { # those that wait come first, or they would start as the others pause
  for state in queued recovering starting running; do
    skerry ls --state "$state" --limit 10000 | awk '/^job-/ {print $1}'
  done
}

pause_all() {
  while jobs=$(unfinished) && [[ $jobs ]]; do
    for job in $jobs; do
      echo "$job" >>"$paused"
      skerry pause "$job" >&2 || true # it may have just finished
    done
  done
}

resume_all() {
  [[ -f $paused ]] || return 0
  sort -u "$paused" | while read -r job; do skerry resume "$job" >&2 || true; done
  rm "$paused"
}

finish() {
  if [[ -n ${server:-} ]] && kill "$server" 2>/dev/null; then wait "$server" || true; fi
  scancel --signal=TERM "$SLURM_JOB_ID" || true # to this job's steps. A signalled srun would kill them.
  wait "$nodes" || true
  rm -f "$RAY_AUTH_TOKEN_PATH"
}

await() { # what, test
  until "$2" 2>/dev/null; do
    if ((SECONDS > 600)) || ! kill -0 "$nodes" 2>/dev/null || ! kill -0 "${server:-$$}" 2>/dev/null; then
      echo "Gave up waiting for $1. The cause is above." >&2
      exit 1
    fi
    sleep 1
  done
}
head_listens() { (: </dev/tcp/127.0.0.1/6379); }
all_joined() { (($(skerry cluster --json | grep -o '"address"' | wc -l) >= SLURM_JOB_NUM_NODES)); }

install -d -m 700 "$SKERRY_HOME"
(umask 077 && od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$RAY_AUTH_TOKEN_PATH")

# The step goes on when a node fails, so that Skerry can place its jobs on the others.
srun --ntasks-per-node=1 --cpu-bind=none --no-kill --kill-on-bad-exit=0 --wait=0 --label \
  bash -c "$(declare -f start_node); start_node $head" &
nodes=$!
trap finish EXIT
trap 'exit 143' TERM
await "the head" head_listens
skerry serve --ray-address 127.0.0.1:6379 &
server=$!
await "all $SLURM_JOB_NUM_NODES nodes" all_joined
skerry cluster
trap 'pause_all; exit 138' USR1
resume_all

if (($#)); then
  "$@" & # or no trap would run until it has ended
  wait $!
else
  echo "To submit: srun --jobid=$SLURM_JOB_ID --overlap -N1 -w $head env SKERRY_HOME=$SKERRY_HOME skerry submit job.yaml"
  wait "$server"
fi
