"""One parameter's rows. FSDP has them during a pass, and the task's own parameter at all other times."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer import torch_private
from trainer.errors import ConfigError
from trainer.layouts.initial import Place, put_in
from trainer.tensors import digests

_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}
_QUESTIONS = {
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "__len__", "__hash__"),
    *("is_floating_point", "is_complex", "is_contiguous", "get_device", "requires_grad_"),
}


class Loan:
    def __init__(self, parameter: Any, name: str, places: Sequence[Place], shape: torch.Size) -> None:
        self.parameter: nn.Parameter = parameter
        self.name, self._places, self._shape = name, places, shape
        self.rows: Tensor = parameter.detach().contiguous()
        parameter.data = self.rows
        # What a pass finds if it has kept the parameter itself, and so gets past FSDP.
        self._void = self.rows.new_full((), math.nan if self.rows.is_floating_point() else 0).expand(shape)
        self._whole: Tensor | None = None
        """FSDP keeps this object, and frees only its memory."""
        self._has_gradient = self._was_trained = False

    @property
    def current(self) -> Any:
        return getattr(*self._places[0])

    def stand_in(self) -> None:
        """For FSDP to wrap."""
        empty = torch.empty(self._shape, dtype=self.rows.dtype, device="meta")
        put_in(self._places, nn.Parameter(empty, self.parameter.requires_grad))

    def wrapped(self, mesh: Any) -> None:
        from torch.distributed.tensor import DTensor, Shard

        rows = DTensor.from_local(
            self.rows, mesh, [Shard(0)], shape=self._shape, stride=self.current.stride()
        )
        self._sharded = _hooked(nn.Parameter(rows, requires_grad=False), after=_drop_gradient)
        self._sharded.__class__ = _untouchable(DTensor)
        vars(self._sharded)["name_in_model"] = self.name

    def follow_changes(self) -> None:
        """Those that a hook or an optimizer has made since the last pass."""
        if self.current is not self.parameter or torch_private.has_accumulation_hooks(self.parameter):
            raise ConfigError(
                f"Under train.shards, {self.name} can neither be replaced during the run nor have a hook "
                "that runs after its gradient is accumulated."
            )
        if self.parameter.data_ptr() != self.rows.data_ptr():
            self.parameter.data = self.rows.copy_(self.parameter.detach())

    def lend(self) -> None:
        self._was_trained, self.parameter.grad = self.parameter.requires_grad, None
        for one in self._lent():
            one.requires_grad_(self._was_trained)
        self.parameter.data = self._void
        put_in(self._places, self._sharded)

    def gathered(self) -> None:
        if self._whole is None:
            self._whole = _hooked(self.current, before=self._through_own_hooks, after=self._mark_gradient)

    def is_written(self, shard: int) -> Tensor:
        """Whether this worker's rows differ in the gathered copy. It stays on the device."""
        assert self._whole is not None
        gathered = self._whole.detach()[shard * len(self.rows) :][: len(self.rows)]
        return digests.checksum(gathered) != digests.checksum(self.rows[: len(gathered)])

    def take_gradient_mark(self) -> bool:
        had, self._has_gradient = self._has_gradient, False
        return had

    def refuse_bypass(self) -> None:
        if self.parameter.grad is not None:
            raise ConfigError(
                f"The loss uses {self.name} through a reference that the task has kept. Under train.shards, "
                "only a layer's own attribute has the whole weights, while that layer runs."
            )

    def take_back(self) -> None:
        for one in self._lent():
            one.grad = None
            if one.requires_grad != self._was_trained:  # As a GAN freezes its critic for a while.
                self.parameter.requires_grad_(one.requires_grad)
        self.parameter.grad, self._has_gradient = None, False
        self.parameter.data = self.rows
        put_in(self._places, self.parameter)

    def _lent(self) -> list[Tensor]:
        return [self._sharded] if self._whole is None else [self._sharded, self._whole]

    def _through_own_hooks(self, gradient: Tensor) -> Tensor:
        for hook in torch_private.gradient_hooks(self.parameter):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        return gradient

    def _mark_gradient(self, whole: Tensor) -> None:
        if whole.grad is not None:
            self._has_gradient, whole.grad = True, whole.grad.to_dense()


@functools.cache
def _untouchable(base: type) -> type:
    """For what a layer holds while its block is not running. It answers questions, but gives no number away.

    torch's own class would work on the rows, which only some workers do, and `item` would give a part's sum.
    """

    def torch_function(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = func.__name__ in ("__get__", "__set__")
        if (func.__self__.__name__ in _VIEWS) if is_attribute else (func.__name__ not in _QUESTIONS):
            given = torch_private.tree_leaves((args, kwargs))
            name = next(vars(one)["name_in_model"] for one in given if isinstance(one, base))
            raise ConfigError(
                f"The task uses {name} outside its block. Under train.shards, a block has its weights only "
                "while it is being called. Change weights in after_step(), and in train.blocks name only "
                "layers whose weights nothing else reads."
            )
        with torch_private.without_subclasses():
            return func(*args, **(kwargs or {}))

    return type("Ungathered", (base,), {"__torch_function__": classmethod(torch_function), "__slots__": ()})


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None


def _hooked(parameter: Tensor, *, after: Any, before: Any = None) -> Tensor:
    """Also a frozen one, which may be thawed later."""
    if parameter.is_floating_point() or parameter.is_complex():
        was_trained = parameter.requires_grad
        parameter.requires_grad_(True).register_post_accumulate_grad_hook(after)
        if before:
            parameter.register_hook(before)
        parameter.requires_grad_(was_trained)
    return parameter
