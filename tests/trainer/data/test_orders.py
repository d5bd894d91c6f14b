"""The orders that are worked out for each position alone: a stream's lanes, and a huge dataset's shuffle."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.runs import assert_same_bits
from trainer import Source, Task
from trainer.config.model import Train
from trainer.data.orders import LANES, Lanes, Layout, permuted
from trainer.data.plan import DataPlan, SourceShape, share_of
from trainer.data.sources import shape_of
from trainer.data.streams import Streams

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def layout_of(counts):
    return Layout(np.cumsum([0, *counts]), 1000 * int(sum(counts)))


@seeded
@given(st.integers(1, 5000), st.integers(0, 2**63))
def test_a_feistel_order_is_a_permutation(length, key):
    assert sorted(permuted(np.arange(length), length, np.uint64(key))) == list(range(length))


@seeded
@given(st.lists(st.integers(1, 90), min_size=1, max_size=200), st.integers(1, 150), st.booleans())
def test_lanes_give_each_sample_once_whatever_the_sizes(counts, batch_size, drop_last):
    length, layout = sum(counts), layout_of(counts)
    shape = SourceShape(
        length, batch_size, 7, drop_last=drop_last and length >= batch_size, order=LANES, layout=layout
    )
    plan = DataPlan({"data": shape}, seed=1)
    steps = map(plan.step, range(1, plan.steps_per_epoch + 1))
    seen = [i for step in steps for n in range(step.micro_batches) for i in plan.micro_batch(step, n).indices]
    assert len(set(seen)) == len(seen) == shape.samples_per_epoch and set(seen) <= set(range(length))


def test_stored_runs_depend_on_these_numbers():
    assert permuted(np.arange(4), 10**9, np.uint64(5)).tolist() == [
        589476192,
        533676045,
        676166622,
        662876340,
    ]
    lanes = Lanes(layout_of([30, 7, 50] * 900), 12, 78_300, 5)
    assert lanes(np.array([0, 1, 13, 40_000, 78_299])).tolist() == [71576, 20275, 61595, 21258, 2161]


@pytest.mark.parametrize(("batch_size", "micro_batch_size"), [(256, 8), (96, 4), (1000, 50)])
@pytest.mark.parametrize("nodes", [2, 3, 7, 8])
def test_nodes_seldom_need_the_same_block(batch_size, micro_batch_size, nodes):
    layout = layout_of(np.random.RandomState(0).randint(20, 200, 1024))
    length = int(layout.edges[-1])
    shape = SourceShape(length, batch_size, micro_batch_size, order=LANES, layout=layout)
    plan, fetched = DataPlan({"data": shape}, 0), set()
    for step in map(plan.step, range(1, plan.steps_per_epoch + 1)):
        for node in range(nodes):
            for number in share_of(step.micro_batches, node, nodes):
                blocks = layout.edges.searchsorted(plan.micro_batch(step, number).indices, "right")
                fetched |= {(node, block) for block in blocks.tolist()}
    assert len(fetched) <= 1.15 * 1024


def test_a_billion_samples_take_no_table():
    source, train = Source(range(10**9)), Train(duration="1 epoch", batch_size=512)
    tracemalloc.start()
    plan = DataPlan({"data": shape_of(source, train, Streams(source.dataset))}, seed=0)
    batches = [plan.micro_batch(plan.step(step), 0).indices for step in (1, 10**6, plan.steps_per_epoch + 1)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**22
    assert len({index for batch in batches for index in batch}) == 3 * 512
    assert all(np.histogram(batch, 4, (0, 10**9))[0].min() > 90 for batch in batches)


class Squares(Task):
    def __init__(self):
        self.model, self.train_data = torch.nn.Linear(1, 1), torch.linspace(0, 1, 100)[:, None]

    def loss(self, batch, source):
        return (self.model(batch) - batch**2).square().mean()


def test_a_run_that_began_with_a_table_keeps_it_at_any_size(make_run, monkeypatch):
    make = partial(make_run, train={"schedule": {"name": "constant"}})
    calm, resumed, later = make(steps=15), make(steps=4), make(steps=15)
    for run in (calm, resumed):
        run.fit_task(Squares)
    monkeypatch.setattr("trainer.data.sources.LONGEST_TABLE", 10)
    resumed.change(train={"duration": "15 steps"})
    for run in (resumed, later):
        run.fit_task(Squares)
    assert_same_bits(resumed.state(), calm.state())
    assert not torch.equal(later.state()["model"]["weight"], calm.state()["model"]["weight"])
