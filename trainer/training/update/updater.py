"""One optimizer with its scheduler, and the phases that a task or a spec puts such ones in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainer.errors import ConfigError
from trainer.inspection.code import mentions
from trainer.inspection.hooks import takes
from trainer.training.optimizers import build_optimizers, quickest_step
from trainer.training.saved.optimizer import OptimizerState, is_optimizer, parameters_in
from trainer.training.saved.values import placed_like
from trainer.training.update.rates import Rates
from trainer.training.workload import Workload

_NO_CLOSURE = (
    "{} needs a closure that computes the loss again, and a step here computes it once, across workers. "
    "Use an optimizer whose step() takes no argument."
)


@dataclass(frozen=True)
class Choice:
    """An optimizer that a task or a spec has asked for."""

    optimizer: Any
    scheduler: Any
    phase: str | None
    prefix: str
    """Sets its rates apart from the other optimizers' in the logs."""
    is_ours: bool


def choose_optimizers(workload: Workload) -> list[Choice]:
    task, make_scheduler = workload.task, workload.hooks.make_scheduler
    if is_ours := (made := task.make_optimizer()) is None:
        settings = workload.config.train.optimizer
        # Only the trainer's own call of the fused kernel evens out its bits, and a scheduler needs torch's.
        fused = not (_needs_even_bits(workload) and make_scheduler)
        made = build_optimizers(task.model, settings, with_frozen=workload.has_hooks, fused=fused)
    choices: list[Choice] = []
    for phase, given in made.items() if isinstance(made, Mapping) else [(None, made)]:
        optimizers = list(given) if isinstance(given, list | tuple) else [given]
        for index, optimizer in enumerate(optimizers):
            _refuse_unfit(optimizer, workload, is_ours=is_ours)
            parts = [
                *([] if phase is None else [phase]),
                *([index] if optimizers[1:] and not is_ours else []),
            ]
            prefix = "".join(f"{part}/" for part in parts)
            is_new = all(one.optimizer is not optimizer for one in choices)
            scheduler = make_scheduler(optimizer) if make_scheduler and is_new else None
            _refuse_unfit_scheduler(scheduler)
            choices.append(Choice(optimizer, scheduler, phase, prefix, is_ours))
    if not choices:
        raise ConfigError("make_optimizer() returned no optimizer. Return None to use train.optimizer.")
    return choices


class Updater:
    def __init__(
        self, choice: Choice, workload: Workload, names: Mapping[Tensor, str], kept: Sequence[Any]
    ) -> None:
        """`kept` are the task's attributes with state, among which may be a scheduler of this optimizer."""
        self.optimizer, self.scheduler, self._device = (
            choice.optimizer,
            choice.scheduler,
            workload.runtime.device,
        )
        has_scheduler = any("initial_lr" in group for group in self.optimizer.param_groups) or any(
            getattr(one, "optimizer", None) is self.optimizer for one in (*kept, self.scheduler)
        )
        self.rates = Rates(self.optimizer, choice.prefix, has_scheduler=has_scheduler)
        self._state, self._has_scheduler = OptimizerState(self.optimizer, names), has_scheduler
        self.follows_spec = choice.is_ours
        rates = (group.get("initial_lr", group.get("lr")) for group in self.optimizer.param_groups)
        self._rates_as_built = [None if rate is None else float(rate) for rate in rates]
        is_untouched = choice.is_ours and not workload.hooks.make_scheduler
        self._layout = workload.layout
        self._step: Callable[[], object] = self._own_step
        if is_untouched:
            self._step = quickest_step(self.optimizer, even=_needs_even_bits(workload))
        self._plateau_score = None
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self._plateau_score = _plateau_score(self.scheduler, workload)

    def step(self, factor: float, *, skipped: bool) -> None:
        with self.rates.scaled(factor):
            try:
                if not skipped:
                    self._step()
            except (AssertionError, TypeError, ValueError, RuntimeError) as error:
                if "closure" in str(error):
                    raise ConfigError(_NO_CLOSURE.format(type(self.optimizer).__name__)) from error
                raise

    def _own_step(self) -> None:
        with self._layout.on_own_rows(f"The optimizer {type(self.optimizer).__name__}"):
            self.optimizer.step()

    def after_step(self) -> None:
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()

    def after_validation(self, scores: Mapping[str, float]) -> None:
        if self._plateau_score:
            self.scheduler.step(scores[self._plateau_score])

    def state_dict(self) -> dict[str, Any]:
        with self.rates.unscaled():
            scheduler = self.scheduler and self.scheduler.state_dict()
            return self._state.state_dict() | {"scheduler": scheduler, "rates_as_built": self._rates_as_built}

    def has_new_rate_outranked_by(self, saved: Mapping[str, Any]) -> bool:
        """Whether it was built with another rate than that one, which the saved state would replace."""
        is_state = self._has_scheduler or any("lr" in group for group in saved["optimizer_groups"])
        return is_state and saved.get("rates_as_built", self._rates_as_built) != self._rates_as_built

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.rates.unscale()
        self._state.load_state_dict(saved)
        if self.scheduler is not None and saved.get("scheduler") is not None:
            self.scheduler.load_state_dict(
                placed_like(saved["scheduler"], self.scheduler.state_dict(), self._device)
            )


