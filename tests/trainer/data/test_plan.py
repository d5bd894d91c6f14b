import itertools
from collections import Counter
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer import Source
from trainer.config import Interval
from trainer.config.model import Train
from trainer.data.plan import DataPlan, SourceShape, share_of, validation_batches
from trainer.data.sources import shape_of
from trainer.distributed.bitwise import finish_tree, subtrees

ORDER = [7, 5, 1, 2, 3, 6, 0, 4]
"""A stored run resumes on the samples that it would have had, so this may never change."""

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
shapes = st.builds(SourceShape, st.integers(1, 60), st.integers(1, 20), st.integers(1, 20), st.floats(0.2, 5))


def samples_of(plan, step):
    planned = plan.step(step)
    return [plan.micro_batch(planned, index).indices for index in range(planned.micro_batches)]


@seeded
@given(shapes)
def test_each_epoch_has_every_sample_once_in_micro_batches_of_even_size(shape):
    plan = DataPlan({"data": shape}, seed=1)
    for epoch in range(2):
        steps = [samples_of(plan, epoch * plan.steps_per_epoch + i + 1) for i in range(plan.steps_per_epoch)]
        assert sorted(index for step in steps for micro in step for index in micro) == list(
            range(shape.length)
        )
        for sizes in ([len(micro) for micro in step] for step in steps):
            assert max(sizes) <= min(shape.micro_batch_size, min(sizes) + 1)


@seeded
@given(st.dictionaries(st.sampled_from("abcd"), shapes, min_size=2))
def test_a_mixture_gives_each_source_its_share_and_any_step_can_be_asked_first(sources):
    plan = DataPlan(sources, seed=3)
    steps = [plan.step(step) for step in range(1, 385)]
    turns = Counter(step.source for step in steps)
    for name, shape in sources.items():
        assert abs(turns[name] - 384 * shape.weight / sum(s.weight for s in sources.values())) < len(sources)
    assert list(itertools.accumulate(step.samples for step in steps)) == [
        plan.samples_after(s) for s in range(1, 385)
    ]
    assert samples_of(DataPlan(sources, seed=3), 300) == samples_of(plan, 300)


def test_the_order_changes_with_the_epoch_and_the_seed_and_never_with_a_release():
    def plan(seed):
        return DataPlan({"data": SourceShape(8, 8, 8)}, seed)

    assert samples_of(plan(0), 1) == [ORDER]
    assert samples_of(plan(0), 2) != [ORDER] != samples_of(plan(1), 1)


@pytest.mark.parametrize(
    ("amount", "unit", "steps"),
    [
        (7, "steps", 7),
        (2, "epochs", 8),
        ("0.3", "epochs", 2),
        (32, "samples", 4),
        (33, "samples", 5),
        (0, "steps", 0),
    ],
)
def test_a_length_is_the_first_step_that_reaches_it(amount, unit, steps):
    assert DataPlan({"data": SourceShape(32, 10, 10)}, 0).steps_in(Interval(Fraction(amount), unit)) == steps


def test_a_huge_run_is_planned_without_walking_through_it():
    plan = DataPlan({"a": SourceShape(10**12, 512, 8), "b": SourceShape(10**11, 512, 8)}, 0)
    assert plan.steps_in(Interval(Fraction(512 * 10**8), "samples")) == 10**8


@seeded
@given(st.integers(1, 200), st.integers(1, 30), st.none() | st.integers(1, 300))
def test_validation_has_no_sample_twice_and_none_missing(length, size, cap):
    indices = [index for batch in validation_batches("set", length, size, cap, 0) for index in batch.indices]
    assert len(set(indices)) == len(indices) == min(length, cap or length)


@seeded
@given(st.integers(1, 40), st.integers(1, 50))
def test_the_gradient_tree_adds_in_one_order_however_it_is_shared(leaves, workers):
    values = torch.randn(leaves, 64, generator=torch.Generator().manual_seed(0)) * 1e3

    def total(span):
        return finish_tree(span, {(index, index + 1): values[index].clone() for index in range(*span)})

    shares = [share_of(leaves, rank, workers) for rank in range(workers)]
    assert [index for share in shares for index in share] == list(range(leaves)) and 0 in shares[0]
    held = {span: total(span) for share in shares for span in subtrees((0, leaves), share.start, share.stop)}
    assert torch.equal(finish_tree((0, leaves), held), total((0, leaves)))


def test_weighted_samples_are_drawn_in_proportion_and_anew_each_epoch():
    source = Source(range(4000), sample_weights=[0, 1, 3, 4] * 1000)
    plan = DataPlan({"data": shape_of(source, Train(duration="1 step", batch_size=4000))}, seed=0)
    first, second = (plan.micro_batch(plan.step(step), 0).indices for step in (1, 2))
    shares = [sum(index % 4 == kind for index in first) / 4000 for kind in range(4)]
    assert shares[0] == 0 and shares == pytest.approx([0, 1 / 8, 3 / 8, 4 / 8], abs=0.025)
    assert first != second


def test_percentages_are_shares_of_the_runs_steps():
    plan = DataPlan({"data": SourceShape(50, 10, 10)}, 0, Interval(Fraction(6), "epochs"))
    assert plan.steps_in(Interval(Fraction(5), "percent")) == 2
    assert [step for step in range(31) if plan.is_due(step, Interval(Fraction(25), "percent"))] == [
        8,
        15,
        23,
        30,
    ]


def test_lengths_count_on_through_a_change_of_data():
    earlier = DataPlan({"data": SourceShape(40, 10, 10)}, 0)
    plan = DataPlan({"data": SourceShape(95, 10, 10)}, 0, Interval(Fraction(3), "epochs"), earlier, start=6)
    assert (plan.steps_in(Interval(Fraction(1), "epochs")), plan.total_steps) == (4, 6 + 15)
    assert [plan.samples_after(step) for step in (5, 6, 16)] == [50, 60, 155]
    assert plan.steps_in(Interval(Fraction(156), "samples")) == 17
