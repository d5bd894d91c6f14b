"""A gloo or NCCL backend for one generation, made and dropped so that neither can block a survivor."""

import os
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from components.rendezvous.generation import Generation
from components.rendezvous.messages import Verdict
from components.rendezvous.network import interface_of
from trainer import torch_private
from trainer.distributed import nccl, nccl_settings
from trainer.distributed.group import Group, as_group_broken
from trainer.distributed.stalls import EVERYONE_WAITED, watch_for_stall
from trainer.errors import GroupBroken

CONNECT_TIMEOUT = timedelta(seconds=60)
NCCL_TIMED_OUT = "an NCCL collective timed out"


def connect(
    generation: Generation,
    device: torch.device,
    collective_timeout: float,
    hang_timeout: float | None = None,
    all_to_all: bool = False,
    shards: int = 1,
) -> Group:
    """`all_to_all` says whether the group will use that collective."""
    assert generation.roster and generation.rank is not None
    members = generation.roster.members
    group = Group(
        rank=generation.rank,
        size=len(members),
        generation=generation.number,
        device=device,
        elastic=True,
        enough=len(generation.roster.nodes_at_hand) >= generation.context.rules.min_nodes,
        broken=generation.ended,
        newcomers=generation.newcomers,
        local_rank=sum(member.node == generation.context.node for member in members[: generation.rank]),
    )
    if group.size == 1:
        return group
    generation.is_held_up = lambda: group.held_up_since is not None
    finished, errors = threading.Event(), list[Exception]()
    connected: list[Group] = []

    def start(one: Group, name: str, store: Any, *, for_hosts: bool, all_to_all: bool) -> None:
        timeout = timedelta(seconds=collective_timeout)
        connected.append(one)
        if nccl.backend_name(device) == "nccl" and not for_hosts:
            _start_nccl(one, name, generation, store, timeout)
            one.warm_up(all_to_all=all_to_all)
        else:
            where = (store, one.rank, one.size, generation.own_address())
            one.backend = generation.context.network.connect_gloo(
                *where, connect_timeout=CONNECT_TIMEOUT, timeout=timeout
            )

    def start_part(part: Group, name: str, _: range, for_hosts: bool) -> None:
        start(part, name, generation.connect(name), for_hosts=for_hosts, all_to_all=True)

    def make() -> None:
        try:
            with as_group_broken():
                store = generation.connect("group")
                if group.local_rank == 0:
                    generation.report_address()
                stalled = Verdict(cause="lost", detail=EVERYONE_WAITED)
                patience = hang_timeout or collective_timeout
                watch_for_stall(group, store, patience, lambda: generation.propose(stalled))
                start(group, "group", store, for_hosts=False, all_to_all=all_to_all)
                if shards > 1:
                    group.split(shards, start_part)
        except Exception as error:
            errors.append(error)
        finished.set()

    # Connecting blocks until its timeout if a member dies meanwhile, and for good on a frozen store.
    threading.Thread(target=make, name="connect", daemon=True).start()
    try:
        while not generation.ended.is_set():
            if finished.wait(0.02):
                if errors:
                    raise errors[0]
                return group
        raise GroupBroken
    except GroupBroken:
        for one in connected:
            one.abort()
        raise


def drop(group: Group) -> None:
    """Closing gloo's sockets fails the collectives that other survivors have pending, and so on around."""
    if isinstance(group.backend, nccl.Nccl):
        group.broken.wait()  # Peers should learn of the end from its verdict, not from a torn collective.
        group.abort()
    for one in group.family:
        remains = [one.backend, *one.pending]
        one.backend, one.pending = None, []
        # gloo's destructor waits for the collectives in flight.
        threading.Thread(target=remains.clear, name="drop-group", daemon=True).start()


def _start_nccl(group: Group, name: str, generation: Generation, store: Any, timeout: timedelta) -> None:
    nccl_settings.prepare_process()
    if interface := interface_of(generation.own_address()):
        nccl_settings.set_default("NCCL_SOCKET_IFNAME", f"={interface}")
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(CONNECT_TIMEOUT.seconds))
    torch.get_device_module(group.device).set_device(group.device)
    options = torch_private.nccl_options(f"{name}-of-generation-{group.generation}", group.size, timeout)
    backend: Any = dist.ProcessGroupNCCL(store, group.rank, group.size, options)
    backend.eager_connect_single_device(group.device)
    group.backend = nccl.Nccl(backend, group.device)
    # From a thread, because the training thread may be waiting for a device that a collective holds.
    threading.Thread(
        target=abort_when_ended, args=(group.backend, generation), name="nccl-abort", daemon=True
    ).start()


def abort_when_ended(backend: Any, generation: Generation) -> None:
    while not generation.ended.wait(1.0):
        if torch_private.has_timed_out(backend):
            generation.propose(Verdict(cause="lost", detail=NCCL_TIMED_OUT))
    backend.abort()
