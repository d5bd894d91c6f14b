"""SLURM's client commands. None of them needs root or an accounting database."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainer.errors import ConfigError, FatalError

MORE = "-more"
"""Ends the name of a job that adds nodes to a running one."""

_FIELDS = (
    "JobID",
    "Name",
    "State",
    "NumNodes",
    "NodeList",
    "Dependency",
    "PreemptTime",
    "RestartCnt",
    "Reason",
)
_ENDED = {
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "PREEMPTED", "NODE_FAIL"),
    *("BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY", "REVOKED"),
}
_PATIENCE_SECONDS = 120
_OF_A_JOB = ("SLURM_", "SLURMD_", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_OF_THE_USER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


class SlurmError(FatalError):
    """A command failed. The message is SLURM's own."""


@dataclass(frozen=True)
class Job:
    id: int
    state: str
    nodes: int = 1
    hosts: str = ""
    """In SLURM's short form, such as `n[1-3]`."""
    adds_nodes: bool = False
    follows: int | None = None
    """The job whose end it waits for."""
    preempted: bool = False
    restarts: int = 0
    reason: str = "None"

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    @property
    def running(self) -> bool:
        return self.state == "RUNNING"

    @property
    def queued(self) -> bool:
        return self.state in ("PENDING", "CONFIGURING")


def call(
    *command: str, script: str = "", env: Mapping[str, str] | None = None, cwd: str | None = None
) -> str:
    if env is None:  # A user's defaults for these commands would filter what they see.
        env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_", "SINFO_"))}
    try:
        done = subprocess.run(
            command, input=script, env=env, cwd=cwd, capture_output=True, text=True, timeout=_PATIENCE_SECONDS
        )
    except FileNotFoundError:
        raise ConfigError(f"{command[0]} is not on PATH. Run this on a login node of the cluster.") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} gave no answer within {_PATIENCE_SECONDS} s.") from None
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"{command[0]} exited with code {done.returncode}.")
    return done.stdout


def environment_for_new_job() -> dict[str, str]:
    """Ours, less what belongs to a job that we run in: srun would take its CPUs and memory for options."""
    if "SLURM_JOB_ID" not in os.environ:
        return dict(os.environ)
    return {k: v for k, v in os.environ.items() if k in _OF_THE_USER or not k.startswith(_OF_A_JOB)}


def sbatch(script: str, options: Sequence[str], env: Mapping[str, str], cwd: str | None = None) -> str:
    """The job's id, unless it was only a test."""
    answer = call("sbatch", "--parsable", *options, script=script, env=env, cwd=cwd)
    # A site's wrapper may print before it, and a federation adds `;cluster`.
    return answer.strip().rpartition("\n")[2].partition(";")[0]


def jobs_named(name: str, user: int) -> list[Job]:
    """A submission's jobs, the oldest first. SLURM forgets one some minutes after its end."""
    listed = call(
        *("squeue", "--noheader", "--all", "--states=all", f"--user={user}", f"--name={name},{name}{MORE}"),
        f"--Format={','.join(f'{field}:|' for field in _FIELDS)}",
    )
    return sorted(map(parse_job, listed.splitlines()), key=lambda job: job.id)


def parse_job(line: str) -> Job:
    fields = line.strip().removesuffix("|").split("|", len(_FIELDS) - 1)
    number, name, state, nodes, hosts, dependency, preempted, restarts, reason = fields
    follows = dependency.removeprefix("afterany:").partition("(")[0]
    return Job(
        id=int(number),
        state=state,
        nodes=int(nodes.partition("-")[0]),
        hosts=hosts,
        adds_nodes=name.endswith(MORE),
        follows=int(follows) if follows.isdecimal() else None,
        preempted=preempted[:1].isdigit(),
        restarts=int(restarts),
        reason=reason,
    )


def scancel(jobs: Sequence[Job], *options: str) -> None:
    if jobs:
        call("scancel", "--quiet", *options, *(str(job.id) for job in jobs))


def host_names(hosts: str) -> list[str]:
    return call("scontrol", "show", "hostnames", hosts).split() if hosts else []


def shrink(job: int, hosts: Sequence[str]) -> bool:
    """False if the site forbids it, as with `SchedulerParameters=disable_job_shrink`."""
    with tempfile.TemporaryDirectory() as folder:  # scontrol leaves two scripts in its working directory.
        try:
            call("scontrol", "update", f"JobId={job}", f"NodeList={','.join(hosts)}", cwd=folder)
        except SlurmError as error:
            if "not supported" not in str(error) and "permission denied" not in str(error):
                raise
            return False
    return True


def exclude(job: int, hosts: str) -> None:
    """Replaces what a queued job excludes. It keeps its place in the queue."""
    call("scontrol", "update", f"JobId={job}", f"ExcNodeList={hosts}")
