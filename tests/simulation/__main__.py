"""`python -m tests.simulation SEED` replays one schedule, and prints what happens in it."""

import sys

from tests.simulation.cluster import Cluster

cluster = Cluster(int(sys.argv[1]))
try:
    cluster.run()
finally:
    print(*cluster.trace, sep="\n")
