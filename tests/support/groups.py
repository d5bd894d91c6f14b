"""Trains specs on several real worker processes, forked from one warm server so that it takes no seconds."""

import multiprocessing
import os
import socket
import sys

from tests.support.ports import reserved_port
from tests.support.runs import PATIENCE


def fit_on(workers, task, spec, prepare=None, start_method="forkserver"):
    """Runs `prepare` and then `trainer.fit` as torchrun would, and returns the workers' exit codes."""
    context = multiprocessing.get_context(start_method)
    multiprocessing.set_forkserver_preload(["torch._dynamo", "trainer.standalone.fitting", __name__])
    shared = dict(os.environ) | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(reserved_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(workers),
        "LOCAL_WORLD_SIZE": str(workers),
    }
    settings = {key: value for key, value in spec.items() if key != "task"}
    processes = [
        context.Process(
            target=_work,
            args=(shared | dict.fromkeys(("RANK", "LOCAL_RANK", "NODE"), str(rank)), task, settings, prepare),
        )
        for rank in range(workers)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(PATIENCE)
        process.kill()
    return [process.exitcode for process in processes]


def as_own_node():
    """A `prepare` that makes each worker a machine of its own."""
    socket.gethostname = lambda: f"node{os.environ['RANK']}"


def train_probe_on(workers, run):
    from tests.support.tasks.probe import Probe

    assert fit_on(workers, Probe, run.spec) == [0] * workers
    return run


def _work(environment, task, settings, prepare):
    from trainer import fit

    os.environ.clear()
    os.environ.update(environment)
    if prepare:
        prepare()
    try:
        fit(task, **settings)
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)


def train_ailing(run, workers, ailment=None, nodes=None):
    """Each worker is a node. Returns the submission's failures."""
    from tests.support.tasks.ailing import Ailing

    fit_on(workers, Ailing, run.spec | {"args": {"ailment": ailment, "nodes": nodes}}, as_own_node)
    return run.folder.latest_submission().failures()
