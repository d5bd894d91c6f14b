"""Real SLURM and Ray clusters, each in network namespaces with no route out. They need root."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from launcher.testing.site import Site
from tests.support.runs import wait_until

HERE = Path(__file__).parent
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"


def _run(*command: object, **options) -> str:
    options = {"env": os.environ | {"PATH": PATH}, "stdin": subprocess.DEVNULL, "timeout": 240} | options
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


@contextlib.contextmanager
def _state_folder(prefix: str) -> Iterator[Path]:
    """A short path, since it holds Unix sockets."""
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir="/tmp"))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class SlurmCluster:
    """The nodes n1 to n3. The partition `urgent` preempts `main`."""

    def __init__(self, state: Path) -> None:
        self.state = state

    def site(self, folder: Path) -> Site:
        # Nodes that lose power leave their temporary files behind.
        (scratch := self.state / "tmp").mkdir(exist_ok=True)
        return Site("slurm", folder, [str(self.state / "login")], {"PATH": PATH, "TMPDIR": str(scratch)})

    def run(self, *command: object) -> str:
        return _run(self.state / "login", *command, cwd=self.state)

    def jobs(self, states: str = "RUNNING") -> dict[int, list[str]]:
        """The hosts of each job, the batch host first."""
        rows = [row.split("|") for row in self.run("squeue", "-h", "-t", states, "-o", "%A|%B|%N").split()]
        return {
            int(job): sorted(self._hosts(hosts), key=lambda host, first=first: host != first)
            for job, first, hosts in rows
        }

    def boot(self) -> None:
        """Starts the hosts that are not running."""
        _run(HERE / "slurm-up.sh", self.state)

    def cut_power(self, host: str) -> None:
        os.kill(int((self.state / "pid" / host).read_text()), signal.SIGKILL)

    def _hosts(self, hosts: str) -> list[str]:
        return self.run("scontrol", "show", "hostnames", hosts).split() if hosts else []


@contextlib.contextmanager
def slurm_cluster() -> Iterator[SlurmCluster]:
    assert shutil.which("slurmctld", path=PATH), "Run tests/cluster/install-slurm.sh first."
    with _state_folder("slurm-") as state:
        try:
            (cluster := SlurmCluster(state)).boot()
            yield cluster
        finally:
            _run(HERE / "slurm-down.sh", state)


class RayNetwork:
    """A namespace in which Ray can run: a cluster that asks for a token, or the Ray that a submit starts."""

    ADDRESS = "http://127.0.0.1:8265"

    def __init__(self, state: Path) -> None:
        self.state, self.name = state, state.name
        self.prefix = [shutil.which("ip", path=PATH), "netns", "exec", self.name]
        self.token = secrets.token_hex(16)
        # Without this file, Ray's dashboard asks the metadata addresses of several clouds.
        (state / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.environment = {
            **dict.fromkeys(("HOME", "RAY_TMPDIR", "TMPDIR"), str(state)),
            "PATH": PATH,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_memory_monitor_refresh_ms": "0",  # The machine's memory is not Ray's to police.
            "RAY_worker_niceness": "0",  # At Ray's 15, its workers starve on a busy machine.
            "RAY_prestart_worker_first_driver": "0",
            "RAY_worker_register_timeout_seconds": "600",
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # One more process to start, with nothing to watch.
            "RAY_raylet_start_wait_time_s": "120",
        }
        self._nodes: list[subprocess.Popen[bytes]] = []

    def site(self, folder: Path) -> Site:
        if not self._nodes:
            return Site("ray", folder, self.prefix, self.environment)
        settings = {"ray": {"address": self.ADDRESS, "resize_every": "2s"}}
        return Site("ray", folder, self.prefix, self.environment | {"RAY_AUTH_TOKEN": self.token}, settings)

    def start_head(self) -> None:
        self._start("--head", "--num-cpus=0", "--port=6379", "--dashboard-host=127.0.0.1")

    def add_node(self, cpus: int = 1) -> subprocess.Popen[bytes]:
        return self._start("--address=127.0.0.2:6379", f"--num-cpus={cpus}")

    def kill(self, node: subprocess.Popen[bytes]) -> None:
        """All of its processes at once. Frozen first, so that none gets to say goodbye."""
        family = [head := psutil.Process(node.pid), *head.children(recursive=True)]
        _end(family)
        node.wait()

    def close(self) -> None:
        def none_left() -> bool:
            pids = _run(self.prefix[0], "netns", "pids", self.name).split()
            with contextlib.suppress(psutil.NoSuchProcess):
                _end([psutil.Process(int(pid)) for pid in pids])
            return not pids

        wait_until(none_left, "Ray's processes to end")
        for node in self._nodes:
            node.wait()

    def _start(self, *options: str) -> subprocess.Popen[bytes]:
        index = len(self._nodes)
        log, ports = self.state / f"node{index}.log", 10000 + 1000 * index
        command = [
            *(*self.prefix, "env", "--ignore-signal=INT"),  # As when a script starts it with `&`.
            *("ray", "start", "--block", "--disable-usage-stats", *options),
            f"--node-ip-address=127.0.0.{2 + index}",
            f"--object-store-memory={80 * 2**20}",
            f"--min-worker-port={ports + 1}",
            f"--max-worker-port={ports + 999}",
            f"--dashboard-agent-listen-port={ports}",
            "--ray-client-server-port=9001",
        ]
        environment = os.environ | self.environment | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}
        with log.open("w") as output:
            node = subprocess.Popen(
                command,
                cwd=self.state,
                env=environment | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._nodes.append(node)
        wait_until(lambda: node.poll() is not None or "runtime started" in log.read_text(), "a Ray node")
        assert node.poll() is None, log.read_text()
        return node


def _end(processes: list[psutil.Process]) -> None:
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


@contextlib.contextmanager
def ray_network() -> Iterator[RayNetwork]:
    with _state_folder("ray-") as state:
        network = RayNetwork(state)
        _run("ip", "netns", "add", network.name)
        try:
            _run("ip", "-n", network.name, "link", "set", "lo", "up")
            yield network
        finally:
            network.close()
            _run("ip", "netns", "delete", network.name)