@dataclass(frozen=True)
class Phase:
    """The optimizers that step on one loss. A task without phases has one, with no name."""

    name: str | None
    updaters: list[Updater]

    def parameters(self) -> set[Tensor]:
        return {parameter for updater in self.updaters for parameter in parameters_in(updater.optimizer)}


def _needs_even_bits(workload: Workload) -> bool:
    """On a CPU, the fused kernels round the last few numbers of a tensor otherwise than the rest."""
    return workload.config.train.bitwise and not workload.runtime.on_gpu


def _refuse_unfit(optimizer: Any, workload: Workload, *, is_ours: bool) -> None:
    name, schedule = type(optimizer).__name__, workload.config.train.schedule
    if not is_optimizer(optimizer):
        raise ConfigError(
            f"make_optimizer() must return an optimizer, or a list or a dict of them, but gave a {name}. "
            "A scheduler comes from make_scheduler()."
        )
    if not takes(type(optimizer).step, 1):
        raise ConfigError(_NO_CLOSURE.format(name))
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise ConfigError(
            "SparseAdam needs sparse gradients, and gradients are summed across workers as dense ones. "
            "Use Adam, or Adagrad, which also moves only the rows that a step has used."
        )
    is_fused = not is_ours and any(group.get("fused") for group in optimizer.param_groups)
    if is_fused and workload.layout.shards > 1 and _needs_even_bits(workload):
        raise ConfigError(
            f"On CPUs the bits of a fused {name} would depend on train.shards, against train.bitwise. Leave "
            "out fused=True, or use train.optimizer."
        )
    is_flat = schedule.name == "constant" and not (schedule.warmup and schedule.warmup.amount)
    if not is_flat and any(group.get("lr") is None for group in optimizer.param_groups):
        raise ConfigError(
            f"{name} has no rate for train.schedule to scale. Give it one, or leave that key out."
        )


def _refuse_unfit_scheduler(scheduler: Any) -> None:
    fits = all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict"))
    if scheduler is not None and not (
        fits and (takes(scheduler.step, 0) or isinstance(scheduler, ReduceLROnPlateau))
    ):
        raise ConfigError(
            f"make_scheduler() returned a {type(scheduler).__name__}, which has no step() without arguments, "
            "or no state_dict(). Keep it as an attribute, return None, and step it in after_step."
        )


def _plateau_score(scheduler: ReduceLROnPlateau, workload: Workload) -> str | None:
    """None if the task steps it."""
    names = mentions(workload.task, ["after_validation"]).names
    if "step" in names and any(
        value is scheduler and name in names for name, value in vars(workload.task).items()
    ):
        return None
    tracked = [best.metric for best in workload.config.validation.best if best.mode == scheduler.mode]
    if not tracked:
        raise ConfigError(
            f"ReduceLROnPlateau needs a score. Name one with `mode: {scheduler.mode}` under validation.best, "
            "or keep the scheduler as an attribute and step it in after_validation."
        )
    return tracked[0]
