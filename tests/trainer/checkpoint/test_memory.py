"""What a snapshot costs a node in host memory."""

import gc
from types import SimpleNamespace

import pytest
import torch

from trainer.checkpoint import saver as saver_module
from trainer.checkpoint.saver import Saver
from trainer.config.model import Checkpoint
from trainer.distributed.group import Group
from trainer.run.catalog import Manifest
from trainer.tensors.pinning import pinned_bytes

STATE = {str(index): torch.ones(300_000) for index in range(32)}
BYTES = sum(tensor.nbytes for tensor in STATE.values())


@pytest.fixture
def node(monkeypatch):
    """Eight savers in the middle of a permanent save, and the events that they record."""
    monkeypatch.setattr(saver_module, "Upload", lambda *_, **__: SimpleNamespace(abandon=lambda: None))
    events = []
    destination = SimpleNamespace(events=SimpleNamespace(record=lambda kind, *_, **__: events.append(kind)))
    facts = {"best": {}, "validation": {}, "identity": {}, "objects": ()}
    draft = Manifest(generation=1, step=5, serial=0, time=0, permanent=True, **facts)
    savers = [Saver(destination, Checkpoint(), lambda: None) for _ in range(8)]
    for rank, saver in enumerate(savers):
        saver.save(Group(rank=rank, local_rank=rank, size=8), STATE, draft, (5, -1))
    return savers, events


def regroup(savers):
    summaries = [saver.summary() for saver in savers]
    for rank, saver in enumerate(savers):
        saver.regroup(Group(rank=rank, size=len(savers), generation=2), summaries)
    return [saver.in_flight is not None for saver in savers]


def test_two_workers_of_a_node_hold_a_whole_copy_and_the_others_their_share(node):
    held = [sum(map(len, saver.memory.buffers)) / BYTES for saver in node[0]]
    assert held == pytest.approx([1, 1] + [1 / 8] * 6, rel=0.01)


def test_either_of_the_two_finishes_the_save_and_the_loss_of_both_is_reported(node):
    savers, events = node
    assert (regroup(savers[1:]), events) == ([True] * 7, [])
    assert (regroup(savers[2:]), events) == ([False] * 6, ["checkpoint-lost"])


def test_exactly_the_bytes_that_are_needed_are_pinned_for_as_long_as_they_are_held(monkeypatch):
    pinned = {}
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, _: pinned.update({address: size}) or 0,
        cudaHostUnregister=pinned.pop,
    )
    for name, value in {"cudart": lambda: runtime, "check_error": int, "current_device": lambda: -1}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    buffer = pinned_bytes(2**20 + 1)
    assert (pinned, buffer.data_ptr() % 4096) == ({buffer.data_ptr(): 2**20 + 1}, 0)
    del buffer
    gc.collect()
    assert not pinned
