"""`python -m benchmarks [NAME...]`, through `make bench`, which also installs the peers."""

import importlib
import os
import socket
import sys

NAMES = (
    "goodput",
    "recovery",
    "overhead",
    "throughput",
    "straggler",
    "self_checks",
    "startup",
    "many_runs",
    "growth",
    "metrics_cost",
    "checkpoints",
    "large",
    "sharding",
    "streaming",
)

if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Run this through `make bench`: the peers listen on every interface, and some call out.")
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
        TORCH_CPP_LOG_LEVEL="ERROR",
    )
    for name in sys.argv[1:] or NAMES:
        print(f"\n## {name}", flush=True)
        importlib.import_module(f"benchmarks.{name}").main()
