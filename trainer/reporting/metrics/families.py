"""Every metric's name and meaning. The same list is in docs/monitoring.md.

`trainer_run_*` is the whole run's and the same on every node, so take the `max` over nodes.
Everything else is one node's or one worker's own, so a `sum` counts nothing twice.
"""

import math
from collections.abc import Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

FAMILIES = {
    "steps_total": "Steps done while rank 0 was on this node.",
    "samples_total": "Samples in those steps, over all workers.",
    "units_total": "What the task's count() gave for those steps (tokens, say), or else samples.",
    "skipped_updates_total": "Those of the steps whose fp16 gradients overflowed.",
    "checkpoints_total": "Checkpoints that this node committed.",
    "checkpoint_failures_total": "Uploads of this node's workers that met a storage error.",
    "checkpoint_size_bytes": "Size of the last checkpoint that this node committed.",
    "checkpoint_duration_seconds": "Time from that checkpoint's snapshot to its commit.",
    "crashes_total": "Workers of this node that crashed, by kind.",
    "worker_steps_total": "Steps that the worker took part in.",
    "worker_micro_batches_total": "Its own micro-batches in those steps.",
    "worker_seconds_total": "The worker's time, by phase.",
    "worker_rank": "The worker's rank, while it is in a group.",
    "worker_validating": "1 while the worker validates.",
    "node_start_time_seconds": "When this node started, since the epoch.",
    "node_set_aside": "1 while this node is set aside, by its fault.",
    "node_memory_used_bytes": "Memory in use on the host.",
    "node_memory_capacity_bytes": "Memory of the host.",
    "gpu_utilization_ratio": "Share of the time in which the GPU ran a kernel.",
    "gpu_memory_used_bytes": "Memory in use on the GPU.",
    "gpu_memory_capacity_bytes": "Memory of the GPU.",
    "run_step": "The last step done.",
    "run_planned_steps": "The step at which the run ends.",
    "run_samples": "Samples in the steps that were kept.",
    "run_progress_ratio": "Share of the planned steps that is done.",
    "run_remaining_seconds": "Time left at the recent speed.",
    "run_tokens_per_second": "Recent speed in what the task's count() counts, if it has one.",
    "run_model_flops_utilization_ratio": "The model's operations, as a share of the devices' peak rate.",
    "run_world_size": "Workers in the group.",
    "run_loss": "Moving average of each term of the loss, by source.",
    "run_learning_rate": "Learning rate, by parameter group.",
    "run_gradient_norm": "Norm of the last step's gradient, before clipping.",
    "run_loss_scale": "The fp16 loss scale, as of the last history row.",
    "run_validation_score": "Latest value of each validation score.",
    "run_best_score": "Best value of each tracked score.",
    "run_best_step": "Step of that best value.",
    "run_goodput_ratio": "Share of the wall time spent on steps that were kept.",
    "run_time_seconds": "The run's wall time, by phase.",
    "run_recoveries_total": "Times that the group was formed anew, by cause.",
    "run_last_recovery_seconds": "How long training paused for the last of them.",
    "run_redone_steps_total": "Completed steps that were lost, and had to be done again.",
    "run_checkpoint_step": "Step of the newest checkpoint.",
    "run_checkpoint_timestamp_seconds": "When it was committed, since the epoch.",
    "run_checkpoint_interval_seconds": "Expected time between checkpoints.",
}


class Exposition:
    """The samples of one scrape."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        self._labels = labels
        self.families: dict[str, Metric] = {}

    def add(self, name: str, value: float | None, /, **labels: str) -> None:
        """What is not known yet is left out."""
        if value is None:
            return
        if name not in self.families:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            self.families[name] = kind(f"trainer_{name}", FAMILIES[name])
        self.families[name].add_sample(f"trainer_{name}", {**self._labels, **labels}, value)

    def add_score(self, name: str, value: float | None, /, **labels: str) -> None:
        """Here None is JSON's word for a number that is not finite."""
        self.add(name, math.nan if value is None else value, **labels)
