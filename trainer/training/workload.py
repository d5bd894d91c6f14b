"""A task and a spec, checked against each other and turned into step numbers."""

import dataclasses
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from trainer.config import Config, Interval
from trainer.data.identity import facts_of, shapes_in
from trainer.data.loader import Loader
from trainer.data.orders import FEISTEL
from trainer.data.plan import DataPlan, SourceShape
from trainer.data.sources import named_sources, refuse_uncounted_tokens, shape_of, slow_streaming
from trainer.data.streams import Streams
from trainer.devices.runtime import Runtime, check_model, modules_of
from trainer.errors import ConfigError
from trainer.inspection.generators import Generators, named_as_globals
from trainer.inspection.hooks import Hooks, mentions_collectives, overrides, takes
from trainer.inspection.modes import enter_training_mode
from trainer.layouts.layout import Layout
from trainer.layouts.sharded import Sharded
from trainer.process import seeds
from trainer.process.failures import NO_COLLECTIVES
from trainer.run.identity import spec_identity
from trainer.task import Context, Source, Task
from trainer.training.optimizers import rate_factor

LARGEST_TRANSFORM = 256 * 2**20
"""A task may share a module with its dataset, and loader processes cannot use a GPU. So smaller modules than
this move only once those are forked. Larger ones move first, or the forks would keep a copy of them."""
_DEFAULT_DECAY = Interval(Fraction(10), "percent")
_NO_CONTEXT = Context(0, 0, 0)


