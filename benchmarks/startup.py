"""From the command to the first step on two workers, and the time that quick commands take."""

import subprocess
import time

from benchmarks.clusters import PEER_JOB, Cluster, Ours
from benchmarks.harness import BIN, ratio, report
from tests.support.runs import wait_until

ROUNDS = 5


class Submit(Ours):
    def begin(self):
        self.spec = self.write_spec()
        self.spawn(BIN / "launcher", "submit", self.spec)


class PlainTorchrun(Cluster):
    def begin(self):
        address = ("--master-addr=127.0.0.1", f"--master-port={self.port}")
        self.spawn(BIN / "torchrun", "--nproc-per-node=2", *address, *PEER_JOB[1:], "torchrun")


def main():
    times = {"launcher submit": [], "torchrun": []}
    quick = {"--help": [], "validate": [], "status": []}
    for _ in range(ROUNDS):
        for name, kind in zip(times, (Submit, PlainTorchrun), strict=True):
            started = time.time()
            with kind(1, workers=2) as cluster:
                times[name].append(wait_until(cluster.steps, "a step")[0][0] - started)
                for command in quick if kind is Submit else ():
                    started = time.perf_counter()
                    subprocess.run(
                        [BIN / "launcher", command, cluster.spec], check=True, stdout=subprocess.DEVNULL
                    )
                    quick[command].append(time.perf_counter() - started)
    ours, torchrun = (report(f"{name} to the first step", values, "s") for name, values in times.items())
    ratio("ours / torchrun", ours / torchrun)
    for command, values in quick.items():
        report(f"launcher {command}, beside a live run", values, "s")
