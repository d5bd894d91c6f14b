import pytest

from tests.support.tasks.probe import Probe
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
