"""The first values of tensors that a task has built on the meta device.

One layer is whole at a time, and its seed comes from its name. So no value depends on who keeps it.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.config.model import Train
from trainer.devices.runtime import named_modules_of
from trainer.errors import ConfigError
from trainer.process import seeds
from trainer.task import Task
from trainer.tensors.stored import Stored

Keep = Callable[[Any, Tensor | Stored], None]
"""Takes a tensor of the task, and the whole value that it is to have."""
_STORED = "stored_value"
_UNSET = 255
"""In every byte, it makes a NaN of any floating-point type."""


class Place(NamedTuple):
    layer: nn.Module
    name: str


def read_later(parameter: nn.Parameter, value: Stored) -> None:
    """For one on the meta device. A worker then reads just the rows that it holds."""
    setattr(parameter, _STORED, value)


def places_in(*modules: nn.Module) -> dict[Tensor, list[Place]]:
    """Of each parameter and buffer. A tied one has several."""
    found: dict[Tensor, list[Place]] = {}
    for layer in dict.fromkeys(layer for module in modules for layer in module.modules()):
        options = {"recurse": False, "remove_duplicate": False}
        for name, tensor in (*layer.named_parameters(**options), *layer.named_buffers(**options)):  # type: ignore[arg-type]
            found.setdefault(tensor, []).append(Place(layer, name))
    return found


def put_in(places: Collection[Place], tensor: Tensor) -> None:
    for layer, name in places:
        setattr(layer, name, tensor)


class InitialWeights:
    """It fills the buffers at once, since every worker needs them whole."""

    def __init__(self, task: Task, train: Train) -> None:
        self._model, self._train = task.model, train
        self._twins = _twins_on_meta(task)
        self._shapes = {one: one.shape for one in self._model.parameters() if one.is_meta}
        self._stand_ins = {
            one: _like(one, torch.empty_like(one, device="meta"))
            for one in (places_in(self._model) if self._shapes or self._meta_buffers() else ())
        }
        if not (buffers := self._meta_buffers()):
            return
        places, values = places_in(*named_modules_of(task).values()), dict[Tensor, Tensor]()
        self._draw(buffers, values.__setitem__)
        for buffer, value in values.items():
            self._stand_ins[value] = self._stand_ins[buffer]
            put_in(places[buffer], value)
            for twin in self._twins.get(buffer, ()):
                put_in(places[twin], value.clone())

    def deliver(self, keep: Keep) -> None:
        """The parameters'. Those that `train.init_from` is going to replace are zeros."""

        def keep_all(parameter: Tensor, value: Tensor | Stored) -> None:
            for twin in self._twins.get(parameter, ()):
                keep(twin, value.clone() if isinstance(value, Tensor) else value)
            keep(parameter, value)

        stored = {one: getattr(one, _STORED) for one in self._shapes if hasattr(one, _STORED)}
        if self._train.init_from:
            for parameter, shape in self._shapes.items():
                keep_all(parameter, torch.zeros(shape, dtype=parameter.dtype))
        elif not stored:
            self._draw(self._shapes, keep_all)
        elif new := [
            name for name, one in self._model.named_parameters() if one in self._shapes and one not in stored
        ]:
            raise ConfigError(
                f"The model's {new[0]} was made from pretrained weights before those were read. Save the "
                "changed model to a folder, and start from that."
            )
        else:
            for parameter, value in stored.items():
                keep_all(parameter, value)

    def _meta_buffers(self) -> set[Tensor]:
        return {one for one in self._model.buffers() if one.is_meta}

    def _draw(self, wanted: Collection[Tensor], keep: Callable[[Tensor, Tensor], None]) -> None:
        if not wanted:
            return
        places, paths = places_in(self._model), {layer: path for path, layer in self._model.named_modules()}
        pieces: dict[nn.Module, list[Tensor]] = {}
        for tensor in (one for one in places if one in wanted):
            pieces.setdefault(places[tensor][0].layer, []).append(tensor)
        with self._all_on_meta(places):
            for owner, piece in pieces.items():
                for tensor in piece:
                    like = self._stand_ins[tensor]
                    unset = torch.full([like.nbytes], _UNSET, dtype=torch.uint8)
                    put_in(places[tensor], _like(like, unset.view(like.dtype).view(like.shape)))
                self._reset(paths[owner], {paths[one.layer] for tensor in piece for one in places[tensor]})
                for tensor in piece:
                    value = getattr(owner, name := places[tensor][0].name).detach()
                    _refuse_unset(value, f"{paths[owner]}.{name}".lstrip("."), owner)
                    put_in(places[tensor], self._stand_ins[tensor])
                    keep(tensor, value)

    def _reset(self, piece: str, owners: Collection[str]) -> None:
        """As in `__init__`, a layer's parents have the last word. Of tied layers, the first one has."""
        layers = {
            path: layer
            for path, layer in self._model.named_modules()
            if any(_is_within(owner, path) for owner in owners)
        }
        for path, layer in reversed(layers.items()):
            seeds.seed_globals(seeds.derive(self._train.seed, "initial", piece, path))
            around = [one for outer, one in layers.items() if _is_within(path, outer)]
            of_transformers = [found for one in around if (found := getattr(one, "_init_weights", None))]
            with torch.no_grad():
                if reset := getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", None)):
                    reset()
                if of_transformers:
                    of_transformers[-1](layer)

    @contextlib.contextmanager
    def _all_on_meta(self, places: Mapping[Tensor, list[Place]]) -> Iterator[None]:
        """A parent's reset then changes nothing but the one layer that is whole."""
        try:
            for tensor, some in places.items():
                put_in(some, self._stand_ins[tensor])
            yield
        finally:
            for tensor, some in places.items():
                put_in(some, tensor)


def _twins_on_meta(task: Task) -> dict[Tensor, list[Tensor]]:
    """The counterparts of the model's tensors in copies of it, such as a teacher that starts out equal."""

    def tensors(module: nn.Module) -> dict[str, Tensor]:
        return {**dict(module.named_parameters()), **dict(module.named_buffers())}

    ours, twins = tensors(task.model), dict[Tensor, list[Tensor]]()
    known = set(ours.values())
    for attribute, module in named_modules_of(task).items():
        theirs = tensors(module)
        for name in [name for name, one in theirs.items() if one.is_meta and one not in known]:
            if (
                theirs.keys() != ours.keys()
                or not ours[name].is_meta
                or ours[name].shape != theirs[name].shape
            ):
                raise ConfigError(
                    f"self.{attribute} is on the meta device, where it has no weights. Only self.model and "
                    "copies of all of it may be built there."
                )
            twins.setdefault(ours[name], []).append(theirs[name])
            known.add(theirs[name])
    return twins


def _refuse_unset(value: Tensor, path: str, owner: nn.Module) -> None:
    if value.is_meta:
        is_unset = True
    elif value.is_floating_point():
        is_unset = bool(value.isnan().any())
    else:
        is_unset = value.numel() > 0 and bool((value.reshape(-1).view(torch.uint8) == _UNSET).all())
    if is_unset:
        raise ConfigError(
            f"The model's {path} is on the meta device, and nothing gives it a value. Fill it in a method "
            f"reset_parameters() of {type(owner).__name__}, or build it on the CPU."
        )


def _is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def _like(model: Tensor, data: Tensor) -> Tensor:
    return nn.Parameter(data, model.requires_grad) if isinstance(model, nn.Parameter) else data
