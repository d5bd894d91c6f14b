import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tests.support.runs import wait_until
from tests.support.tasks.simulated_nccl import Communicator
from trainer.distributed import nccl_settings
from trainer.distributed.group import Group
from trainer.distributed.nccl import Nccl
from trainer.errors import GroupBroken

CPU = torch.device("cpu")


@pytest.fixture
def environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    monkeypatch.setattr(nccl_settings, "_SITE_FILE", tmp_path / "site.conf")
    return os.environ


def test_a_seal_that_is_queued_behind_an_aborted_collective_pledges_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(Communicator, "notes", tmp_path)
    monkeypatch.setattr(Communicator, "faults", [{"do": "lose", "at": "broadcast"}])
    backend = Nccl(Communicator(dist.HashStore(), 0, 1), CPU)

    def pledge_after(collective, serial):
        backend.follow(backend.start(collective))
        return backend.pledge(serial).item()

    with ThreadPoolExecutor(1) as device:
        assert device.submit(pledge_after, lambda raw: raw.allreduce([torch.ones(2)]), 6).result() == 6
        torn = device.submit(pledge_after, lambda raw: raw.broadcast(torch.ones(2), 0), 7)
        wait_until(lambda: backend._pledge_on_host[0] == 7, "the seal to be queued")
        backend.abort()
        assert torn.result() == 0


def test_an_abort_waits_for_a_call_and_nothing_is_called_after_it():
    happened, inside, go_on = [], threading.Event(), threading.Event()
    backend = Nccl(SimpleNamespace(abort=lambda: happened.append("abort")), CPU)

    def slow_call(_):
        inside.set()
        go_on.wait()
        happened.append("call")

    with ThreadPoolExecutor(3) as threads:
        threads.submit(backend.start, slow_call)
        inside.wait()
        aborts = [threads.submit(backend.abort) for _ in range(2)]
        wait_until(lambda: all(abort.running() or abort.done() for abort in aborts), "the aborts to begin")
        go_on.set()
    with pytest.raises(GroupBroken):
        backend.start(slow_call)
    assert happened == ["call", "abort"]


def test_an_error_keeps_nccls_cause_and_drops_the_cpp_stack():
    def fail(_):
        raise dist.DistBackendError(
            "NCCL error in: NCCLUtils.cpp:94\nLast error:\nibv_reg_mr failed\nException raised from x"
        )

    with pytest.raises(GroupBroken, match=r"^NCCL error in: \S+ Last error: ibv_reg_mr failed$"):
        Group(size=2, backend=Nccl(SimpleNamespace(allreduce=fail), CPU)).sum([1])


@pytest.mark.parametrize("file", ["site.conf", ".nccl.conf", "named.conf"])
def test_our_defaults_never_override_nccls_own_files(environment, tmp_path, file):
    (tmp_path / file).write_text("# NCCL_RUNTIME_CONNECT=1\nNCCL_SOCKET_IFNAME==ib0\n")
    if file == "named.conf":
        environment["NCCL_CONF_FILE"] = str(tmp_path / file)
    nccl_settings.set_default("NCCL_SOCKET_IFNAME", "=eth0")
    nccl_settings.prepare_process()
    assert (environment.get("NCCL_SOCKET_IFNAME"), environment["NCCL_RUNTIME_CONNECT"]) == (None, "0")


@pytest.mark.parametrize(
    ("driver", "devices", "libraries", "variables", "reason"),
    [
        (None, 0, "", {}, "no InfiniBand, RoCE or EFA adapter"),
        ("mlx5_core", 0, "libibverbs.so.1", {}, "Pass it to the container"),
        ("mlx5_core", 1, "", {}, "libibverbs is missing"),
        ("mlx5_core", 1, "libibverbs.so.1", {"NCCL_IB_DISABLE": "1"}, "NCCL_IB_DISABLE"),
        ("mlx5_core", 1, "libibverbs.so.1", {}, None),
        ("efa", 1, "libibverbs.so.1", {}, "aws-ofi-nccl"),
        ("efa", 1, "libibverbs.so.1 libnccl-net.so", {}, None),
    ],
)
def test_what_keeps_nccl_on_tcp_is_named(
    environment, tmp_path, monkeypatch, driver, devices, libraries, variables, reason
):
    environment.update(variables)
    if driver:
        (tmp_path / "sys/adapter0/device").mkdir(parents=True)
        (tmp_path / "sys/adapter0/device/driver").symlink_to(tmp_path / driver)
    for index in range(devices):
        (tmp_path / f"uverbs{index}").touch()
    monkeypatch.setattr(nccl_settings, "_ADAPTERS", tmp_path / "sys")
    monkeypatch.setattr(nccl_settings, "_ADAPTER_DEVICES", tmp_path)
    monkeypatch.setattr(nccl_settings, "_loads", lambda name: name in libraries.split())
    found = nccl_settings.why_no_rdma()
    assert reason in found if reason else found is None
