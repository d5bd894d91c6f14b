from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.config import units
from trainer.config.units import Interval, NodeRange


@pytest.mark.parametrize(
    ("parse", "typed", "meant"),
    [
        (units.parse_length, "10_000 steps", Interval(10_000, "steps")),
        (units.parse_length, "10,000 Steps", Interval(10_000, "steps")),
        (units.parse_length, "1e5steps", Interval(100_000, "steps")),
        (units.parse_length, "1.1k steps", Interval(1100, "steps")),
        (units.parse_length, "2M samples", Interval(2_000_000, "samples")),
        (units.parse_length, "0.1 epoch", Interval(Fraction(1, 10), "epochs")),
        (units.parse_warmup, "2.5 %", Interval(Fraction(5, 2), "percent")),
        (units.parse_period, "10%", Interval(10, "percent")),
        (units.parse_warmup, 0, Interval(0, "steps")),
        (units.parse_period, "5m", Interval(300, "seconds")),
        (units.parse_period, "5m samples", Interval(5_000_000, "samples")),
        (units.parse_seconds, "1h 30min", 5400),
        (units.parse_seconds, "12:00:00", 43200),
        (units.parse_seconds, "250ms", 0.25),
        (units.parse_seconds, 1e-5, 1e-5),
        (units.parse_bytes, "32Gi", 32 * 2**30),
        (units.parse_bytes, "1.5 GB", 1_500_000_000),
        (units.parse_nodes, 3, NodeRange(3, 3)),
        (units.parse_nodes, "2 - 4", NodeRange(2, 4)),
        (units.parse_nodes, "2:4", NodeRange(2, 4)),
    ],
)
def test_quantities_are_read_as_typed(parse, typed, meant):
    assert parse(typed) == meant


@pytest.mark.parametrize(
    ("parse", "typed", "advice"),
    [
        (units.parse_length, 10, "did you mean '10 steps' or '10 epochs'"),
        (units.parse_length, "101%", "at most 100%"),
        (units.parse_duration, "50%", "what percentages are shares of"),
        (units.parse_length, "0 steps", "more than zero"),
        (units.parse_length, "2.5 steps", "come whole"),
        (units.parse_length, "-1 epochs", "positive"),
        (units.parse_length, "1,500 epochs", "decimal mark"),
        (units.parse_length, "2h", "count steps, epochs or samples"),
        (units.parse_length, "1e99 steps", "at most"),
        (units.parse_period, "5M", "needs a unit"),
        (units.parse_period, "0s", "more than zero"),
        (units.parse_seconds, "4:30", "must be a time"),
        (units.parse_seconds, float("inf"), "must be a time"),
        (units.parse_seconds, True, "must be a time"),
        (units.parse_bytes, 32, "32Gi"),
        (units.parse_nodes, "4-2", "did you mean 2-4"),
        (units.parse_nodes, 0, "at least one"),
    ],
)
def test_impossible_or_ambiguous_quantities_get_advice(parse, typed, advice):
    with pytest.raises(ValueError, match=advice):
        parse(typed)


@settings(derandomize=True, deadline=None, database=None)
@given(st.fractions(min_value=0, max_value=10**9, max_denominator=10**9))
def test_an_interval_survives_being_written_exactly(amount):
    interval = Interval(amount, "epochs")
    assert units.parse_warmup(str(interval)) == interval


def test_only_a_count_of_one_is_singular():
    assert [units.number_of(count, "node") for count in (0, 1, 2)] == ["0 nodes", "1 node", "2 nodes"]
