"""The backend under plain torchrun, with no agent and no launcher."""

import signal
import subprocess
import sys

import psutil
import pytest
from torch.distributed.elastic.rendezvous import RendezvousParameters

from components.torchrun_handler.handler import RunFolderHandler
from tests.support.runs import PATIENCE, signal_family, wait_until
from tests.support.scripts import SCRIPT


def start_node(run, name, nodes):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}", "--max-restarts=5"),
        *("--rdzv-backend=run-folder", f"--rdzv-id={run.spec['name']}", "--local-addr=127.0.0.1"),
        f"--rdzv-conf=storage={run.spec['storage']},node={name},join_window=600",
        *(f"--log-dir={run.root / name}", str(SCRIPT), str(run.notes)),
    ]
    settings = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    node = run.spawn(command, env=run.environment() | settings)
    run.process = None  # Its end is not the run's.
    return node


@pytest.mark.services
def test_three_nodes_outlive_their_coordinator_and_take_in_a_new_node(make_run):
    run = make_run(held=True)
    nodes = {name: start_node(run, name, "2:3") for name in "abc"}
    first = run.wait_for_workers(3)

    victim = nodes.pop(run.coordinating_node())
    signal_family(psutil.Process(victim.pid), signal.SIGKILL)
    victim.wait()
    second = run.wait_for_workers(2, without=first)

    nodes["d"] = start_node(run, "d", "2:3")
    run.wait_for_workers(3, without=second)

    nodes["spare"] = start_node(run, "spare", "2:3")
    wait_until(lambda: "waits as a spare" in run.output(), "the spare to be ready")
    run.release()
    assert {name: node.wait(PATIENCE) for name, node in nodes.items()} == dict.fromkeys(nodes, 0)
    assert run.steps_lost() <= 1
    assert run.output().count("starts at step 0") == 3


def test_a_missing_storage_is_explained():
    with pytest.raises(ValueError, match="--rdzv-conf storage="):
        RunFolderHandler(RendezvousParameters("run-folder", "", "job", 1, 1))


def test_torch_finds_the_backend_also_after_its_factory_was_imported():
    program = (
        "from components.torchrun_handler import handler_factory\n"
        "from torch.distributed.elastic.rendezvous import RendezvousParameters, rendezvous_handler_registry\n"
        "rendezvous_handler_registry.create_handler(RendezvousParameters('run-folder', '', 'none', 1, 1))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE)
    assert "The run-folder backend needs --rdzv-id" in done.stderr
