"""The one group of a job whose processes belong to torchrun, Ray Train or a Python program."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from trainer import torch_private
from trainer.config import Config
from trainer.config.units import number_of
from trainer.devices.runtime import Runtime, set_up_process
from trainer.distributed import nccl, nccl_settings
from trainer.distributed.group import Group
from trainer.distributed.stalls import watch_for_stall
from trainer.errors import ConfigError
from trainer.process.status import Stop, WorkerStatus

LAST_WAIT_SECONDS = 10.0
"""How long a worker that was told to stop waits for a NCCL collective. torchrun kills it after 30 s."""


@contextlib.contextmanager
def engine_group(config: Config) -> Iterator[tuple[Group, Runtime]]:
    """The default process group, which is made from torchrun's variables if it is not there yet."""
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    runtime = set_up_process(config, local_rank, local_size)
    group = Group(device=runtime.device, local_rank=local_rank)
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if size % (shards := config.train.shards):
        raise ConfigError(
            f"train.shards is {shards}, but this job has {number_of(size, 'worker')}, and none can wait "
            f"as a spare here. Start a multiple of {shards}, or set train.shards to a number that divides it."
        )
    if size == 1:
        yield group, runtime
        return
    backend_name = nccl.backend_name(runtime.device)
    if backend_name == "nccl":
        nccl_settings.prepare_process()
    timeout = timedelta(seconds=config.recovery.collective_timeout)
    if own := not dist.is_initialized():
        dist.init_process_group(backend_name, timeout=timeout)
    world: Any = dist.group.WORLD
    group.rank, group.size = world.rank(), world.size()
    _adopt(group, torch_private.default_backend(runtime.device), all_to_all=config.train.bitwise)

    def connect(part: Group, _: str, ranks: range, for_hosts: bool) -> None:
        kind = "gloo" if for_hosts else backend_name
        made = dist.new_group(list(ranks), timeout, kind, use_local_synchronization=True)
        _adopt(part, torch_private.backend_of(made, part.device), all_to_all=True)

    if shards > 1:
        group.split(shards, connect)
    watch_for_stall(group, world.get_group_store(), config.recovery.hang_timeout, group.broken.set)
    try:
        yield group, runtime
    finally:
        group.closed.set()
        if group.held_up_since or any(one.pending for one in group.family):  # Or the process could not exit.
            group.abort()
    # Only after a clean end: destroying a broken group can block.
    if own:
        dist.destroy_process_group()


def _adopt(group: Group, backend: Any, *, all_to_all: bool) -> None:
    group.backend = backend
    if backend.name() == "nccl":
        group.backend = nccl.Nccl(backend, group.device)
        group.warm_up(all_to_all=all_to_all)


@contextlib.contextmanager
def default_group_denied() -> Iterator[None]:
    """Under our agent there is none. So code that asks first must get the same answer under an engine."""
    real = dist.is_initialized
    if real():
        dist.is_initialized = lambda: False
    try:
        yield
    finally:
        dist.is_initialized = real


@contextlib.contextmanager
def default_group_hidden() -> Iterator[None]:
    """For code that does not ask. Workers run different batches, so its collectives would meet ours."""
    world, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    finally:
        dist.group.WORLD = world


def watch_engine_group(group: Group, status: WorkerStatus) -> None:
    """NCCL gives no error for a dead peer. The sign of one is that the engine stops those who wait for it."""

    def abort_when_lost(backend: nccl.Nccl) -> None:
        told = None
        while not group.broken.wait(0.2):
            if group.closed.is_set():
                return
            now = time.monotonic()
            told = told or (now if status.stop == Stop.LEAVE else None)
            overdue = told and now - max(told, group.held_up_since or now) > LAST_WAIT_SECONDS
            if overdue or torch_private.has_timed_out(backend):
                group.broken.set()
        backend.abort()

    for backend in (one.backend for one in group.family if isinstance(one.backend, nccl.Nccl)):
        threading.Thread(target=abort_when_lost, args=(backend,), name="nccl-abort", daemon=True).start()