class Workload:
    """What never changes while a run trains, once its workers have agreed on its precision and its past."""

    def __init__(self, task: Task, config: Config, runtime: Runtime) -> None:
        self.task, self.config, self.runtime = task, config, runtime
        check_model(task)
        self.layout = (
            Sharded(task, config, runtime.device) if config.train.shards > 1 else Layout(task, config)
        )
        runtime.place(task, least_bytes=LARGEST_TRANSFORM)
        train_sources = named_sources(getattr(task, "train_data", None), "train_data")
        self.val_sources = named_sources(task.val_data, "val_data")
        sources = {"train": train_sources, "val": self.val_sources}
        self.streams = {
            (split, name): Streams(one.dataset) for split in sources for name, one in sources[split].items()
        }
        shapes = {
            name: shape_of(source, config.train, self.streams["train", name])
            for name, source in train_sources.items()
            if source.weight
        }
        if not shapes:
            raise ConfigError(f"{type(task).__name__}.__init__ must set self.train_data to a dataset.")
        refuse_uncounted_tokens(config, shapes)
        self.joint_sources = _joint_sources(task, train_sources)
        if self.joint_sources and config.train.shards > 1:
            raise ConfigError(
                "encode() with joint_loss() cannot go with train.shards. Set that to 1, or write loss()."
            )
        if config.validation.best and not self.val_sources:
            raise ConfigError(f"validation.best is set, but {type(task).__name__} has no val_data.")
        enter_training_mode(task.model)
        self._shapes = shapes
        self.follow([])
        self.hooks = Hooks(task)
        self.counts_itself = overrides(task, "count")
        self.has_after_step = overrides(task, "after_step")
        self.has_hooks = bool(self.has_after_step or self.hooks.before_step or self.hooks.after_validation)
        self.customises_update = self.has_after_step or overrides(task, "make_optimizer")
        self.datasets = [one.dataset for one in (*train_sources.values(), *self.val_sources.values())]
        data = {id(one) for one in (task.train_data, task.val_data, *self.datasets)}
        self.generators = Generators([task], enters=lambda held: id(held) not in data)
        self._warnings: dict[str, str] = {}
        self._warned = 0
        self._warn_of_code(train_sources)
        for name, shape in shapes.items():
            if warning := slow_streaming(name, shape, self.streams["train", name], config):
                self.warn(warning, kind="streaming")

        on_gpu = runtime.device.type == "cuda"
        processes = config.train.loader_workers
        if processes is None:
            # On CPUs, loader processes would only take cores from the model.
            processes = min(4, max(1, runtime.cores - 1)) if on_gpu else 0
        # A task that counts needs all of a worker's micro-batches before the step's first backward pass.
        per_step = max(math.ceil(shape.batch_size / shape.micro_batch_size) for shape in shapes.values())
        fewest_workers = config.resources.nodes.min * config.resources.workers_per_node
        prefetch = math.ceil(per_step / fewest_workers) if self.counts_itself else 0
        self.loader = Loader(
            sources,
            processes=processes,
            prefetch=prefetch,
            pinned=on_gpu,
            streams=self.streams,
            workers_on_node=config.resources.workers_per_node,
        )
        runtime.place(task)
        self.layout.on_device()

    def follow(self, earlier_data: list[dict[str, Any]]) -> None:
        """Plans the run, given the `sources` that it had `until` each change of its data."""
        train, early_stop = self.config.train, self.config.validation.early_stop
        self.earlier_data = earlier_data
        earlier, start = None, 0
        for era in earlier_data:
            shapes = {name: SourceShape(**fields) for name, fields in era["sources"].items()}
            earlier, start = DataPlan(shapes, train.seed, train.duration, earlier, start), era["until"]
        self.plan = DataPlan(self._shapes, train.seed, train.duration, earlier, start)
        self.total_steps = self.plan.total_steps
        lengths = (
            train.schedule.warmup,
            train.schedule.decay or _DEFAULT_DECAY,
            early_stop and early_stop.min_duration,
        )
        self._warmup_steps, self._decay_steps, self.earliest_stop = (
            self.plan.steps_in(length) if length else 0 for length in lengths
        )

    def change_data(self, step: int, identity: Mapping[str, Any]) -> None:
        """The steps up to that one had the data of this identity."""
        sources = {
            name: dataclasses.asdict(shape) for name, shape in shapes_in(identity, self._shapes).items()
        }
        self.follow([*self.earlier_data, {"until": step, "sources": sources}])

    def keep_orders_of(self, identity: Mapping[str, Any]) -> None:
        """A run that began when every order was a table goes on with that, however large it is."""
        for name, was in shapes_in(identity, self._shapes).items():
            now = self._shapes.get(name)
            if (
                now
                and now.order == FEISTEL
                and (table := dataclasses.replace(now, order=None)).stream == was.stream
            ):
                self._shapes[name] = table
                self.follow(self.earlier_data)

    def enter(self, step: int, phase: str | None = None) -> None:
        # A task of the first release may keep something of its own under that name.
        if isinstance(getattr(self.task, "context", _NO_CONTEXT), Context):
            self.task.context = Context(step, self.total_steps, self.plan.epoch_of(step), phase)

    def seed_globals(self, *purpose: int | str) -> int:
        seeds.seed_globals(seed := seeds.derive(self.config.train.seed, *purpose), self.runtime.device)
        return seed

    def rate_factor(self, step: int) -> float:
        schedule = self.config.train.schedule
        shape = rate_factor(schedule, step, self._warmup_steps, self.total_steps, self._decay_steps)
        return schedule.scale * shape

    def count(self, batch: Any, source: str, samples: int) -> float:
        if not self.counts_itself:
            return samples
        count = float(self.task.count(batch, source))
        if not 0 <= count < math.inf:
            raise ConfigError(f"count() returned {count}, which must be 0 or more.")
        return count

    def identity(self) -> dict[str, Any]:
        return spec_identity(self.config) | facts_of(self.plan.sources)

    def warn(self, message: str, kind: str = "task") -> None:
        """Of code that may not do what its author expects, and that the first release accepted."""
        self._warnings.setdefault(message, kind)

    def new_warnings(self) -> list[tuple[str, str]]:
        """Each message with its kind, once."""
        new, self._warned = list(self._warnings.items())[self._warned :], len(self._warnings)
        return new

    def catch_loader_up(self) -> None:
        if self.loader.catch_up():
            self.warn(
                "The task has changed its data, which loader processes would not see. So each worker now "
                "loads by itself, which may be slower."
            )

    def _warn_of_code(self, train_sources: Mapping[str, Source]) -> None:
        task = self.task
        for message in self.hooks.warnings:
            self.warn(message)
        if isinstance(self.layout, Sharded) and not self.layout.blocks and self.config.train.blocks is None:
            self.warn(
                "No blocks were found, so each pass gathers the whole model. Name some in train.blocks."
            )
        has_chosen = self.joint_sources or any(one.joint is not None for one in train_sources.values())
        if _has_joint_loss(task) and not has_chosen:
            self.warn(
                f"{type(task).__name__}.joint_loss is not used, since the task has loss(). "
                "Remove that, or give its Source joint=True."
            )
        if mentions_collectives(task, [layer for module in modules_of(task) for layer in module.modules()]):
            self.warn(
                f"The loss can gather across workers, but will see its micro-batch alone. {NO_COLLECTIVES}"
            )
        for source in (one for one in train_sources.values() if not one.reseed):
            for name in named_as_globals(source.dataset, source.collate):
                self.warn(
                    f"The data draws from `{name}`, a generator of its module, so workers may draw alike and "
                    "the result depends on the cluster. Seed it with Source(reseed=...)."
                )


def _joint_sources(task: Task, sources: Mapping[str, Source]) -> set[str]:
    has_loss = overrides(task, "loss")
    joint = {name for name, one in sources.items() if (not has_loss if one.joint is None else one.joint)}
    if joint and not _has_joint_loss(task):
        either = "" if has_loss else "loss(self, batch, source), or "
        raise ConfigError(
            f"{type(task).__name__} must define {either}encode(self, batch, source) with "
            "joint_loss(self, encoded, source)."
        )
    return joint


def _has_joint_loss(task: Task) -> bool:
    return all(takes(getattr(task, name, None), 2) for name in ("encode", "joint_loss"))
