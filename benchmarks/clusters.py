"""The paced workload on several nodes of this box, under us or under a peer, with nodes to kill."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import yaml

from benchmarks.harness import BIN, PEERS, ROOT
from benchmarks.workloads import PACED_MICRO_BATCH, PACED_SAVE_EVERY
from components.rendezvous.messages import Invitation
from tests.support.ports import reserved_port
from tests.support.runs import merged, signal_family, wait_until
from trainer.run.folder import RunFolder
from trainer.storage import open_storage

PEER_JOB = (sys.executable, "-m", "benchmarks.peer_jobs")


class Cluster:
    def __init__(self, nodes, *, tuned=False, workers=1, layers=0, pause=0.03, spec=None):
        """`layers` are those of the large model, `pause` pads a micro-batch, and `spec` changes ours."""
        self.nodes, self.tuned, self.workers, self.layers, self.spec = (
            nodes,
            tuned,
            workers,
            layers,
            spec or {},
        )
        self.fewest = max(1, nodes - 1)
        self._folder = tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True)
        self.home, self.port = Path(self._folder.name), reserved_port()
        self.environment = os.environ | {
            "STEP_LOG": str(self.home / "steps"),
            "HOME": str(self.home),
            "PYTHONPATH": str(ROOT),
            "PACED_LAYERS": str(layers),
            "PACED_SECONDS": str(pause),
        }
        self._started, self._nodes = [], {}

    def __enter__(self):
        (self.home / "steps").touch()
        self.begin()
        return self

    def __exit__(self, *_):
        for process in self._started:
            with contextlib.suppress(psutil.NoSuchProcess):
                signal_family(psutil.Process(process.pid), signal.SIGKILL)
            process.wait()
        self._folder.cleanup()

    def begin(self):
        for index in range(self.nodes):
            self.replace(index)

    def replace(self, index):
        self._nodes[index] = self.spawn(*self.node_command(index))

    def hit(self, index, number=signal.SIGKILL):
        return signal_family(psutil.Process(self._nodes[index].pid), number)

    def spawn(self, *command):
        with (self.home / "output").open("a") as output:
            process = subprocess.Popen(
                list(map(str, command)), env=self.environment, stdout=output, stderr=output
            )
        self._started.append(process)
        return process

    def steps(self):
        """Each time that the job completed a step, as (time, step, workers that noted it)."""
        completed = []
        for line in (self.home / "steps").read_text().split("\n")[:-1]:
            when, step, pid = line.split()
            if completed and completed[-1][1] == int(step) and pid not in completed[-1][2]:
                completed[-1][2].add(pid)
            else:
                completed.append((float(when), int(step), {pid}))
        return [(when, step, len(pids)) for when, step, pids in completed]

    def wait_for_size(self, size, steps=10):
        since = time.time()

        def settled():
            time.sleep(0.15)
            recent = [workers for when, _, workers in self.steps()[-steps - 1 : -1] if when > since]
            return recent == [size] * steps

        wait_until(settled, f"{size} workers under {type(self).__name__}", timeout=240)


class Ours(Cluster):
    """Agents are started one by one, as a cluster's scheduler would, so all replace their nodes alike."""

    def write_spec(self):
        micro_batches = self.nodes * self.workers
        spec = {
            "name": "paced",
            "task": "benchmarks.tasks:Paced",
            "resources": {"nodes": f"{self.fewest}-{self.nodes}", "workers": self.workers},
            "train": {"duration": "1M steps", "batch_size": PACED_MICRO_BATCH * micro_batches},
            "checkpoint": {} if self.layers else {"every": f"{PACED_SAVE_EVERY} steps"},
        }
        (self.home / "job").mkdir()
        (self.home / "job" / "spec.yaml").write_text(yaml.safe_dump(merged(spec, self.spec)))
        return self.home / "job" / "spec.yaml"

    def begin(self):
        from launcher.runs import submitting
        from launcher.schedulers.local.scheduler import LocalScheduler
        from launcher.spec.model import load_spec

        class ByHand(LocalScheduler):
            def submit(_, launch, submission):
                self._agent = (sys.executable, *launch.agent_arguments(), "--nodes-on-host", self.nodes)
                return {}

        path = self.write_spec()
        submitting.submit(load_spec(path), path.parent, "by-hand", ByHand(), attached=False)
        self.environment |= {"LAUNCHER_ADDRESS": "127.0.0.1", "TMPDIR": str(self.home)}
        super().begin()

    @property
    def run(self):
        return RunFolder(open_storage(str(self.home / "job" / "runs" / "paced")))

    def coordinator(self):
        return self.run.generation_claim(self.run.latest_generation(), Invitation).coordinator.node.name

    def node_command(self, index):
        return (*self._agent, "--name", f"node{index}")


