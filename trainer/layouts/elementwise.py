"""Lets an optimizer or a hook work on a worker's rows of the weights, as long as it cannot tell.

That holds for whatever treats each number by itself. A norm or a product of some rows would be wrong in
silence, so any other operation is refused. Asking for a shape gives the whole tensor's.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainer import torch_private
from trainer.errors import ConfigError

_SHAPES = (Tensor.shape.__get__, Tensor.size, Tensor.numel, Tensor.nelement, Tensor.__len__, torch.numel)  # type: ignore[attr-defined]
_EXITS: dict[Any, str] = {
    **{one: f"{one.__name__}()" for one in (Tensor.tolist, Tensor.numpy, Tensor.__array__)},
    Tensor.storage_offset: "torch.save() or deepcopy()",
}
"""Ways by which numbers leave without an operation."""
_BLIND = {"detach", "alias", "empty_like", "zeros_like", "ones_like", "full_like"}
"""These read no value."""
_UNTAGGED = {
    "copy",
    "_to_copy",
    "fill",
    "zero",
    "_fused_adam",
    "_fused_adamw",
    "_fused_sgd",
    "_fused_adagrad",
}


class Rows:
    """Knows the tensors that have only some rows: weights, gradients, and what has been made from those."""

    def __init__(self) -> None:
        self._given: dict[int, int] = {}
        self._made = weakref.WeakKeyDictionary[Any, int]()

    @contextlib.contextmanager
    def guarded(self, lengths: Mapping[Tensor, int], what: str, *, reads: bool) -> Iterator[None]:
        """`lengths` are those of the whole parameters."""
        self._given = {
            tensor.data_ptr(): length
            for parameter, length in lengths.items()
            for tensor in (parameter, parameter.grad)
            if tensor is not None
        }
        with _WholeShapes(self, what), _OnlyElementwise(self, what, reads=reads):
            yield

    def whole_length(self, value: Any) -> int | None:
        if not (isinstance(value, Tensor) and value.layout == torch.strided and value.ndim):
            return None
        return self._given.get(value.data_ptr()) or self._made.get(value.untyped_storage())

    def add(self, tensor: Tensor, length: int) -> None:
        if not self.whole_length(tensor):
            self._made[tensor.untyped_storage()] = length


class _WholeShapes(TorchFunctionMode):
    def __init__(self, rows: Rows, what: str) -> None:
        super().__init__()
        self._rows, self._what = rows, what

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func in _SHAPES or func in _EXITS) and args and (length := self._rows.whole_length(args[0])):
            if func in _EXITS:
                _refuse(self._what, _EXITS[func])
            args = (torch.empty(length, *args[0].shape[1:], device="meta"), *args[1:])
        return func(*args, **(kwargs or {}))


class _OnlyElementwise(torch_private.DispatchMode):
    def __init__(self, rows: Rows, what: str, *, reads: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rows, self._what, self._reads = rows, what, reads

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.removeprefix("_foreach_").rstrip("_")
        given = [*args, *kwargs.values()]
        if name.startswith("new_") or not any(map(self._rows.whole_length, torch_private.tree_leaves(given))):
            return func(*args, **kwargs)
        if not (self._reads or name in _BLIND):
            raise ConfigError(
                f"{self._what} reads the weights, which under train.shards a worker has only once it has "
                "joined its group. Copy them in the optimizer's first step instead."
            )
        if not _is_elementwise(name):
            _refuse(self._what, f"`{name}`")
        for rows, length, tensors in self._operands(given):
            if any(
                (n, one.ndim) != (length, rows.ndim) for one in tensors if (n := self._rows.whole_length(one))
            ):
                _refuse(self._what, f"`{name}` with weights of another shape")
            if any(
                one.ndim > rows.ndim or (one.ndim == rows.ndim and len(one) not in (1, len(rows)))
                for one in tensors
            ):
                _refuse(self._what, f"`{name}` with a tensor that is not sharded")
        result = func(*args, **kwargs)
        for rows, length, tensors in self._operands([*given, result]):
            for tensor in (one for one in tensors if one.shape == rows.shape):
                self._rows.add(tensor, length)
        return result

    def _operands(self, values: Sequence[Any]) -> Iterator[tuple[Tensor, int, list[Tensor]]]:
        """Some rows, their whole length, and the tensors that they meet. Lists meet item by item."""
        lists = [
            one for one in values if isinstance(one, list | tuple) and one and isinstance(one[0], Tensor)
        ]
        single = [one for one in values if isinstance(one, Tensor)]
        for items in zip(*lists, strict=False) if lists else [()]:
            tensors = [*items, *single]
            if found := next(((one, n) for one in tensors if (n := self._rows.whole_length(one))), None):
                yield *found, tensors


@functools.cache
def _is_elementwise(name: str) -> bool:
    if name in _BLIND or name in _UNTAGGED:
        return True
    operation = getattr(torch.ops.aten, name, None)
    variants = [getattr(operation, one) for one in operation.overloads()] if operation else []
    # Of these two, only the variant with two tensors is, and that arrives under another name.
    return name not in ("max", "min") and any(torch.Tag.pointwise in one.tags for one in variants)


def _refuse(what: str, operation: str) -> NoReturn:
    raise ConfigError(
        f"{what} uses {operation} on the weights or their gradients. Under train.shards a worker holds only "
        "some rows of those, so it can only treat each number by itself, as AdamW or a moving average does."
    )
