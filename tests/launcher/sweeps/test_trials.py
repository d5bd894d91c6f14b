import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.spec.model import Spec
from launcher.sweeps.trials import plan_trials, trial_name
from tests.support.spec_files import SMALLEST, spec_file
from trainer.config.reading.composing import compose
from trainer.errors import ConfigError

RANDOM = """\
sweep:
  trials: 200
  random:
    train.optimizer.lr: {min: 1e-5, max: 1e-1, log: true}
    train.optimizer.weight_decay: {min: 0, max: 1}
    args.depth: {min: 1, max: 3}
    args.kind: [a, b]
"""


def trials(folder, text, *overrides, base=SMALLEST):
    return plan_trials(compose(Spec, spec_file(folder, base + text), overrides))


def test_a_grid_tries_every_combination_and_may_supply_what_the_spec_lacks(tmp_path):
    grid = "sweep: {grid: {train.batch_size: [4, 8, 8], train.optimizer: [sgd, adam], env.V: [1.10]}}"
    planned = trials(
        tmp_path, f"  optimizer: {{lr: 0.5}}\n{grid}", base=SMALLEST.replace("  batch_size: 8\n", "")
    )
    assert [(one.spec.name, one.spec.train.batch_size, one.spec.train.optimizer.name) for one in planned] == [
        (f"run-V_1.10-batch_size{size}-optimizer_{name}", size, name)
        for size in (4, 8)
        for name in ("sgd", "adam")
    ]
    assert {(one.spec.train.optimizer.lr, one.spec.env["V"]) for one in planned} == {(0.5, "1.10")}


def test_draws_fill_their_ranges_follow_the_seed_and_outlast_more_trials(tmp_path):
    drawn = [one.spec for one in trials(tmp_path, RANDOM)]
    decades = [math.floor(math.log10(spec.train.optimizer.lr)) for spec in drawn]
    assert all(35 < decades.count(decade) < 65 for decade in (-5, -4, -3, -2))
    assert len({spec.train.optimizer.weight_decay for spec in drawn}) > 150
    assert {(spec.args["depth"], spec.args["kind"]) for spec in drawn} == {
        (n, k) for n in (1, 2, 3) for k in "ab"
    }
    names = [one.spec.name for one in trials(tmp_path, RANDOM, "sweep.trials=3")]
    assert names == [spec.name for spec in drawn[:3]]
    # A later release must find the trials that this one has started.
    assert names[0] == "run-depth2-kind_b-lr0.000914-weight_decay0.86"
    assert trials(tmp_path, RANDOM, "sweep.trials=1", "sweep.seed=1")[0].spec.name != names[0]


def test_lists_that_hold_fewer_than_the_trials_are_drawn_once_each(tmp_path):
    assert len(trials(tmp_path, "sweep: {trials: 9, random: {train.seed: [1, 2]}}")) == 2


VALUES = st.one_of(
    st.text("a-_./é 1", max_size=4), st.floats(-1e20, 1e20), st.integers(), st.lists(st.integers(0, 11))
)


@settings(derandomize=True, deadline=None)
@given(st.tuples(VALUES, VALUES), st.tuples(VALUES, VALUES), st.sampled_from(["s", "s" * 100]))
def test_names_are_safe_and_differ_where_the_settings_do(first, second, sweep):
    one, other = (trial_name(sweep, {"args.a": a, "train.a": b}) for a, b in (first, second))
    assert re.fullmatch(r"[\w.-]{1,100}(?<!\.)", one, re.ASCII) and (one != other or first == second)


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        ("{}", "6: sweep: varies nothing"),
        (
            "\n  grid:\n    train.optimizer.lr:\n      - 1\n      - -1",
            "10: train.optimizer.lr (got -1): must be at least",
        ),
        ("\n  grid:\n    train.sead: [1]", "8: train.sead: unknown key; did you mean 'seed'?"),
        ("{grid: {train: {seed: [1]}}}", "write the key with dots: train.seed"),
        ("{grid: {train.seed: []}}", "must be a list of values"),
        ("{grid: {name: [a]}}", "is the same for all trials"),
        ("{grid: {env.HF_TOKEN: [unguessable]}}", "may hold a secret"),
        ("{grid: {args.api_key: [unguessable]}}", "looks like a secret"),
        ("{grid: {train.optimizer: [sgd], train.optimizer.lr: [1]}}", "is already set by 'train.optimizer'"),
        ("{random: {train.seed: [1]}}", "sweep.trials: is missing"),
        ("{trials: 2, random: {train.ema: {min: 0, max: 1, log: true}}}", "a `min` above 0"),
        ("{trials: 2, random: {train.ema: {low: 0, high: 1}}}", "must be a range such as"),
        ("{trials: 1000000000, random: {train.seed: [1]}}", "more than 1000 trials"),
        ("{grid: {train.seed: [1]}, halving: {}}", "needs a task with `validation.every`"),
    ],
)
def test_a_mistake_in_any_trial_is_found_before_the_first_starts(tmp_path, sweep, words):
    with pytest.raises(ConfigError) as caught:
        trials(tmp_path, f"sweep: {sweep}")
    assert words in str(caught.value) and "unguessable" not in str(caught.value)


def test_a_flag_changes_a_sweeps_values_but_not_the_key_itself(tmp_path):
    sweep = "sweep: {grid: {train.seed: [1, 2]}}"
    assert [one.spec.name for one in trials(tmp_path, sweep, "sweep.grid.train.seed=[5]")] == ["run-seed5"]
    with pytest.raises(ConfigError, match=r"--set train\.seed=5: train\.seed: is varied by the sweep"):
        trials(tmp_path, sweep, "train.seed=5")


def test_a_spec_may_drop_an_axis_of_its_base_but_not_give_it_a_value_that_would_be_ignored(tmp_path):
    (tmp_path / "base.yaml").write_text(SMALLEST + "sweep: {grid: {train.seed: [1, 2], train.ema: [0.9]}}")
    own = "extends: base.yaml\ntrain: {seed: 5}\n"
    with pytest.raises(ConfigError, match=r"spec\.yaml:2: train\.seed: is varied by the sweep"):
        trials(tmp_path, own, base="")
    (only,) = trials(tmp_path, own + "sweep: {grid: {train.seed: null}}", base="")
    assert (only.spec.name, only.spec.train.seed) == ("run-ema0.9", 5)
