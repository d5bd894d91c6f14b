"""Turns the shared counters of a node's workers into metrics, when Prometheus asks."""

import threading
import time
from collections import Counter
from collections.abc import Iterable
from typing import get_args

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from trainer.process.counters import WORKER_PHASES, Reading
from trainer.process.status import WorkerStatus
from trainer.reporting.metrics.families import Exposition
from trainer.reporting.metrics.hardware import Hardware
from trainer.reporting.metrics.readings import bounded
from trainer.run.records import RECOVERY_CAUSES, Failure, Ledger, Progress

_NODE_COUNTERS = ("steps", "samples", "units", "skipped_updates", "checkpoints", "checkpoint_failures")
_CRASH_KINDS = get_args(Failure.model_fields["kind"].annotation)


class NodeCollector(Collector):
    def __init__(self, run: str, node: str, gpus: int) -> None:
        self.node, self._labels, self._started = node, {"run": run, "node": node}, time.time()
        self._hardware = Hardware(gpus)
        self._lock = threading.Lock()
        self._workers: dict[int, WorkerStatus] = {}
        self._of_departed = dict.fromkeys(_NODE_COUNTERS, 0.0)
        self._crashes: Counter[str] = Counter()
        self._fault: str | None = None
        self._reading = Reading(progress=Progress(time=0.0))

    def add_worker(self, local_rank: int, status: WorkerStatus) -> None:
        status.counters.node_started = self._started
        with self._lock:
            self._workers[local_rank] = status

    def remove_worker(self, local_rank: int) -> None:
        """Its own series vanish, and what it counted for the node stays."""
        with self._lock:
            counters = self._workers.pop(local_rank).counters
            for name in _NODE_COUNTERS:
                self._of_departed[name] += getattr(counters, name)

    def count_crash(self, failure: Failure) -> None:
        self._crashes[failure.kind] += 1

    def set_aside(self, fault: str | None) -> None:
        """None puts the node back in service."""
        self._fault = fault

    @property
    def is_training(self) -> bool:
        with self._lock:
            return any(status.counters.in_group for status in self._workers.values())

    def hear_of(self, progress: Progress) -> None:
        """What a node outside the group knows of the run comes from its folder."""
        with self._lock:
            if progress.time > self._reading.progress.time:
                scores, best = bounded(progress.validation), bounded(progress.best)
                self._reading = Reading(progress=progress.replace(validation=scores, best=best))

    def collect(self) -> Iterable[Metric]:
        out = Exposition(self._labels)
        with self._lock:
            self._describe_node(out)
            for local_rank, status in sorted(self._workers.items()):
                _describe_worker(out, f"{self.node}/{local_rank}", status)
            readings = (
                status.counters.reading() for status in self._workers.values() if status.counters.in_group
            )
            reading = self._reading = next(filter(None, readings), self._reading)
        _describe_progress(out, reading.progress)
        _describe_ledger(out, reading.progress.ledger or Ledger())
        _describe_training(out, reading)
        self._hardware.describe(out)
        return out.families.values()

    def _describe_node(self, out: Exposition) -> None:
        counters = [status.counters for status in self._workers.values()]
        out.add("node_start_time_seconds", self._started)
        if fault := self._fault:
            out.add("node_set_aside", 1, fault=fault)
        for name, departed in self._of_departed.items():
            out.add(f"{name}_total", departed + sum(getattr(one, name) for one in counters))
        for kind in _CRASH_KINDS:
            out.add("crashes_total", self._crashes[kind], kind=kind)
        if committer := next((one for one in counters if one.checkpoints), None):
            out.add("checkpoint_size_bytes", committer.checkpoint_bytes)
            out.add("checkpoint_duration_seconds", committer.checkpoint_seconds)


def _describe_worker(out: Exposition, worker: str, status: WorkerStatus) -> None:
    counters = status.counters
    out.add("worker_steps_total", counters.own_steps, worker=worker)
    out.add("worker_micro_batches_total", counters.own_micro_batches, worker=worker)
    for phase, seconds in zip(WORKER_PHASES, counters.seconds, strict=False):
        out.add("worker_seconds_total", seconds, worker=worker, phase=phase)
    out.add("worker_rank", status.rank if counters.in_group else None, worker=worker)
    out.add("worker_validating", counters.validating, worker=worker)


def _describe_progress(out: Exposition, progress: Progress) -> None:
    out.add("run_step", progress.step)
    out.add("run_planned_steps", progress.total_steps)
    out.add("run_samples", progress.samples)
    out.add("run_progress_ratio", progress.step / progress.total_steps if progress.total_steps else 0)
    out.add("run_remaining_seconds", progress.seconds_left)
    out.add("run_tokens_per_second", progress.tokens_per_second)
    out.add("run_model_flops_utilization_ratio", progress.mfu)
    out.add("run_world_size", progress.world_size)
    out.add("run_checkpoint_step", progress.checkpoint_step)
    out.add("run_checkpoint_timestamp_seconds", progress.checkpoint_time)
    for score, value in progress.validation.items():
        out.add_score("run_validation_score", value, score=score)
    for score, best in progress.best.items():
        out.add("run_best_score", best.value, score=score)
        out.add("run_best_step", best.step, score=score)


def _describe_ledger(out: Exposition, ledger: Ledger) -> None:
    out.add("run_goodput_ratio", ledger.goodput(now=time.time()))
    for phase, seconds in ledger.seconds.items():
        out.add("run_time_seconds", seconds, phase=phase)
    for cause in RECOVERY_CAUSES:
        out.add("run_recoveries_total", ledger.recoveries.get(cause, 0), cause=cause)
    out.add("run_last_recovery_seconds", ledger.last_recovery_seconds)
    out.add("run_redone_steps_total", ledger.steps_redone)


def _describe_training(out: Exposition, reading: Reading) -> None:
    for source, term, value in reading.terms:
        out.add_score("run_loss", value, source=source, term=term)
    for group, rate in reading.rates.items():
        out.add("run_learning_rate", rate, group=group)
    out.add("run_gradient_norm", reading.grad_norm)
    out.add("run_loss_scale", reading.loss_scale)
    out.add("run_checkpoint_interval_seconds", reading.checkpoint_interval)
