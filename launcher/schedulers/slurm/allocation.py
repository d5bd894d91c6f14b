"""What the batch script becomes: `python -m ...allocation RUN SUBMISSION SCRIPT SRUN_ARGUMENT...`.

It runs on the batch host, outside any container. The run outlives a job through a successor that is queued
in advance, because a batch host that loses power gets no chance to requeue anything.
"""

import contextlib
import math
import os
import signal
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from components.lifecycle import exit_codes
from components.node_log import NodeLog
from launcher.schedulers.slurm import commands
from launcher.schedulers.slurm.commands import Job, SlurmError
from launcher.schedulers.slurm.plan import Plan, in_service, plan, release_times, was_cancelled
from launcher.schedulers.slurm.steps import Step, Watchdogs
from trainer.errors import FatalError
from trainer.run.admission import abandoned_outcome
from trainer.run.folder import Submission, open_submission
from trainer.run.records import Failure, Outcome
from trainer.storage import StorageError
from trainer.storage.publisher import Publisher

QUEUE_POLL_SECONDS = 30.0
"""The controller is shared, so it is asked this seldom unless something has happened."""
FOLDER_POLL_SECONDS = 1.0


class Allocation:
    def __init__(self, submission: Submission, script: str, srun_arguments: Sequence[str]) -> None:
        self._submission, self._script, self._srun_arguments = submission, script, srun_arguments
        self._nodes, self._recovery = submission.config.resources.nodes, submission.config.recovery
        self._id, self._restarts = int(os.environ["SLURM_JOB_ID"]), int(os.getenv("SLURM_RESTART_COUNT", "0"))
        self._name = os.environ["SLURM_JOB_NAME"].removesuffix(commands.MORE)
        hosts = commands.host_names(os.environ["SLURM_JOB_NODELIST"])
        # The batch host first, since a job that shrinks must keep it.
        hosts = sorted(hosts, key=lambda host: host != os.getenv("SLURMD_NODENAME"))
        self._steps = [Step(host, self._recovery.max_failures) for host in hosts]
        self._watchdogs = Watchdogs(self._name)
        self._wanted = self._nodes.max
        self._planned_for: object = None
        self._successor_nodes = 0
        self._may_shrink = True
        self._set_aside: dict[str, float] = {}
        """When this job learned of each, by SLURM's name for the node."""
        self._told_to_avoid: dict[int, set[str]] = {}
        self._next_look = self._next_review = self._next_look_for_bad_nodes = 0.0
        self._deadline = math.inf
        self._short_since: float | None = None
        self._signalled = self._over = False

    def run(self) -> None:
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "_signalled", True))
        _say(f"Job {self._id} starts on {', '.join(step.host for step in self._steps)}.")
        try:
            while not self._leaving or (
                any(s.srun for s in self._steps) and time.monotonic() < self._deadline
            ):
                self._tend()
                time.sleep(0.1)
        except Exception as error:
            # The successor would meet the same error, and so would its successor.
            self._fail(f"The batch script of job {self._id} failed: {error}")
            raise
        finally:
            self._wind_up()

    @property
    def _leaving(self) -> bool:
        return self._deadline < math.inf

    @property
    def _serving(self) -> list[Step]:
        return [step for step in self._steps if not step.set_aside]

    def _tend(self) -> None:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + FOLDER_POLL_SECONDS
            with contextlib.suppress(StorageError):
                self._look_at_folder()
                self._look_for_bad_nodes()
            self._watchdogs.tend([step.host for step in self._steps if self._leaving or not step.dismissed])
        for step in self._steps:
            if step.has_just_ended():
                self._next_review = 0.0
                self._note_exit(step)
        if self._signalled:
            self._leave("SLURM is about to end it")
        elif self._serving and all(step.left for step in self._serving if step.srun or not step.dismissed):
            self._leave("its agents have left")
        if not self._leaving and time.monotonic() >= self._next_review:
            self._next_review = time.monotonic() + QUEUE_POLL_SECONDS
            try:
                self._review()
            except SlurmError as error:
                _say(f"Will try again: {error}")
        for step in self._steps:
            step.start_if_due(self._srun_arguments)

    def _look_at_folder(self) -> None:
        requests = self._submission.requests()
        if requests.cancel or self._submission.outcome():
            self._over = True
            self._leave("the run is over")
        elif requests.nodes and requests.nodes != self._wanted:
            self._wanted, self._next_review = requests.nodes, 0.0

    def _look_for_bad_nodes(self) -> None:
        if time.monotonic() < self._next_look_for_bad_nodes:
            return
        self._next_look_for_bad_nodes = time.monotonic() + self._submission.storage.refresh_seconds
        found = {node.machine for node in self._submission.bad_nodes() if node.machine}
        if found == self._set_aside.keys():
            return
        self._set_aside = {host: self._set_aside.get(host, time.monotonic()) for host in found}
        self._next_review = 0.0
        for step in self._steps:
            was, step.set_aside = step.set_aside, step.host in found
            if step.set_aside and not was:
                news = f"Job {self._id} counts {step.host} as missing, since it is set aside."
                if step is self._steps[0]:
                    news += " As the batch host, it stays allocated until that job ends."
                self._tell_user(news)

    def _note_exit(self, step: Step) -> None:
        _say(f"The agent on {step.host} exited with code {step.restarts.code}.")
        if step.restarts.code == exit_codes.FAILED:
            self._fail(f"The agent on {step.host} ended the run, and could not record why.")
        else:  # Only the folder can say that the run is over: srun also exits with 0 when its node is lost.
            with contextlib.suppress(StorageError):
                self._look_at_folder()

    def _review(self) -> None:
        jobs = self._jobs()
        self._keep_off_bad_nodes([job for job in jobs if job.queued])
        if self._set_aside:
            jobs = [in_service(job, commands.host_names(job.hosts), self._set_aside) for job in jobs]
        own = next((job for job in jobs if job.id == self._id), None)
        if own is None or own.state == "RESIZING":
            return None
        if own.preempted or own.state == "COMPLETING":
            return self._leave("SLURM is ending it")
        self._forget_lost_hosts(commands.host_names(own.hosts))
        for step in self._steps:
            if step.restarts.exhausted:
                return self._fail(f"The agent on {step.host} keeps exiting with code {step.restarts.code}.")
        taken = [job.hosts for job in jobs if job.running]
        situation = (self._wanted, taken, set(self._set_aside))
        changed, oversized = self._planned_for != situation, self._successor_nodes > self._wanted
        todo = plan(own, jobs, self._wanted, changed=changed, oversized=oversized)
        self._shed(todo.keep)
        self._mind_the_minimum(todo.held)
        if not self._leaving:
            # One that has started meanwhile would take it for the user's cancel.
            commands.scancel(todo.cancel, "--state=PENDING")
            self._planned_for = situation
            self._queue(todo, taken)
        return None

    def _keep_off_bad_nodes(self, queued: Sequence[Job]) -> None:
        """A job for more nodes is queued anew instead, since it also asks for too few."""
        for job in queued:
            if not job.adds_nodes and self._told_to_avoid.get(job.id, set()) != self._set_aside.keys():
                try:
                    commands.exclude(job.id, self._excluded())
                    self._told_to_avoid[job.id] = set(self._set_aside)
                except SlurmError as error:  # If it gets such a node, it starts no agent there.
                    _say(f"Job {job.id} may be given a node that is set aside: {error}")

    def _excluded(self, *taken: str) -> str:
        directives = self._submission.record.spec["slurm"]["directives"]
        # SLURM refuses a job that both requires and excludes a node.
        required = commands.host_names(str(directives.get("nodelist") or "")) if self._set_aside else []
        bad = sorted(self._set_aside.keys() - required)
        return ",".join(str(hosts) for hosts in (*taken, *bad, directives.get("exclude")) if hosts)

    def _forget_lost_hosts(self, hosts: Sequence[str]) -> None:
        for step in [step for step in self._steps if step.host not in hosts]:
            _say(f"{step.host} is no longer part of job {self._id}.")
            self._steps.remove(step)
            if step.srun:
                step.srun.kill()
                step.srun.wait()

    def _shed(self, keep: int) -> None:
        if keep == 0 and self._serving:
            return self._leave("older jobs have all the nodes that are wanted")
        times, now = release_times([step.host for step in self._steps], self._set_aside), time.monotonic()
        due = [step for step in self._steps if times.get(step.host, math.inf) <= now]
        if due == self._steps:
            return self._leave("all its nodes are set aside")
        self._next_review = min([self._next_review, *(moment for moment in times.values() if moment > now)])
        for step in self._serving[:keep]:
            step.dismissed &= step.srun is not None  # A node that the job still holds is wanted again.
        for step in (*self._serving[keep:], *due):
            step.dismiss()
        staying = [step for step in self._steps if step.srun or not step.dismissed]
        if len(staying) < len(self._steps) and self._may_shrink:
            self._may_shrink = commands.shrink(self._id, [step.host for step in staying])
            if self._may_shrink:
                self._steps, self._next_review = staying, 0.0
            else:  # Ending the job instead could cost the run days in the queue.
                self._tell_user(
                    f"This cluster does not let job {self._id} shrink, so the nodes that have left stay "
                    "allocated and idle until it ends. To free them now, cancel, and submit with fewer nodes."
                )
        return None

    def _tell_user(self, text: str) -> None:
        """In `launcher logs`, as well as in the job's output."""
        # A writer of its own, or it would overwrite what was told before.
        writer = f"job-{self._id}-{uuid.uuid4().hex[:8]}"
        with contextlib.closing(Publisher(self._submission.run.storage)) as publisher:
            NodeLog(publisher, self._submission.number, writer).write("slurm", text)

    def _mind_the_minimum(self, held: int) -> None:
        """Too few nodes cannot train. They are given back before the workers would fail the run for it."""
        self._short_since = None if held >= self._nodes.min else self._short_since or time.monotonic()
        if self._short_since:
            give_up_at = self._short_since + self._recovery.min_nodes_timeout / 3
            self._next_review = min(self._next_review, give_up_at)
            if time.monotonic() >= give_up_at:
                self._leave("too few nodes are left")

    def _queue(self, todo: Plan, taken: Sequence[str]) -> None:
        if todo.queue_successor:
            self._queue_successor()
        if todo.queue_nodes:
            job = self._sbatch(
                f"--job-name={self._name}{commands.MORE}",
                f"--nodes=1-{todo.queue_nodes}",
                f"--exclude={self._excluded(*taken)}",
                f"--dependency=after:{self._id}",  # In place of one that the spec may give the first job.
            )
            _say(f"Job {job} is queued for up to {todo.queue_nodes} more nodes.")

    def _queue_successor(self) -> None:
        job = self._sbatch(
            f"--nodes={self._nodes.min}-{self._wanted}",
            f"--dependency=afterany:{self._id}",
            *([f"--exclude={excluded}"] if (excluded := self._excluded()) else []),
        )
        self._told_to_avoid[int(job)] = set(self._set_aside)
        self._successor_nodes = self._wanted
        _say(f"Job {job} is queued to follow job {self._id}.")

    def _sbatch(self, *options: str) -> str:
        return commands.sbatch(self._script, options, commands.environment_for_new_job())

    def _jobs(self) -> list[Job]:
        return commands.jobs_named(self._name, os.getuid())

    def _leave(self, why: str) -> None:
        if not self._leaving:
            _say(f"Job {self._id} stops, since {why}.")
            self._deadline = time.monotonic() + self._recovery.grace_period + 15
            with contextlib.suppress(SlurmError, StorageError):
                self._notice_scancel()
        for step in self._steps:
            step.dismiss(telling=not self._over)  # An agent learns from the folder how the run ends.

    def _notice_scancel(self) -> None:
        if not self._over and any(was_cancelled(j, self._restarts) for j in self._jobs() if j.id == self._id):
            _say(f"Job {self._id} was cancelled, and so is the run.")
            self._over = True
            self._cancel_queued_jobs()
            self._submission.request(cancel=True)

    def _fail(self, message: str) -> None:
        self._over = True
        self._leave("the run has failed")
        with contextlib.suppress(StorageError):
            self._submission.end(Outcome(state="failed", error=Failure(kind="lost", message=message)))

    def _cancel_queued_jobs(self) -> None:
        commands.scancel([job for job in self._jobs() if job.queued])

    def _wind_up(self) -> None:
        self._notice_scancel()
        others = [job for job in self._jobs() if job.id != self._id and not job.ended]
        if self._over:
            self._cancel_queued_jobs()
            if not any(job.running for job in others):
                self._submission.end(abandoned_outcome(self._submission))
        elif not any(job.running or (job.queued and not job.adds_nodes) for job in others):
            self._queue_successor()  # A limit on queued jobs may have refused it so far.
        else:
            self._keep_off_bad_nodes([job for job in others if job.queued])


def _say(text: str) -> None:
    print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}", flush=True)


def main(run_url: str, number: str, script: str, *srun_arguments: str) -> int:
    try:
        submission = open_submission(run_url, int(number), patience=600.0)
        Allocation(submission, Path(script).read_text(), srun_arguments).run()
        outcome = submission.outcome()
    except (FatalError, StorageError) as error:
        _say(str(error))
        return 1
    return exit_codes.FAILED if outcome and outcome.state == "failed" else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
