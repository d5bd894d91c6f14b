"""The result depends on the spec alone."""

import pytest
import torch
from torch.nn import functional

from tests.support.groups import fit_on, train_probe_on
from tests.support.runs import assert_same_bits
from tests.support.tasks.small import Deep, Tokens, plain_pytorch, tokens

SHAPES = [(1, 2), (2, 0), (3, 1), (7, 0)]
"""Workers and loader workers. A step has at most five micro-batches."""


def samples_by_step(run):
    """A step's micro-batches, in an order that does not depend on which worker noted its own first."""
    return sorted(line.split() for line in (run.notes / "samples").read_text().splitlines())


@pytest.mark.parametrize("bitwise", [False, True])
def test_any_number_of_workers_and_loader_workers_gives_the_same_run(make_run, bitwise):
    def train(workers, loader_workers):
        settings = {"bitwise": bitwise, "loader_workers": loader_workers}
        run = make_run(steps=20, train=settings, args={"note_samples": True}, validation={"every": "1 epoch"})
        return train_probe_on(workers, run)

    alone = train(1, 0)
    assert {source for _, source, *_ in samples_by_step(alone)} == {"first", "second"}
    for shape in SHAPES:
        run = train(*shape)
        assert samples_by_step(run) == samples_by_step(alone), shape
        assert [row["lr"] for row in run.history()] == [row["lr"] for row in alone.history()]
        for row, expected in zip(run.history("validation"), alone.history("validation"), strict=True):
            assert (row["scores"]["samples"], row["scores"]["each_once"]) == (37, 1)
            assert row["scores"] == (
                expected["scores"] if bitwise else pytest.approx(expected["scores"], abs=1e-5)
            )
        if bitwise:
            assert_same_bits(run.state(), alone.state())
        else:
            torch.testing.assert_close(run.state(), alone.state(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("workers", "bitwise", "shards"), [(1, False, 1), (3, False, 1), (3, True, 1), (4, False, 2)]
)
def test_it_matches_a_plain_full_batch_loop_with_wholly_masked_micro_batches(
    make_run, workers, bitwise, shards
):
    optimizer = {"lr": 0.05, "weight_decay": 0.1}
    settings = {"duration": "3 epochs", "batch_size": 8, "bitwise": bitwise, "optimizer": optimizer}
    run = make_run(train=settings | {"shards": shards}, logging={"every": "1 step"})
    assert fit_on(workers, Tokens, run.spec | {"args": {}}) == [0] * workers

    model, losses = plain_pytorch(12)
    torch.testing.assert_close(run.state()["model"], dict(model.state_dict()), rtol=1e-4, atol=1e-5)
    assert {row["step"]: row["terms"]["loss"] for row in run.history() if row["terms"]} == pytest.approx(
        losses, rel=1e-5
    )
    inputs, targets = tokens()
    whole_set = functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).item()
    assert run.status().validation == pytest.approx({"loss": whole_set}, rel=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_overlapping_buckets_give_the_same_sum_and_leave_unused_layers_alone(make_run, reentrant):
    states = []
    for workers in (1, 3):
        run = make_run(steps=6, train={"bitwise": False, "batch_size": 12})
        assert fit_on(workers, Deep, run.spec | {"args": {"reentrant": reentrant}}) == [0] * workers
        states.append(run.state())
    torch.testing.assert_close(*states)
    assert "0.weight" not in states[1]["optimizer"]


def test_bitwise_buckets_that_are_sent_during_the_backward_pass_keep_every_bit(make_run):
    states = []
    for workers in (1, 2, 3):  # Of seven micro-batches, some of three workers hold two subtrees.
        run = make_run(steps=4, train={"batch_size": 14})
        assert fit_on(workers, Deep, run.spec | {"args": {}}) == [0] * workers
        states.append(run.state())
    assert_same_bits(states[1:], [states[0]] * 2)
