"""A slow worker gets less work, which under `bitwise` changes no bit."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.groups import as_own_node, fit_on
from tests.support.runs import assert_same_bits
from tests.support.tasks.ailing import Ailing
from trainer.data.shares import shares_of
from trainer.loop import balancer
from trainer.loop.balancer import better_paces, useless_among


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(1, 7), st.lists(st.floats(0.1, 10), min_size=1, max_size=3).map(tuple))
def test_shares_cover_the_step_in_order_and_no_others_are_quicker(items, paces):
    def seconds(counts):
        return max(count * pace for count, pace in zip(counts, paces, strict=True))

    shares = shares_of(items, len(paces), paces)
    assert [index for share in shares for index in share] == list(range(items)) and 0 in shares[0]
    others = itertools.product(range(items + 1), repeat=len(paces))
    assert seconds(map(len, shares)) == min(seconds(one) for one in others if sum(one) == items and one[0])


def test_shares_change_only_for_a_real_gain_and_go_back_to_even():
    slow = (0.1, 0.1, 0.1, 0.3)
    assert better_paces((), slow, 20) == slow
    assert [len(share) for share in shares_of(20, 4, slow)] == [6, 6, 6, 2]
    assert better_paces((), (0.1, 0.1, 0.1, 0.105), 200) == ()
    assert better_paces((), (1e-4, 1e-4, 1e-4, 3e-4), 20) == ()
    assert better_paces(slow, (0.1, 0.11, 0.1, 0.29), 20) == slow
    assert better_paces(slow, (0.1,) * 4, 20) == ()


def test_a_worker_is_useless_only_if_it_is_slow_and_one_micro_batch_is_too_much():
    assert useless_among((0.1, 0.1, 0.1, 0.3), 4, usual=0.1) == {3}
    assert useless_among((0.1, 0.1, 0.1, 0.3), 20, usual=0.1) == set()
    assert useless_among((0.1, 0.1, 0.1, 0.11), 2, usual=0.1) == set()


def reviewing_often():
    as_own_node()
    balancer.SECONDS_PER_REVIEW = 0


def test_a_slow_rank_0_keeps_one_micro_batch_and_no_bit_changes(make_run):
    run, calm, plain = make_run(steps=12), make_run(steps=12), make_run(steps=12, train={"bitwise": False})
    for one in (run, plain):
        spec = one.spec | {"args": {"ailment": "slow", "nodes": ["node0"]}}
        assert fit_on(2, Ailing, spec, reviewing_often) == [0, 0]
    calm.fit_task(Ailing)
    assert (run.events("balanced")[0]["shares"], plain.events("balanced")) == ([1, 4], [])
    assert_same_bits(run.state(), calm.state())


def test_without_bitwise_it_is_opt_in_and_changes_only_the_rounding(make_run):
    run, calm = make_run(steps=12, train={"bitwise": False, "balance": True}), make_run(steps=12)
    spec = run.spec | {"args": {"ailment": "slow", "nodes": ["node1"]}}
    assert fit_on(2, Ailing, spec, reviewing_often) == [0, 0]
    calm.fit_task(Ailing)
    assert run.events("balanced")[0]["shares"] == [5, 0]
    torch.testing.assert_close(run.state()["model"], calm.state()["model"])
