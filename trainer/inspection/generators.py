"""The random generators that datasets, transforms and layers keep for themselves."""

import contextlib
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from trainer.inspection.code import mentions
from trainer.inspection.objects import reachable
from trainer.process import seeds

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class Generators:
    def __init__(self, roots: Iterable[Any], enters: Callable[[Any], bool] = lambda _: True) -> None:
        objects = list(reachable(roots, enters))
        # MONAI's transforms share one that their class keeps.
        classes = dict.fromkeys(base for kind in dict.fromkeys(map(type, objects)) for base in kind.__mro__)
        objects += [value for kind in classes for value in vars(kind).values()]
        found = {id(one): one for one in objects if is_own_generator(one)}
        # Those that start alike stay in step, as the transforms of an image and of its mask must.
        streams: dict[str, int] = {}
        self.found = list(found.values())
        self._streams = [streams.setdefault(_fingerprint(one), len(streams)) for one in self.found]

    def reseed(self, seed: int) -> None:
        for generator, stream in zip(self.found, self._streams, strict=True):
            _seed(generator, seeds.derive(seed, "generator", stream))

    @contextlib.contextmanager
    def borrowed(self, seed: int) -> Iterator[None]:
        """Reseeds them for a while, so that what the task's hooks draw is the same on every worker."""
        states = list(map(_state_of, self.found))
        self.reseed(seed)
        try:
            yield
        finally:
            for generator, state in zip(self.found, states, strict=True):
                _set_state(generator, state)


class GeneratorState:
    """Gives a generator the two methods by which state is saved."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, Any]:
        return {"state": _state_of(self._generator)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        _set_state(self._generator, saved["state"])


def is_own_generator(value: Any) -> bool:
    """The global ones are seeded anyway."""
    if not issubclass(type(value), _KINDS) or isinstance(value, random.SystemRandom):
        return False
    in_use = (getattr(random.seed, "__self__", None), getattr(np.random.rand, "__self__", None))
    return value not in (*in_use, torch.default_generator)


def named_as_globals(dataset: Any, collate: Any) -> list[str]:
    """The generators that their code takes from its module."""
    parts = [one for one in reachable([dataset, collate]) if callable(one) or hasattr(one, "__getitem__")]
    functions = {f"f{n}": one for n, one in enumerate(parts) if isinstance(one, types.FunctionType)}
    found = mentions(types.SimpleNamespace(**functions), functions, set(map(type, parts)))
    return sorted(
        {name for scope in found.scopes for name in found.names if is_own_generator(scope.get(name))}
    )


def _seed(generator: Any, seed: int) -> None:
    match generator:
        case np.random.Generator():
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        case torch.Generator():
            generator.manual_seed(seed)
        case _:
            generator.seed(seed >> 32)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    match generator:
        case np.random.Generator():
            generator.bit_generator.state = state
        case random.Random():
            generator.setstate(state)
        case _:
            generator.set_state(state)


def _fingerprint(generator: Any) -> str:
    state = _state_of(generator)
    with np.printoptions(threshold=10**6):
        return repr(state.numpy().tobytes() if isinstance(state, torch.Tensor) else state)
