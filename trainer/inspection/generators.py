"""The random generators that datasets, transforms and layers keep for themselves."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from trainer.inspection.objects import reachable
from trainer.process import seeds

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class Generators:
    def __init__(self, roots: Iterable[Any], enters: Callable[[Any], bool] = lambda _: True) -> None:
        objects = list(reachable(roots, enters))
        # MONAI's transforms share one that their class keeps.
        classes = dict.fromkeys(base for kind in dict.fromkeys(map(type, objects)) for base in kind.__mro__)
        objects += [value for kind in classes for value in vars(kind).values()]
        found = {id(one): one for one in objects if isinstance(one, _KINDS) and not _is_left_alone(one)}
        # Those that start alike stay in step, as the transforms of an image and of its mask must.
        streams: dict[str, int] = {}
        self._found = [(one, streams.setdefault(_fingerprint(one), len(streams))) for one in found.values()]

    def reseed(self, seed: int) -> None:
        for generator, stream in self._found:
            _seed(generator, seeds.derive(seed, "generator", stream))

    @contextlib.contextmanager
    def borrowed(self, seed: int) -> Iterator[None]:
        """Reseeds them for a while, so that what the task's hooks draw is the same on every worker."""
        states = [_state_of(generator) for generator, _ in self._found]
        self.reseed(seed)
        try:
            yield
        finally:
            for (generator, _), state in zip(self._found, states, strict=True):
                _set_state(generator, state)


def _is_left_alone(generator: Any) -> bool:
    """The global ones are seeded anyway."""
    in_use = (getattr(random.seed, "__self__", None), getattr(np.random.rand, "__self__", None))
    return isinstance(generator, random.SystemRandom) or generator in (*in_use, torch.default_generator)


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
