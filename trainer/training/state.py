"""Everything that a step changes. Replicas hold equal copies, and a checkpoint is one of them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from trainer.checkpoint.saver import Version
from trainer.checkpoint.weights import plain_name
from trainer.errors import ConfigError
from trainer.run.identity import refuse_changes
from trainer.tensors import frozen, shards
from trainer.tensors.codec import flatten
from trainer.tensors.digests import is_dense
from trainer.training.saved.attributes import Attributes, load_task_state
from trainer.training.saved.model import ModelState, parameters_of
from trainer.training.saved.optimizer import is_optimizer, parameters_in
from trainer.training.saved.schedulers import SchedulerSettings
from trainer.training.saved.unsaved import hook_watched
from trainer.training.saved.values import owned
from trainer.training.scoreboard import Scoreboard
from trainer.training.update.averaging import Averaging
from trainer.training.update.loss_scale import LossScale
from trainer.training.update.updater import Phase, Updater, choose_optimizers
from trainer.training.workload import Workload

OVERLAP_BYTES = 4 * 2**20
"""Of weights. A smaller state is copied too quickly to be worth doing that beside a step."""


class TrainState:
    def __init__(self, workload: Workload) -> None:
        self._workload, task = workload, workload.task
        self.step, self.layout = 0, workload.layout
        self.is_sound = True
        """False while it is half changed, and once it is disputed or not finite. Then it is not saved."""
        self.is_as_built = True
        """Only then can a run start from it."""
        self.frozen: frozen.Pieces = {}
        self.device = workload.runtime.device
        self.prepared = 0
        """1 once the next step's `before_step` has begun, and 2 once it is done. It may change the state."""
        self.scored: dict[str, dict[int, Any]] = {}
        """The batches of a validation that was cut short, by set and position."""
        self.board, self.scaler = Scoreboard(), LossScale()
        self._names: dict[Tensor, str] = {p: plain_name(name) for name, p in task.model.named_parameters()}
        if not any(parameter.requires_grad or workload.hooks.before_step for parameter in self._names):
            raise ConfigError("The task's model has no parameter to train.")
        workload.enter(step=1)
        with self.layout.on_own_rows("make_optimizer()", reads=False):
            choices = choose_optimizers(workload)
        self.averaging = Averaging(task.model, workload.config.train.ema, [one.optimizer for one in choices])
        ours = [part for one in choices for part in (one.optimizer, one.scheduler)]
        self.attributes = Attributes(task, saved_elsewhere=[*ours, *workload.loader.generators])
        kept = list(self.attributes.current().values())

        updaters: dict[int, Updater] = {}
        phases: dict[str | None, Phase] = {}
        for choice in choices:
            if id(choice.optimizer) not in updaters:
                updaters[id(choice.optimizer)] = Updater(choice, workload, self._names, kept)
            phases.setdefault(choice.phase, Phase(choice.phase, [])).updaters.append(
                updaters[id(choice.optimizer)]
            )
        self.updaters, self.phases = list(updaters.values()), list(phases.values())

        returned = {f"#{index}": one.scheduler for index, one in enumerate(self.updaters) if one.scheduler}
        own = {name: one for name, one in self.attributes.current().items() if isinstance(one, LRScheduler)}
        self.scheduler_settings = SchedulerSettings(returned | own)
        self._stepped_by_task = {p for one in kept if is_optimizer(one) for p in parameters_in(one)}
        trainable = {parameter for parameter in self._names if parameter.requires_grad}
        self._left_out = trainable - self._optimized() - self._stepped_by_task
        for parameter in self._left_out:
            parameter.requires_grad_(False)
        self._model = ModelState(task)
        self._trained_as_built = {parameter for parameter in self._optimized() if parameter.requires_grad}
        self._summed: object = None
        self._set_trained(self._trained_as_built)
        self.set_precision(workload.runtime.precision)

    @property
    def version(self) -> Version:
        return self.step, self.board.validated_step

    @property
    def is_large(self) -> bool:
        return sum(parameter.nbytes for parameter in self._names) >= OVERLAP_BYTES

    def estimated_bytes(self) -> int:
        """Of weights, gradients, averages and moments. A task's own optimizer is taken for Adam."""
        train = self._workload.config.train
        is_sgd = self.updaters[0].follows_spec and train.optimizer.name == "sgd"
        copies = 1 + bool(train.ema) + (bool(train.optimizer.momentum) if is_sgd else 2)
        weights = sum(one.nbytes for one in set(parameters_of(self._workload.task).values()) if is_dense(one))
        return weights + copies * sum(one.nbytes for one in self.parameters)

    def steady_memory(self) -> set[int]:
        """The addresses of weights, moments and averages, which ordinarily only an update changes."""
        kept = (one for updater in self.updaters for one in getattr(updater.optimizer, "state", {}).values())
        moments = (moment for one in kept if isinstance(one, dict) for moment in one.values())
        return _addresses([*parameters_of(self._workload.task).values(), *moments, *self.averaging.tensors()])

    def exposed_memory(self) -> set[int]:
        """Those of them that the task may yet write to before the update."""
        if self._workload.hooks.before_step:
            return self.steady_memory()
        return _addresses(parameters_of(self._workload.task).values())

    def find_frozen(self) -> None:
        """Takes the weights that are not trained, as they are now, for those that never change."""
        if self.layout.shards > 1:
            return
        untrained, tensors = _addresses(self._bystanders), flatten(self.modules_state())[1]
        self.frozen = frozen.cut({name: one for name, one in tensors.items() if one.data_ptr() in untrained})

    def still_frozen(self, saved: Mapping[str, Any]) -> frozen.Pieces:
        """`saved` is its own `state_dict`."""
        return frozen.unchanged(self.frozen, flatten(saved)[1]) if self.frozen else {}

    def set_precision(self, precision: str) -> None:
        self.scaler.enabled = precision == "fp16"
        if self.scaler.enabled and any(parameter.dtype == torch.float16 for parameter in self.parameters):
            raise ConfigError("train.precision fp16 computes in fp16 from fp32 weights. Leave out .half().")

    def rates(self) -> dict[str, Any]:
        """Those of the latest update, by parameter group."""
        return {label: rate for updater in self.updaters for label, rate in updater.rates.used.items()}

    def run_hook(self, name: str, hook: Callable[[Any], object], argument: Any) -> None:
        """Calls one that runs on every worker, and so may change the state."""
        with self.attributes.kept_restorable(), self.layout.on_own_rows(f"{name}()"):
            hook(argument)
        self._workload.catch_loader_up()
        optimized = self._optimized()
        for parameter in (optimized & self._left_out) - self._trained:  # It has come with a new group.
            parameter.requires_grad_(True)
        thawed = {parameter for parameter in optimized - self._trained if parameter.requires_grad}
        if thawed or optimized != self._was_optimized:
            self._set_trained(self._trained | thawed)
        for parameter in (*self.parameters, *self._bystanders):
            parameter.grad = None

    def watching(self, hook: str) -> contextlib.AbstractContextManager[None]:
        ours = [part for one in self.updaters for part in (one.optimizer, one.scheduler)]
        return hook_watched(self._workload, hook, saved=[*ours, *self.attributes.current().values()])

    @contextlib.contextmanager
    def scoring(self) -> Iterator[None]:
        """Around a validation, in which workers do different things, and so must leave the rates alone."""

        def schedules() -> list[Any]:
            schedulers = [*(one.scheduler for one in self.updaters), *self.attributes.current().values()]
            rates = [group.get("lr") for one in self.updaters for group in one.optimizer.param_groups]
            return [*map(repr, rates), *(getattr(one, "last_epoch", None) for one in schedulers)]

        before = schedules()
        with self.averaging.applied():
            yield
        if schedules() != before:
            raise ConfigError(
                "evaluate() or summarize() steps a scheduler or sets a rate, but not every worker runs "
                "them. Do that in after_validation(self, scores)."
            )

    def after_validation(self, scores: Mapping[str, float]) -> None:
        self.is_sound = False
        for updater in self.updaters:
            updater.after_validation(scores)
        if hook := self._workload.hooks.after_validation:
            self._workload.seed_globals("validated", self.step)
            with self.watching("after_validation"):
                self.run_hook("after_validation", hook, dict(scores))
        self.is_sound = True

    def refuse_stray_gradients(self) -> None:
        for parameter, name in self._bystanders.items():
            if parameter.grad is None:
                continue
            remedy = (
                "To train it, make it part of self.model, give it to the optimizer, and unfreeze it only in "
                "before_step. Or call requires_grad_(False) on it."
            )
            if parameter in self._stepped_by_task:
                remedy = (
                    "Make it part of self.model, and return its optimizer in a list from make_optimizer()."
                )
            raise ConfigError(f"self.{name} gets a gradient, but would never be trained. {remedy}")

    def refuse_what_needs_pickle(self) -> None:
        shards.split(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        first, *others = (updater.state_dict() for updater in self.updaters)
        saved = {
            **self._model.state_dict(),
            **first,
            "other_optimizers": others,
            "schedulers_as_built": self.scheduler_settings.as_built,
            "unfrozen": [self._names[p] for p in self.parameters if p not in self._trained_as_built],
            "averaged": self.averaging.state_dict(),
            "scaler": self.scaler.state_dict(),
            "task": self._workload.task.state_dict(),
            "attributes": self.attributes.state_dict(),
            "late_copies": self.attributes.late_copies,
            "scoreboard": dataclasses.asdict(self.board),
            "earlier_data": self._workload.earlier_data,
            "frozen": self.frozen,
            "step": self.step,
        }
        return saved | {"rows": rows} if (rows := self.layout.rows_in(saved)) else saved

    def modules_state(self) -> dict[str, Any]:
        """The part of `state_dict` that exists before the first step."""
        return {"model": self._model.state_dict()["model"], "attributes": self.attributes.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """It may keep tensors of `saved`. Keys that the first release did not write may be absent."""
        self.is_sound, self.is_as_built, self.scored = False, False, {}
        optimizers = [saved, *saved.get("other_optimizers", ())]
        refuse_changes(*({"the number of optimizers": len(some)} for some in (optimizers, self.updaters)))
        self.load_for_scoring(saved)
        for updater, one in zip(self.updaters, optimizers, strict=True):
            updater.load_state_dict(one)
        self.scheduler_settings.as_built = owned(saved.get("schedulers_as_built", {}))
        unfrozen = set(saved.get("unfrozen", ()))
        self._set_trained(self._trained_as_built | {p for p, name in self._names.items() if name in unfrozen})
        self.averaging.load_state_dict(saved.get("averaged", {}))
        self.scaler.load_state_dict(saved["scaler"])
        self.board = Scoreboard(**saved["scoreboard"])
        if "frozen" in saved and self.layout.shards == 1:
            self.frozen = saved["frozen"]
        else:
            self.find_frozen()
        self.is_sound = True

    def load_for_scoring(self, saved: Mapping[str, Any]) -> None:
        self.step = saved["step"]
        self._workload.follow(saved.get("earlier_data", []))
        self._workload.enter(self.step)
        self.attributes.make_late_copies(saved.get("late_copies", ()))
        self._model.load_state_dict(saved)
        load_task_state(self._workload.task, saved["task"])
        self.attributes.load_state_dict(saved.get("attributes", {}))
        self._workload.catch_loader_up()

    def absent_from(self, saved: Mapping[str, Any]) -> list[str]:
        """What has state, but none in that checkpoint."""
        absent = [
            f"self.{name}"
            for name, state in self.attributes.state_dict().items()
            if name not in saved.get("attributes", {}) and (isinstance(state, Tensor) or state)
        ]
        if saved["task"]:  # The task's own `state_dict` may have taken care of them.
            absent = []
        return absent + ["the scheduler"] * bool(self.updaters[0].scheduler and not saved.get("scheduler"))

    def has_new_rate_outranked_by(self, saved: Mapping[str, Any]) -> bool:
        pairs = zip(self.updaters, [saved, *saved.get("other_optimizers", ())], strict=False)
        return any(updater.has_new_rate_outranked_by(one) for updater, one in pairs)

    def _optimized(self) -> set[Tensor]:
        optimized = {parameter for phase in self.phases for parameter in phase.parameters()}
        if not optimized <= self._names.keys():
            raise ConfigError(
                "make_optimizer() trains a parameter outside self.model, which would not be "
                "synchronised. Make it part of the model, for example with an nn.ModuleDict."
            )
        return optimized

    def _set_trained(self, trained: set[Tensor]) -> None:
        """A parameter that gets frozen stays among them, so that workers always sum the same gradients."""
        self._trained, self._was_optimized = trained, self._optimized()
        parameters = [parameter for parameter in self._names if parameter in trained]
        phases = [phase.parameters() for phase in self.phases]
        if (set(parameters), phases) != self._summed:  # A new list tells the step to make its sums anew.
            self.parameters, self._summed = parameters, (set(parameters), phases)
        self._bystanders: dict[Tensor, str] = {
            p: name for name, p in parameters_of(self._workload.task).items() if p not in trained
        }
        loose = {one: name for name, one in self.attributes.current().items() if isinstance(one, Tensor)}
        self._bystanders |= {one: name for one, name in loose.items() if one in self._stepped_by_task}


def _addresses(values: Iterable[Any]) -> set[int]:
    tensors = (one for one in values if is_dense(one) and not nn.parameter.is_lazy(one))
    return {one.data_ptr() for one in tensors if type(one.detach()) is Tensor}
