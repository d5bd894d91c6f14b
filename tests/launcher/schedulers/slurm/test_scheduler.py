import pytest

from launcher.schedulers.base import JobState
from launcher.schedulers.slurm.commands import Job, parse_job
from launcher.schedulers.slurm.scheduler import SlurmScheduler, state_of
from tests.support.launches import launch_in
from trainer.errors import ConfigError


def test_a_successor_that_waits_its_turn_is_no_reason(tmp_path):
    jobs = [Job(1, "RUNNING"), parse_job("2|run|PENDING|1||afterany:1(unfulfilled)|N/A|0|Dependency|")]
    assert state_of(jobs, tmp_path / "log") == JobState(alive=True)


def test_a_queued_job_gives_its_reason(tmp_path):
    jobs = [Job(1, "TIMEOUT"), Job(2, "PENDING", reason="Priority")]
    assert state_of(jobs, tmp_path / "log") == JobState(True, "job 2 is PENDING (Priority)")


def test_a_machine_without_slurm_says_where_to_submit(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=r"sbatch is not on PATH.*login node"):
        SlurmScheduler().check(launch_in(tmp_path))
