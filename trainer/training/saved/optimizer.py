"""All that an optimizer keeps: moments, values in its groups, its own `state_dict`, and what that forgets."""

import contextlib
import numbers
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.checkpoint.weights import plain_name
from trainer.errors import ConfigError
from trainer.inspection.generators import GeneratorState, is_own_generator
from trainer.inspection.objects import attributes_of
from trainer.run.identity import refuse_changes
from trainer.training.saved.values import evolved, laid_out_like, owned, placed_like

_PARAMETER = "$parameter"


def is_optimizer(value: Any) -> bool:
    """Wrappers need not inherit from torch's class."""
    return (
        not isinstance(value, type)
        and all(hasattr(type(value), name) for name in ("step", "state_dict"))
        and (hasattr(value, "param_groups"))
    )


def parameters_in(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class OptimizerState:
    """Moments go by name, so that changing the parameter groups between submits cannot mix them up."""

    def __init__(self, optimizer: Any, names: Mapping[Tensor, str], outer: tuple[Any, ...] = ()) -> None:
        self._optimizer, self._family = optimizer, (*outer, optimizer)
        self._names = {p: f"#{index}" for index, p in enumerate(parameters_in(optimizer))} | dict(names)
        self._parameters = {name: parameter for parameter, name in self._names.items()}
        self._inner = {
            f"{name}.{index}": OptimizerState(inner, names, self._family)
            for name, value in attributes_of(optimizer).items()
            for index, inner in enumerate(value if isinstance(value, list | tuple) else [value])
            if is_optimizer(inner) and inner not in self._family
        }
        self._groups_as_built = [owned(_settings(group)) for group in optimizer.param_groups]
        self._attributes_as_built = self._attributes()
        stock = getattr(optimizer.state_dict, "__func__", None) is torch.optim.Optimizer.state_dict
        self._saves_itself = not stock or any(
            value
            for name, value in attributes_of(optimizer).items()
            if name.endswith("state_dict_post_hooks")
        )

    def state_dict(self) -> dict[str, Any]:
        """Tensors that turn up twice are stored once."""
        optimizer, built = self._optimizer, self._groups_as_built
        moments = {self._names.get(key, key): kept for key, kept in getattr(optimizer, "state", {}).items()}
        groups = [
            evolved(_settings(group), was) for group, was in zip(optimizer.param_groups, built, strict=False)
        ]
        for added in optimizer.param_groups[len(built) :]:
            groups.append(added | {"params": [self._names[parameter] for parameter in added["params"]]})
        rest = {
            "own": optimizer.state_dict() if self._saves_itself else None,
            "attributes": evolved(self._attributes(), self._attributes_as_built),
            "helpers": {name: helper.state_dict() for name, helper in self._helpers().items()},
            "inner": {name: inner.state_dict() for name, inner in self._inner.items()},
        }
        known_to_it_alone = not self._is_plain(moments) and any(one._saves_itself for one in self._walk())
        return {
            "optimizer": None if known_to_it_alone else moments,
            "optimizer_class": type(optimizer).__name__,
            "optimizer_groups": groups,
            "optimizer_rest": rest,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        optimizer, rest = self._optimizer, saved.get("optimizer_rest", {})
        refuse_changes(
            {"the optimizer": saved["optimizer_class"]}, {"the optimizer": type(optimizer).__name__}
        )
        self._load_groups(saved["optimizer_groups"])
        if rest.get("own") is not None:
            self._load_own(rest["own"])
        for name, inner in rest.get("inner", {}).items():
            if name in self._inner:
                self._inner[name].load_state_dict(inner)
        if saved["optimizer"] is not None and hasattr(optimizer, "state"):
            optimizer.state.clear()
            for name, kept in saved["optimizer"].items():
                parameter = self._parameters.get(plain_name(name)) if isinstance(name, str) else None
                if parameter is None:
                    optimizer.state[name] = owned(kept)
                else:
                    optimizer.state[parameter] = self._beside(parameter, kept)
        for name, helper in self._helpers().items():
            if name in rest.get("helpers", {}):
                helper.load_state_dict(placed_like(rest["helpers"][name], helper.state_dict(), None))
        current = attributes_of(optimizer)
        for name, value in (self._attributes_as_built | rest.get("attributes", {})).items():
            setattr(optimizer, name, self._revived(value, current.get(name)))

    def _load_groups(self, saved: list[dict[str, Any]]) -> None:
        groups, device = self._optimizer.param_groups, parameters_in(self._optimizer)[0].device
        del groups[len(self._groups_as_built) :]
        changes = [values for values in saved if "params" not in values]
        if len(changes) == len(groups):
            for group, built, values in zip(groups, self._groups_as_built, changes, strict=True):
                group.update(placed_like(built | values, _settings(group), device))
        for values in saved[len(changes) :]:
            groups.append(owned(values, device) | {"params": [self._parameters[n] for n in values["params"]]})

    def _load_own(self, saved: Any) -> None:
        """torch's loading makes new groups and a new `state`. The old ones stay, as others hold them."""
        held = [
            (one._optimizer, one._optimizer.param_groups, getattr(one._optimizer, "state", None))
            for one in self._walk()
        ]
        try:
            self._optimizer.load_state_dict(owned(saved))
        except (ValueError, KeyError) as error:
            raise ConfigError(
                f"{type(self._optimizer).__name__} cannot take its saved state back: {error}"
            ) from error
        for optimizer, groups, state in reversed(held):
            if optimizer.param_groups is not groups:
                optimizer.param_groups = groups
            if state is not None and optimizer.state is not state:
                state.update(optimizer.state)
                optimizer.state = state

    def _walk(self) -> Iterator["OptimizerState"]:
        yield self
        for inner in self._inner.values():
            yield from inner._walk()

    def _beside(self, parameter: Tensor, moments: Any) -> Any:
        """Fused kernels walk memory in order, so a moment needs its parameter's very layout."""
        if not isinstance(moments, dict):
            return owned(moments, parameter.device)
        on_device = any(
            group.get("fused") or group.get("capturable") for group in self._optimizer.param_groups
        )
        placed = {}
        for key, value in moments.items():
            if key == "step" and not on_device:
                placed[key] = owned(value)
            elif isinstance(value, Tensor) and value.shape == parameter.shape:
                placed[key] = laid_out_like(parameter, value, value.dtype)
            else:
                placed[key] = owned(value, parameter.device)
        return placed

    def _helpers(self) -> dict[str, Any]:
        """A scheduler or a generator inside it."""
        return {
            name: GeneratorState(value) if is_own_generator(value) else value
            for name, value in attributes_of(self._optimizer).items()
            if is_own_generator(value)
            or (
                hasattr(type(value), "load_state_dict")
                and not is_optimizer(value)
                and not isinstance(value, nn.Module)
            )
        }

    def _attributes(self) -> dict[str, Any]:
        """Those that are data. Functions, other optimizers and aliases of what is saved anyway are not."""
        optimizers = [*self._family, *(one._optimizer for one in self._walk())]
        parts = {
            id(getattr(one, name, one))
            for one in optimizers
            for name in ("state", "param_groups", "defaults")
        }
        found = {}
        for name, value in attributes_of(self._optimizer).items():
            if id(value) not in parts and not name.endswith("_hooks"):
                with contextlib.suppress(TypeError):
                    found[name] = self._portable(value)
        return found

    def _is_plain(self, value: Any) -> bool:
        try:
            self._portable(value)
        except TypeError:
            return False
        return True

    def _portable(self, value: Any) -> Any:
        """With names in the place of parameters."""
        if type(value) in (Tensor, nn.Parameter):
            return (_PARAMETER, self._names[value]) if value in self._names else value
        if isinstance(value, dict):
            return {self._portable(key): self._portable(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._portable, value))
        if isinstance(value, deque):
            return deque(map(self._portable, value), value.maxlen)
        if value is None or isinstance(value, str | numbers.Real | np.ndarray | torch.dtype):
            return value
        raise TypeError

    def _revived(self, saved: Any, current: Any) -> Any:
        """In place where that is possible, since the optimizer may hold a value twice."""
        match saved:
            case tuple((str(mark), str(name))) if mark == _PARAMETER:
                return self._parameters[name]
            case Tensor() if isinstance(current, Tensor) and (current.shape, current.dtype) == (
                saved.shape,
                saved.dtype,
            ):
                current.detach().copy_(saved)
                return current
            case dict():
                target = current if isinstance(current, dict) else {}
                keys = [self._revived(key, None) for key in saved]
                items = [
                    self._revived(item, target.get(key))
                    for key, item in zip(keys, saved.values(), strict=True)
                ]
                target.clear()
                target.update(dict(zip(keys, items, strict=True)))
                return target
            case list() | tuple():
                fits = isinstance(current, list | tuple) and len(current) == len(saved)
                return type(saved)(map(self._revived, saved, current if fits else [None] * len(saved)))
        return placed_like(saved, current, parameters_in(self._optimizer)[0].device)


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}
