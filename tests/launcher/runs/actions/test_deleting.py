import os

import pytest

from tests.support.commands import invoke
from tests.support.spec_files import SMALLEST, write
from tests.support.written_runs import ended, new_submission
from trainer.errors import ConfigError
from trainer.storage import open_storage


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run", "run2"):
        ended(new_submission(tmp_path / "runs", name), {})
    return tmp_path / "runs"


def test_it_asks_first_and_touches_nothing_outside(runs, tmp_path):
    write(tmp_path, {"data/precious": "x", "run/__init__.py": ""})
    (runs / "run/linked").symlink_to(tmp_path / "data")
    (runs / "run/file").symlink_to(tmp_path / "data/precious")
    for answer in ("n\n", "\n", ""):
        assert invoke("delete", "run", input=answer).exit_code == 1 and (runs / "run/file").exists()
    assert invoke("delete", "run", input="y\n").exit_code == 0
    assert list(runs.iterdir()) == [runs / "run2"]
    assert (tmp_path / "data/precious").exists() and (tmp_path / "run/__init__.py").exists()


def test_a_live_run_and_what_is_no_run_are_refused(runs):
    new_submission(runs, "live")
    for reference, words in (("live", "is live"), ("runs", "neither"), (".", "neither")):
        with pytest.raises(ConfigError, match=words):
            invoke("delete", reference, input="n\n")
    assert len(list(runs.iterdir())) == 3


def test_a_folder_that_holds_more_than_the_run_is_refused(runs):
    ended(new_submission(runs / "run", "inner"), {})
    os.utime(write(runs, {"run2/train.csv": ""}) / "run2/train.csv", (0, 0))
    for name, words in (("run", "also holds the run inner"), ("run2", r"train\.csv, which is older")):
        with pytest.raises(ConfigError, match=words):
            invoke("delete", name, "--yes")


def test_a_name_is_found_through_the_specs_nearby_unless_that_is_ambiguous(runs, tmp_path):
    for place in ("a", "b"):
        ended(new_submission(tmp_path / place, "twice"), {})
        write(tmp_path, {f"configs/{place}.yaml": f"{SMALLEST}storage: ../{place}", "other.yml": "- 1"})
    with pytest.raises(ConfigError, match=r"a/twice or .*b/twice"):
        invoke("delete", "twice", "--yes")
    invoke("delete", "a/twice", "--yes")
    assert f"{tmp_path}/b/twice" in invoke("status", "twice").stdout


def test_in_a_bucket_it_spares_a_run_whose_name_starts_alike(moto_bucket):
    for name in ("run", "run2"):
        ended(new_submission(moto_bucket.url, name), {})
    invoke("delete", f"{moto_bucket.url}/run", "--yes")
    assert {entry.key.partition("/")[0] for entry in open_storage(moto_bucket.url).list()} == {"run2"}
