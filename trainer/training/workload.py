"""A task and a spec, checked against each other and turned into step numbers."""

import math
from typing import Any

from trainer.config import Config
from trainer.data.loader import Loader
from trainer.data.plan import DataPlan
from trainer.data.sources import named_sources, shape_of
from trainer.devices.runtime import Runtime
from trainer.errors import ConfigError
from trainer.run.identity import LENGTH_OF, spec_identity
from trainer.task import Task
from trainer.training.optimizers import rate_factor

LARGEST_TRANSFORM = 256 * 2**20
"""A task may share a module with its dataset, and loader processes cannot use a GPU. So smaller modules than
this move only once those are forked. Larger ones move first, or the forks would keep a copy of them."""


class Workload:
    """What never changes while a run trains, once its workers have agreed on the runtime's precision."""

    def __init__(self, task: Task, config: Config, runtime: Runtime) -> None:
        self.task, self.config, self.runtime = task, config, runtime
        runtime.place(task, least_bytes=LARGEST_TRANSFORM)
        train_sources = named_sources(getattr(task, "train_data", None), "train_data")
        self.val_sources = named_sources(task.val_data, "val_data")
        shapes = {
            name: shape_of(source, config.train) for name, source in train_sources.items() if source.weight
        }
        if not shapes:
            raise ConfigError(f"{type(task).__name__}.__init__ must set self.train_data to a dataset.")
        if not _overrides(task, "loss"):
            raise ConfigError(f"{type(task).__name__} must define loss(self, batch, source).")
        if config.validation.best and not self.val_sources:
            raise ConfigError(f"validation.best is set, but {type(task).__name__} has no val_data.")
        self.plan = DataPlan(shapes, config.train.seed)
        self.total_steps = self.plan.steps_in(config.train.duration)
        warmup, early_stop = config.train.schedule.warmup, config.validation.early_stop
        self._warmup_steps = self.plan.steps_in(warmup) if warmup else 0
        earliest = early_stop and early_stop.min_duration
        self.earliest_stop = self.plan.steps_in(earliest) if earliest else 0
        self.counts_itself = _overrides(task, "count")
        self.customises_update = _overrides(task, "after_step") or _overrides(task, "make_optimizer")

        on_gpu = runtime.device.type == "cuda"
        processes = config.train.loader_workers
        if processes is None:
            # On CPUs, loader processes would only take cores from the model.
            processes = min(4, max(1, runtime.cores - 1)) if on_gpu else 0
        # A task that counts needs all of a worker's micro-batches before the step's first backward pass.
        per_step = max(math.ceil(shape.batch_size / shape.micro_batch_size) for shape in shapes.values())
        fewest_workers = config.resources.nodes.min * config.resources.workers_per_node
        prefetch = math.ceil(per_step / fewest_workers) if self.counts_itself else 0
        sources = {"train": train_sources, "val": self.val_sources}
        self.loader = Loader(sources, processes=processes, prefetch=prefetch, pinned=on_gpu)
        runtime.place(task)

    def rate_factor(self, step: int) -> float:
        return rate_factor(self.config.train.schedule, step, self._warmup_steps, self.total_steps)

    def count(self, batch: Any, source: str, samples: int) -> float:
        if not self.counts_itself:
            return samples
        count = float(self.task.count(batch, source))
        if not 0 <= count < math.inf:
            raise ConfigError(f"count() returned {count}, which must be 0 or more.")
        return count

    def identity(self) -> dict[str, Any]:
        facts = spec_identity(self.config)
        for name, shape in self.plan.sources.items():
            label = "train_data" if len(self.plan.sources) == 1 else f"train_data['{name}']"
            facts[f"{LENGTH_OF} {label}"] = shape.length
            facts[f"the batch size of {label}"] = shape.batch_size
            facts[f"the micro-batch size of {label}"] = shape.micro_batch_size
            facts[f"the weight of {label}"] = float(shape.weight)
            facts[f"the shuffling of {label}"] = bool(shape.shuffle)
        return facts


def _overrides(task: Task, method: str) -> bool:
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)
