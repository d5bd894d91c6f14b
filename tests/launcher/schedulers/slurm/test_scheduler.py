import os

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


@pytest.mark.parametrize(
    ("in_a_job", "passed_on"),
    [(True, ["SLURM_CONF=x"]), (False, ["SLURM_CONF=x", "SLURM_CPU_BIND=x", "SLURM_MEM_PER_CPU=x"])],
)
def test_a_submit_from_an_interactive_job_does_not_pass_its_shape_on(
    tmp_path, monkeypatch, in_a_job, passed_on
):
    refusing = tmp_path / "sbatch"
    refusing.write_text("#!/bin/sh\nenv | grep ^SLURM_ >&2; exit 1\n")
    refusing.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    for name in ["SLURM_CONF", "SLURM_CPU_BIND", "SLURM_MEM_PER_CPU", *["SLURM_JOB_ID"] * in_a_job]:
        monkeypatch.setenv(name, "x")
    with pytest.raises(ConfigError, match="did not take the job") as caught:
        SlurmScheduler().check(launch_in(tmp_path))
    assert sorted(str(caught.value).splitlines()[1:]) == passed_on
