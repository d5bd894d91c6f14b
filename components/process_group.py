"""A gloo or NCCL backend for one generation, made and dropped so that neither can block a survivor."""

import contextlib
import os
import threading
from concurrent.futures import Future
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from components.network import interface_of
from components.rendezvous.generation import Generation
from components.rendezvous.messages import Verdict
from trainer.group import Group, GroupBroken

CONNECT_TIMEOUT = timedelta(seconds=60)
NCCL_TIMED_OUT = "an NCCL collective timed out"


def connect(generation: Generation, device: torch.device, collective_timeout: float) -> Group:
    assert generation.roster and generation.rank is not None
    group = Group(
        rank=generation.rank,
        size=len(generation.roster.members),
        generation=generation.number,
        device=device,
        elastic=True,
        enough=len(generation.roster.nodes) >= generation.context.rules.min_nodes,
        broken=generation.ended,
        newcomers=generation.newcomers,
    )
    if group.size == 1:
        return group
    made: Future[Any] = Future()

    def make() -> None:
        try:
            store = dist.PrefixStore("group", generation.connect())
            build = partial(_nccl, generation) if device.type == "cuda" else _gloo
            made.set_result(
                build(store, group, own_address(generation), timedelta(seconds=collective_timeout))
            )
        except RuntimeError as error:
            made.set_exception(GroupBroken(str(error).partition("\n")[0]))
        except Exception as error:
            made.set_exception(error)

    # Connecting blocks until its timeout if a member dies meanwhile.
    threading.Thread(target=make, name="connect", daemon=True).start()
    while not generation.ended.is_set():
        with contextlib.suppress(TimeoutError):
            group.backend = made.result(timeout=0.02)
            return group
    raise GroupBroken


def drop(group: Group) -> None:
    """Closing its sockets fails the collectives that other survivors have pending, and so on around."""
    remains = [group.backend, *group.pending]
    group.backend, group.pending = None, []
    if group.device.type == "cuda":
        # The abort thread ends the stuck kernels. If it cannot, this hangs and the agent steps in.
        group.broken.wait()
        torch.cuda.synchronize(group.device)
    # gloo's destructor waits for the collectives in flight.
    threading.Thread(target=remains.clear, name="drop-group", daemon=True).start()


def own_address(generation: Generation) -> str:
    """This node's address on the way to another node of the group."""
    assert generation.roster
    own, network = generation.context.node, generation.context.network
    others = [node for node in generation.roster.nodes.values() if node.addresses != own.addresses]
    route = network.route(others[0]) if others and len(own.addresses) > 1 else None
    return route[1] if route and route[1] in own.addresses else own.addresses[0]


def _gloo(store: Any, group: Group, address: str, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = CONNECT_TIMEOUT
    backend = gloo(store, group.rank, group.size, options)
    backend._set_default_timeout(timeout)
    return backend


def _nccl(generation: Generation, store: Any, group: Group, address: str, timeout: timedelta) -> Any:
    if interface := interface_of(address):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    # Otherwise torch's watchdog ends the process at the first error, and with it the state.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
    # For each failed collective it sleeps four times this long (a minute), with a lock that the next needs.
    os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "0"
    os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(CONNECT_TIMEOUT.seconds))
    torch.cuda.set_device(group.device)
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    options.config.blocking = 0  # Only a non-blocking communicator can be aborted while it connects.
    options.group_name = f"generation-{group.generation}"
    options.global_ranks_in_group = list(range(group.size))
    backend = nccl(store, group.rank, group.size, options)
    # From a thread, because the training thread may be waiting for a device that a collective holds.
    threading.Thread(
        target=abort_when_ended, args=(backend, generation), name="nccl-abort", daemon=True
    ).start()
    backend.eager_connect_single_device(group.device)
    # The first collective waits for the connection, and no abort can reach it there. So it runs in this
    # thread, which can be left behind.
    trial = replace(group, backend=backend, pending=[])
    trial.start_sum(torch.empty(1, device=group.device))
    trial.wait()
    return backend


def abort_when_ended(backend: Any, generation: Generation) -> None:
    """Aborts an NCCL backend, but never before its generation ends: what it held completes with garbage."""
    while not generation.ended.wait(1.0):
        # The watchdog marks a timeout on its own copy of a collective, and ours would stay pending for good.
        if backend.get_error() == ErrorType.TIMEOUT:
            generation.propose(Verdict(cause="lost", detail=NCCL_TIMED_OUT))
    backend.abort()