class Torchrun(Cluster):
    """Node 0 hosts the rendezvous, and is never hit: the job would die."""

    job = "torchrun"

    def node_command(self, index):
        self.environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        tuning = ",last_call_timeout=1,keep_alive_interval=1" if self.tuned else ""
        return (
            *(
                BIN / "torchrun",
                f"--nnodes={self.fewest}:{self.nodes}",
                "--max-restarts=100",
                "--local-addr=127.0.0.1",
            ),
            *("--rdzv-backend=c10d", "--rdzv-id=bench", f"--rdzv-endpoint=127.0.0.1:{self.port}"),
            *(f"--rdzv-conf=is_host={int(index == 0)}{tuning}", *PEER_JOB[1:], self.job),
        )


class Torchft(Cluster):
    def begin(self):
        address = f"127.0.0.1:{self.port}"
        self.environment |= {"PYTHONPATH": f"{PEERS}:{ROOT}", "TORCHFT_LIGHTHOUSE": f"http://{address}"}
        tuning = ("heartbeat_timeout_ms=1000", "quorum_tick_ms=20") if self.tuned else ()
        self.spawn(*PEER_JOB, "lighthouse", address, self.fewest, *tuning)
        super().begin()

    def node_command(self, index):
        # A survivor that is no neighbour of the victim waits out the collective's timeout.
        # With the large model, a sound one can take more than a second.
        return (*PEER_JOB, "torchft", self.fewest, (3 if self.layers else 1) if self.tuned else 5)


class RayTrain(Cluster):
    def begin(self):
        # With this file, Ray's dashboard does not ask cloud metadata addresses where it is.
        (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.environment |= {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # At Ray's 15, its workers would starve on two cores.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }
        if self.tuned:
            self.environment |= {
                "RAY_health_check_initial_delay_ms": "0",
                "RAY_health_check_period_ms": "500",
                "RAY_health_check_failure_threshold": "2",
                "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
                # It counts the dead node at first, and by default waits a minute for room on it.
                "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "3",
            }
        self._head, self._addresses = f"127.0.0.2:{self.port}", iter(range(2, 250))
        head = ("--head", f"--port={self.port}", "--include-dashboard=false", f"--temp-dir={self.home}/ray")
        self.spawn(*self._start_ray(0, *head))
        for index in range(self.nodes + 1):
            # Nodes that start together race for ports.
            wait_until(
                lambda n=index: (self.home / "output").read_text().count("Ray runtime started") > n, "Ray"
            )
            if index < self.nodes:
                self.replace(index)
        self.spawn(*PEER_JOB, "ray", self._head, self.fewest, self.nodes, 1 if self.tuned else 60)

    def node_command(self, index):
        return self._start_ray(1, f"--address={self._head}")

    def _start_ray(self, cpus, *options):
        address = f"--node-ip-address=127.0.0.{next(self._addresses)}"
        return (
            BIN / "ray",
            "start",
            "--block",
            "--object-store-memory=100000000",
            f"--num-cpus={cpus}",
            address,
            *options,
        )


CONTENDERS = {
    "elastic-launcher": (Ours, False),
    "torchft": (Torchft, False),
    "torchft, tuned": (Torchft, True),
    "torchrun": (Torchrun, False),
    "torchrun, tuned": (Torchrun, True),
    "Ray Train": (RayTrain, False),
    "Ray Train, tuned": (RayTrain, True),
}


def contenders():
    """All, or those that the variable ONLY names, separated by semicolons."""
    only = os.environ.get("ONLY", "").split(";")
    return {name: entry for name, entry in CONTENDERS.items() if only == [""] or name in only}
