import pytest

from tests.support.runs import merged
from trainer.config.model import Streaming
from trainer.streaming import settings


@pytest.fixture(autouse=True)
def places(tmp_path, monkeypatch):
    """Of the test's own. Each of `fit_on`'s workers has a cache, as if it were a node."""
    monkeypatch.setenv("NODE", "here")
    places = {"cache_dir": f"{tmp_path}/caches/$NODE", "prepared": str(tmp_path / "prepared")}
    with settings.using(settings.Settings(Streaming(**places))):
        yield places


@pytest.fixture
def streaming_run(make_run, places):
    shared = {"streaming": places, "train": {"schedule": {"name": "constant"}}}
    return lambda **changes: make_run(**merged(shared, changes))
