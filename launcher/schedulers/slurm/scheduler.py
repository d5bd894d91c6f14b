"""Submits the first job of a submission, and follows all of them by their shared name."""

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.schedulers.base import Finding, JobState, Launch, Scheduler
from launcher.schedulers.slurm import commands
from launcher.schedulers.slurm.commands import Job, SlurmError
from launcher.schedulers.slurm.script import directives, job_name, log_stem, render_script
from trainer.errors import ConfigError
from trainer.run.folder import Submission

REUSE_SECONDS = 3.0
"""How long an answer of squeue serves a command that polls."""

_VARIABLES_OF_DIRECTIVES = {"time": "SBATCH_TIMELIMIT", "mem": "SBATCH_MEM_PER_NODE"}


class SlurmScheduler(Scheduler):
    sees_workdir = True

    def __init__(self) -> None:
        self._answers: dict[str, tuple[float, list[Job]]] = {}

    def check(self, launch: Launch) -> None:
        _test(launch)

    def doctor(self, launch: Launch | None) -> Iterator[Finding]:
        yield Finding("ok", f"Found {commands.call('sbatch', '--version').strip()}.")
        partitions = commands.call("sinfo", "--noheader", "--format=%P (%D nodes, gres %G)").splitlines()
        yield Finding("ok", f"The controller answers. Partitions: {', '.join(partitions)}.")
        if launch and launch.spec.image and not launch.spec.slurm.container:
            remedy = "Set slurm.container to apptainer or pyxis to use it."
            yield Finding("warning", "The run would use this environment, not `image`.", remedy)
        if launch and (doubt := _test(launch)):
            yield Finding("warning", doubt, "Compare `resources` and `slurm` with what `sinfo -Nl` shows.")
        elif launch:
            yield Finding("ok", "SLURM would take the job.")

    def render(self, launch: Launch) -> str:
        return render_script(launch)

    def submit(self, launch: Launch, submission: Submission) -> dict[str, Any]:
        stem = log_stem(launch)
        try:
            stem.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"Cannot make {stem.parent}: {error.strerror}. Set slurm.log_dir.") from error
        return {"job": int(_sbatch(launch)), "name": job_name(launch), "user": os.getuid(), "log": str(stem)}

    def status(self, submission: Submission, handle: dict[str, Any]) -> JobState:
        asked, jobs = self._answers.get(handle["name"], (0.0, []))
        if not jobs or time.monotonic() - asked > REUSE_SECONDS:
            jobs = commands.jobs_named(handle["name"], handle["user"])
            self._answers[handle["name"]] = (time.monotonic(), jobs)
        return state_of(jobs, Path(f"{handle['log']}.log"))

    def cancel(self, submission: Submission, handle: dict[str, Any]) -> None:
        """Jobs that train see the request, and get all of their grace period, which scancel would cut."""
        jobs = commands.jobs_named(handle["name"], handle["user"])
        trained = submission.progress() is not None
        commands.scancel([job for job in jobs if not job.ended and not (trained and job.running)])

    def scale(self, submission: Submission, handle: dict[str, Any], nodes: int) -> None:
        """The running jobs follow the request in the run's folder. They have the submitter's environment."""

    def logs(self, submission: Submission, handle: dict[str, Any]) -> Iterable[str]:
        stem = Path(handle["log"])
        for path in sorted(stem.parent.glob(f"{stem.name}*.log"), reverse=True):
            yield from _last_lines(path, 200)


def state_of(jobs: Sequence[Job], log: Path) -> JobState:
    if alive := [job for job in jobs if not job.ended]:
        ids = {job.id for job in alive}
        waiting = [job for job in alive if not job.running and job.follows not in ids]
        return JobState(alive=True, reason="; ".join(map(_describe, waiting)) or None)
    last = next((job for job in reversed(jobs) if not job.adds_nodes), None)
    if last is None and log.parent.is_dir() and not log.exists():
        # Had it started, there would be output. Only a cancel takes a job out of the queue before that.
        return JobState(alive=False, reason="its job left the queue without starting", cancelled=True)
    words = _describe(last) if last else "SLURM has forgotten its jobs"
    if output := _last_lines(log, 5):
        words += f". {log} ends with:\n" + "\n".join(output)
    return JobState(alive=False, reason=words, cancelled=last is not None and last.state == "CANCELLED")


def _describe(job: Job) -> str:
    purpose = " for more nodes" if job.adds_nodes else ""
    reason = "" if job.reason == "None" else f" ({job.reason})"
    return f"job {job.id}{purpose} is {job.state}{reason}"


def _last_lines(path: Path, count: int) -> list[str]:
    try:
        with path.open(errors="replace") as lines:
            return [line.rstrip() for line in deque(lines, count)]
    except OSError:
        return []


def _test(launch: Launch) -> str | None:
    """Raises for a refusal. A test also fails for nodes that are merely down, which a real job waits for."""
    try:
        _sbatch(launch, "--test-only")
    except ConfigError as error:
        if "not available" in str(error) or "busy" in str(error):
            return f"The job could not start now: {str(error).splitlines()[-1]}"
        raise
    return None


def _sbatch(launch: Launch, *options: str) -> str:
    """Secrets travel in the job's environment, which SLURM keeps from other users."""
    script = render_script(launch)
    # To sbatch, its variables outrank a script's directives.
    rivals = {
        _VARIABLES_OF_DIRECTIVES.get(name, f"SBATCH_{name.upper().replace('-', '_')}")
        for name in directives(launch)
    }
    environment = {k: v for k, v in commands.environment_for_new_job().items() if k not in rivals}
    try:
        return commands.sbatch(script, options, environment | launch.spec.secrets(), str(launch.workdir))
    except SlurmError as error:
        raise ConfigError(f"SLURM did not take the job:\n{error}") from None
