"""What a running job should do about its submission's jobs. These decisions are pure.

The oldest running job leads. It keeps a successor queued behind itself, and since a job cannot grow, it
queues another job for the nodes that are missing.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from launcher.schedulers.slurm.commands import Job

_NOT_A_CANCEL = ("TimeLimit", "NodeDown", "Preempted", "InactiveLimit")
SECONDS_BEFORE_RELEASE = 60.0
"""How long a node that is set aside stays, so that Prometheus gets to see it."""


@dataclass(frozen=True)
class Plan:
    keep: int
    """How many of its own nodes the job keeps."""
    held: int
    """The nodes of all running jobs."""
    cancel: tuple[Job, ...] = ()
    queue_successor: bool = False
    queue_nodes: int = 0


def plan(own: Job, jobs: Sequence[Job], wanted: int, *, changed: bool, oversized: bool = False) -> Plan:
    """With `changed`, the jobs that were queued to add nodes ask for the wrong ones.

    With `oversized`, the successor asks for more nodes than are wanted, and might be unable to give any back.
    """
    running = [job for job in jobs if job.running]
    older = sum(job.nodes for job in running if job.id < own.id)
    keep, held = max(0, min(own.nodes, wanted - older)), sum(job.nodes for job in running)
    if any(job.id < own.id for job in running):
        return Plan(keep, held)
    queued = [job for job in jobs if job.queued]
    coming = [job for job in queued if job.follows != own.id]
    cancel = tuple(job for job in coming if held >= wanted or (changed and job.adds_nodes))
    successors = tuple(job for job in queued if job.follows == own.id)
    return Plan(
        keep,
        held,
        cancel + successors if oversized else cancel,
        queue_successor=oversized or not successors,
        queue_nodes=max(0, wanted - held) if len(cancel) == len(coming) else 0,
    )


def in_service(job: Job, hosts: Collection[str], set_aside: Collection[str]) -> Job:
    """The job as `plan` should see it. A node that is set aside is missing, even while the job holds it."""
    return replace(job, nodes=job.nodes - sum(host in set_aside for host in hosts))


def release_times(hosts: Sequence[str], set_aside: Mapping[str, float]) -> dict[str, float]:
    """When a job lets each such node go. Its batch host comes first, and can go only with the whole job."""
    times = {host: set_aside[host] + SECONDS_BEFORE_RELEASE for host in hosts if host in set_aside}
    if times and len(times) == len(hosts):
        return dict.fromkeys(hosts, max(times.values()))
    return {host: time for host, time in times.items() if host != hosts[0]}


def was_cancelled(own: Job, restarts: int) -> bool:
    """Whether someone ran scancel. While a job's script lives, its state is COMPLETING whatever the cause."""
    ending = own.state in ("COMPLETING", "CANCELLED")
    return ending and not own.preempted and own.restarts == restarts and own.reason not in _NOT_A_CANCEL
