from pathlib import Path

import pytest
import torch

from tests.support.tasks.probe import Probe
from tests.support.tasks.small import Regression
from trainer import Source, Task
from trainer.errors import ConfigError
from trainer.run import identity
from trainer.run.catalog import Catalog
from trainer.training import workload


def test_a_key_that_a_later_version_adds_refuses_no_checkpoint(make_run, monkeypatch):
    run = make_run(steps=3)
    run.fit()
    monkeypatch.setattr(workload, "spec_identity", lambda config: identity.spec_identity(config) | {"new": 1})
    run.change(train={"duration": "4 steps"})
    assert run.fit().progress.step == 4
    assert Catalog(run.folder.storage).newest().identity["new"] == 1
    assert [event["step"] for event in run.events("restored")] == [3]


def test_a_source_that_is_gone_is_refused(make_run, monkeypatch):
    def with_one_renamed(task, *arguments, real=Probe.__init__, **options):
        real(task, *arguments, **options)
        task.train_data["third"] = task.train_data.pop("second")

    run = make_run(steps=3)
    run.fit()
    monkeypatch.setattr(Probe, "__init__", with_one_renamed)
    run.change(train={"duration": "4 steps"})
    with pytest.raises(ConfigError, match=r"length of train_data\['second'\] was 23 and is now absent"):
        run.fit()


def test_a_smaller_micro_batch_is_allowed_without_bitwise(make_run):
    settings = {"micro_batch_size": 5, "schedule": {"name": "constant"}}
    run, whole = make_run(steps=4, train=settings), make_run(steps=8, train=settings)
    run.fit_task(Regression)
    whole.fit_task(Regression)
    run.change(train={"duration": "8 steps", "micro_batch_size": 2})
    with pytest.raises(ConfigError, match=r"Without train\.bitwise, a smaller micro-batch is allowed"):
        run.fit_task(Regression)
    run.change(train={"bitwise": False})
    run.fit_task(Regression)

    (event,) = run.events("micro-batch-changed")
    assert "train.micro_batch_size was 5 and is now 2" in event["message"]
    torch.testing.assert_close(run.state(), whole.state(), rtol=1e-4, atol=1e-5)


class Mixture(Task):
    def __init__(self, seen, lengths, weights):
        self.model, self.seen = torch.nn.Linear(1, 1), Path(seen)
        self.train_data = {name: Source(range(lengths[name]), weights[name]) for name in lengths}

    def loss(self, batch, source):
        with self.seen.open("a") as file:
            file.writelines(f"{source} {index}\n" for index in batch.tolist())
        return self.model.bias.square().sum()


def test_new_data_needs_its_flag_is_recorded_and_leaves_other_sources_where_they_stood(make_run):
    def go(run, steps, data, **settings):
        run.change(train={"duration": f"{steps} steps", "allow_new_data": False, **settings})
        return run.fit_task(Mixture, seen=str(run.notes / "seen"), **data).progress

    def seen(run, source):
        return [int(line.split()[1]) for line in run.noted("seen") if line.startswith(source)]

    old = {"lengths": {"a": 200, "b": 30}, "weights": {"a": 1, "b": 1}}
    new = {"lengths": {"a": 200, "b": 50, "c": 10}, "weights": {"a": 3, "b": 2, "c": 1}}
    run, straight, unchanged = (make_run(train={"schedule": {"name": "constant"}}) for _ in range(3))
    go(unchanged, 100, old)
    for one in (run, straight):
        go(one, 10, old)
    of_b = len(seen(run, "b"))
    with pytest.raises(ConfigError, match=r"\['b'\] was 30 and is now 50.*--set train\.allow_new_data=true"):
        go(run, 25, new)
    go(run, 25, new, allow_new_data=True)
    assert go(run, 50, new).samples == len(run.noted("seen")) == 500
    go(straight, 50, new, allow_new_data=True)

    (event,) = run.events("data-changed")
    assert event["step"] == 10 and "the weight of train_data['a'] was 1.0 and is now 3.0" in event["message"]
    assert run.noted("seen") == straight.noted("seen")
    assert seen(run, "a") == seen(unchanged, "a")[: len(seen(run, "a"))]
    assert sorted(seen(run, "b")[of_b : of_b + 50]) == list(range(50))
    assert run.history()[-1]["epoch"] == pytest.approx(10 / 23 + 40 / 26)
