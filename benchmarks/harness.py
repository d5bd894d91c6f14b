"""What the benchmarks share: forked workers, and how a figure is printed."""

import contextlib
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
PEERS = os.environ.get("PEERS", str(ROOT / ".tools" / "peers"))
"""Where `make bench` installs the peers, some of whose pins conflict with ours."""
BIN = Path(sys.executable).parent


def report(label, values, unit, scale=1.0):
    """Prints the median with the range, and returns the median."""
    median, low, high = (scale * figure(values) for figure in (statistics.median, min, max))
    print(f"{label:<62}{median:>9.4g} {unit:<10}({low:.4g} to {high:.4g}, n={len(values)})", flush=True)
    return median


def ratio(label, value):
    print(f"{label:<62}{value:>9.2f} x", flush=True)


def paired_ratio(label, values, baselines):
    """Round by round, since a shared machine's speed drifts by more than most of these differences."""
    report(label, [value / baseline for value, baseline in zip(values, baselines, strict=True)], "x")


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def on_workers(workers, function, *arguments):
    """Each worker's result, from fresh processes with torchrun's variables and no output."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "trainer.standalone"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = dict(os.environ) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"WORLD_SIZE": str(workers), "LOCAL_WORLD_SIZE": str(workers)}
    calls = [(shared | {"RANK": str(r), "LOCAL_RANK": str(r)}, function, arguments) for r in range(workers)]
    with ProcessPoolExecutor(workers, context) as pool:
        return list(pool.map(_call, calls))


def _call(call):
    environment, function, arguments = call
    os.environ.update(environment)
    with contextlib.redirect_stdout(None):
        return function(*arguments)
