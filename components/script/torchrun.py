"""One life of torchrun on a node, and the reports of the workers that it starts."""

import collections
import contextlib
import json
import math
import os
import queue
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from components.lifecycle.oom import oom_kills
from components.preparation import Prepared
from components.script import wrapper
from components.script.diagnosis import diagnose
from trainer.config.script import ScriptConfig
from trainer.run.code import script_import_path
from trainer.run.records import Failure

_LINES_KEPT = 300
_HANDLER_SAYS = "run-folder: "


@dataclass(frozen=True)
class Place:
    """A worker's place in one group. The wrapper reports it at the start."""

    generation: int
    rank: int
    world_size: int
    node_rank: int
    nodes: int


@dataclass(frozen=True)
class Ended:
    place: Place
    local_rank: int
    finished: bool
    failure: Failure | None
    """None also for a worker that was told to stop."""


class Torchrun:
    """It follows changes of the group by itself, and exits at a crash, which is the agent's to count."""

    def __init__(
        self, ready: Prepared, name: str, nodes_on_host: int, restarts: int, log: Callable[[str, str], None]
    ) -> None:
        self._name, self._log = name, log
        self._reports: queue.SimpleQueue[Place | Ended] = queue.SimpleQueue()
        self.last_lines: collections.deque[str] = collections.deque(maxlen=_LINES_KEPT)
        self._readers: list[threading.Thread] = []
        self._pipe_holders: list[int] = []
        folder = Path(tempfile.mkdtemp(dir=ready.scratch))
        for local_rank in range(ready.submission.config.resources.workers_per_node):
            os.mkfifo(pipe := folder / str(local_rank))
            reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
            # Without a writer of our own, the pipe would end between one worker and the next.
            self._pipe_holders.append(os.open(pipe, os.O_WRONLY))
            os.set_blocking(reader, True)
            self._in_background(self._read_worker, reader, local_rank)
        self.process = subprocess.Popen(
            _command(ready, name, folder),
            env=_environment(ready, nodes_on_host, restarts, folder),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._in_background(self._read_own_output)

    def reports(self) -> Iterator[Place | Ended]:
        while not self._reports.empty():
            yield self._reports.get()

    def close(self) -> None:
        """Ends whatever is left of it. All its reports are in afterwards."""
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self.process.pid).children() if self.process.poll() is None else ():
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        assert self.process.stdin
        self.process.stdin.close()
        for holder in self._pipe_holders:
            os.close(holder)
        deadline = time.monotonic() + 2.0
        for reader in self._readers:
            reader.join(max(0.0, deadline - time.monotonic()))

    def _in_background(self, duty: Callable[..., None], *arguments: int) -> None:
        self._readers.append(threading.Thread(target=duty, args=arguments, name="script-output", daemon=True))
        self._readers[-1].start()

    def _read_own_output(self) -> None:
        """Kept out of the log, where its page-long summary of a crash would bury the script's own error."""
        assert self.process.stdout
        with self.process.stdout as stream:
            for line in stream:
                self.last_lines.append(text := line.decode(errors="replace").rstrip())
                if _HANDLER_SAYS in text:
                    self._log(self._name, text.partition(_HANDLER_SAYS)[2])

    def _read_worker(self, pipe: int, local_rank: int) -> None:
        lines: collections.deque[str] = collections.deque(maxlen=_LINES_KEPT)
        place, earlier_kills = None, 0
        with open(pipe, "rb") as stream:
            for line in stream:
                output, _, report = line.partition(wrapper.MARK)
                if output:
                    # Of a progress bar, what a terminal would be left showing.
                    lines.append(output.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2])
                    self._log(f"{self._name}/{local_rank}", lines[-1])
                facts = json.loads(report or "{}")
                if "rank" in facts:
                    place, earlier_kills = Place(**facts), oom_kills()
                    lines.clear()
                    self._reports.put(place)
                elif facts and place:
                    failure = diagnose(list(lines), **facts, out_of_memory=oom_kills() > earlier_kills)
                    failure = failure and failure.replace(
                        host=socket.gethostname(), rank=place.rank, incident=f"generation {place.generation}"
                    )
                    finished = facts["code"] == 0 and not facts["stopped"]
                    self._reports.put(Ended(place, local_rank, finished, failure))


def _command(ready: Prepared, name: str, folder: Path) -> list[str]:
    submission = ready.submission
    resources, recovery = submission.config.resources, submission.config.recovery
    settings = {
        "submission": submission.number,
        "node": name,
        "heartbeat_timeout": recovery.heartbeat_timeout,
        "join_window": recovery.join_window,
    }
    return [
        *(ready.python, "-P", "-m", "torch.distributed.run"),
        f"--nnodes={resources.nodes.min}:{resources.nodes.max}",
        f"--nproc-per-node={resources.workers_per_node}",
        "--rdzv-backend=run-folder",
        f"--rdzv-id={submission.run.name}",
        f"--rdzv-conf={','.join(f'{key}={value}' for key, value in settings.items())}",
        "--max-restarts=0",
        f"--log-dir={folder}",
        *("--no-python", ready.python, "-I", wrapper.__file__),
    ]


def _environment(ready: Prepared, nodes_on_host: int, restarts: int, folder: Path) -> dict[str, str]:
    config = ready.submission.config
    assert isinstance(config, ScriptConfig)
    orders = {
        "pipes": str(folder),
        "command": config.command(ready.python),
        "environment": {
            "PYTHONPATH": script_import_path(),
            "TORCHELASTIC_RESTART_COUNT": str(restarts),
            "TORCHELASTIC_MAX_RESTARTS": str(config.recovery.max_failures),
        },
    }
    return {
        **({"OMP_NUM_THREADS": "1"} if nodes_on_host > 1 else {}),  # As torchrun does for several workers.
        **os.environ,
        wrapper.ORDERS_VARIABLE: json.dumps(orders),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(config.recovery.grace_period)),
        # Ranks then need no exchange through the store, where a silent node would hold up the others.
        "TORCH_ELASTIC_WORKER_IDENTICAL": "1",
        "PET_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
    }
