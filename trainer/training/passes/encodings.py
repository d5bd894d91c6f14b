"""What `encode` gave for a step's micro-batches, cut off from their graphs and joined across workers."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.distributed.group import Group
from trainer.errors import ConfigError
from trainer.inspection.objects import reachable


class Encodings:
    def __init__(self) -> None:
        self._parts: list[dict[str, Any]] = []
        """This worker's, and after `gather` the whole step's."""

    def add(self, outputs: Mapping[str, Any]) -> None:
        # A copy, so that a slice does not keep a whole micro-batch of activations alive.
        self._parts.append(
            {
                name: (value.detach().clone(), value.requires_grad) if isinstance(value, Tensor) else value
                for name, value in outputs.items()
            }
        )

    def gather(self, group: Group, share: range) -> None:
        """A worker with an empty share keeps nothing."""
        own = (share.start, self._parts)
        shares = sorted(group.gather(own) if group.size > 1 else [own], key=lambda one: one[0])

        def leaf(tensor: Tensor, needs_gradient: bool) -> Tensor:
            moved = tensor.to(group.device, copy=True, memory_format=torch.contiguous_format)
            return moved.requires_grad_(needs_gradient)

        self._parts = [
            {name: leaf(*value) if isinstance(value, tuple) else value for name, value in part.items()}
            for part in (itertools.chain.from_iterable(parts for _, parts in shares) if share else ())
        ]

    def of(self, index: int) -> dict[str, Any]:
        return self._parts[index]

    def leaves(self) -> list[Tensor]:
        return [value for part in self._parts for value in part.values() if _needs_gradient(value)]

    def whole(self) -> dict[str, Any]:
        if any(part.keys() != self._parts[0].keys() for part in self._parts):
            raise ConfigError("encode() must return the same names for every micro-batch.")
        return {name: _joined(name, [part[name] for part in self._parts]) for name in self._parts[0]}

    def surrogate(self, index: int, outputs: Mapping[str, Any]) -> Tensor | None:
        """A number whose gradient for `outputs` is the joint loss's."""
        products = [
            (outputs[name] * leaf.grad).sum()
            for name, leaf in self._parts[index].items()
            if _needs_gradient(leaf) and leaf.grad is not None
        ]
        return sum(products[1:], products[0]) if products else None


def checked(outputs: Any) -> dict[str, Any]:
    if not isinstance(outputs, Mapping) or not outputs:
        raise ConfigError(f"encode() must return a dict of tensors, but returned {outputs!r:.60}.")
    for name, value in outputs.items():
        if not (value.ndim if isinstance(value, Tensor) else isinstance(value, list)):
            raise ConfigError(
                f"encode() must return tensors or lists with one entry per sample, but '{name}' is "
                f"{value!r:.40}. joint_loss() can read a temperature or the like from the model itself."
            )
        if isinstance(value, list) and any(map(_needs_gradient, reachable(value))):
            raise ConfigError(
                f"encode() gave '{name}' as a list, which carries no gradient. Pad and stack it."
            )
    return dict(outputs)


def refuse_unrepeatable(again: Mapping[str, Any], first: Mapping[str, Any]) -> None:
    """Kernels that add in a varying order pass, and other noise or masks do not."""
    for name, value in first.items():
        if _needs_gradient(value):
            was, now = value.detach().double(), again[name].detach().double()
            if was.shape != now.shape or (was - now).norm() > 0.02 * was.norm():
                raise ConfigError(
                    f"encode() gave another '{name}' for the same micro-batch, so its gradient would be "
                    "wrong. Draw from the global generators, and change no state in it."
                )


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _joined(name: str, values: Sequence[Any]) -> Any:
    if not isinstance(values[0], Tensor):
        return [entry for value in values for entry in value]
    if len(shapes := {tuple(value.shape[1:]) for value in values}) > 1:
        raise ConfigError(
            f"encode() gave '{name}' the shapes {sorted(shapes)} per sample. Pad or pool it to one shape."
        )
    return torch.cat(list(values))
