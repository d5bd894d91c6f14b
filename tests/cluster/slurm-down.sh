#!/usr/bin/env bash
# Usage (as root): slurm-down.sh STATE_DIR
# Keeps STATE_DIR/log for post-mortems; the next slurm-up.sh starts an empty cluster.
set -euo pipefail
shopt -s nullglob
state=$(realpath -m "${1:?usage: slurm-down.sh STATE_DIR}")
ns=slurm$(cksum <<<"$state" | cut -d' ' -f1)

for file in "$state"/pid/*; do
    pid=$(<"$file")
    # A stale file may name a pid that now belongs to something else.
    grep -qsF "$state/etc/hosts" "/proc/$pid/cmdline" && kill -9 "$pid"
done
for path in "/run/netns/$ns"-*; do
    # The kernel ends a host's processes a moment after its init dies.
    for _ in $(seq 50); do [[ -z $(ip netns pids "${path##*/}") ]] && break; sleep 0.1; done
    ip netns delete "${path##*/}"
done
# Only in a directory that slurm-up.sh filled: these names also exist in other places.
if [[ -e $state/etc/munge.key ]]; then
    rm -rf "$state"/{etc,pid,spool,gpu,login,munge.sock*}
fi
