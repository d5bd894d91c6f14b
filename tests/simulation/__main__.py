"""`python -m tests.simulation SEED [sharded]` replays one schedule, and prints what happens in it."""

import sys

from tests.simulation.cluster import Cluster

cluster = Cluster(int(sys.argv[1]), sharded=sys.argv[2:] == ["sharded"])
try:
    cluster.run()
finally:
    print(*cluster.trace, sep="\n")
