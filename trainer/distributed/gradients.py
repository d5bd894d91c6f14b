"""Sums a step's gradients over its micro-batches and workers, with one reduction a step.

This is DDP's algorithm on DDP's backends: flat buckets, reduced while the last backward pass still runs.
The `DistributedDataParallel` wrapper itself waits inside `backward()`, where a survivor cannot be woken.
"""

import abc
import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from trainer import torch_private
from trainer.distributed.group import Group
from trainer.errors import ConfigError

BUCKET_BYTES = 25 * 2**20
_ALIGNMENT = 16


class GradientSum(Protocol):
    def attach(self, group: Group) -> None:
        """Goes on in another group. None of the last one's collectives may be unfinished."""

    def begin_step(self, micro_batches: int) -> None: ...

    def backward(self, index: int, loss: Tensor | None, *, last: bool) -> None:
        """Adds this worker's next micro-batch, which has no loss if it was skipped."""

    def start_exchange(self) -> list[bool]:
        """Starts what remains of the reduction, and tells which parameters this worker has used."""

    def sums(self) -> list[Tensor]:
        """The summed gradients. A parameter that no worker used has zeros here, or is left out."""

    def install(self, used: Sequence[float]) -> None:
        """Sets each `grad` to the sum, or to None if no worker used it, which the optimizer then skips."""

    def close(self) -> None: ...


class FlatLayout:
    """Parameters of one dtype side by side in a flat tensor, each with its own strides."""

    def __init__(self, parameters: Sequence[Tensor], multiple_of: int = 1) -> None:
        self.parameters = parameters
        self._strides = [torch.empty_like(parameter, device="meta").stride() for parameter in parameters]
        self._offsets, end = [], 0
        for parameter in parameters:
            self._offsets.append(end)
            end += math.ceil(parameter.numel() / _ALIGNMENT) * _ALIGNMENT
        self.length = math.ceil(end / multiple_of) * multiple_of

    def allocate(self) -> "FlatGradients":
        flat = self.parameters[0].new_zeros(self.length)
        places = zip(self.parameters, self._strides, self._offsets, strict=True)
        views = [flat.as_strided(parameter.shape, stride, offset) for parameter, stride, offset in places]
        return FlatGradients(self.parameters, flat, views)


class FlatGradients:
    def __init__(self, parameters: Sequence[Tensor], flat: Tensor, views: list[Tensor]) -> None:
        self.parameters, self.flat, self.views = parameters, flat, views

    def take(self, used: set[Tensor], *, adding: bool = False) -> None:
        """Moves the parameters' gradients in, with zeros for those that have none."""
        targets, gradients = [], []
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if parameter.grad is not None:
                targets.append(view)
                gradients.append(parameter.grad.to_dense())
                used.add(parameter)
                parameter.grad = None
            elif adding:
                view.add_(0)  # It turns -0 into 0, as another worker's zeros would.
            else:
                view.zero_()
        if targets:
            (torch_private.foreach_add_ if adding else torch_private.foreach_copy_)(targets, gradients)

    def give(self, used: set[Tensor]) -> None:
        for parameter, view in zip(self.parameters, self.views, strict=True):
            parameter.grad = view if parameter in used else None


def in_buckets(parameters: Sequence[Tensor], limit: float) -> list[list[Tensor]]:
    """Last layers first, since that is about the order in which their gradients are ready."""
    buckets: list[list[Tensor]] = []
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for parameter in reversed(parameters):
        bucket, size = filling.get(parameter.dtype, ([], 0))
        if not bucket or size >= limit:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(parameter)
        filling[parameter.dtype] = (bucket, size + parameter.nbytes)
    return buckets


class LocalSum:
    """One worker: autograd's own accumulation is the sum."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters

    def attach(self, group: Group) -> None:
        pass

    def begin_step(self, micro_batches: int) -> None:
        pass

    def backward(self, index: int, loss: Tensor | None, *, last: bool) -> None:
        if loss is not None:
            loss.backward()

    def start_exchange(self) -> list[bool]:
        return []

    def sums(self) -> list[Tensor]:
        for parameter in self._parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]

    def install(self, used: Sequence[float]) -> None:
        pass

    def close(self) -> None:
        pass


class BucketedSum(abc.ABC):
    """Sends each bucket as soon as this worker's last backward pass has filled it.

    The buckets never change, so a resumed group of the same size adds in the same order.
    """

    def __init__(self, parameters: Sequence[Tensor], group: Group) -> None:
        self._parameters, self._group = parameters, group
        self._buckets = in_buckets(parameters, BUCKET_BYTES)
        self._bucket_of = {p: index for index, bucket in enumerate(self._buckets) for p in bucket}
        overlapped = parameters if len(self._buckets) > 1 else []
        self._hooks = [
            p.register_post_accumulate_grad_hook(self._ready) for p in overlapped if p.requires_grad
        ]
        # Reentrant checkpointing of shared layers delivers a gradient in pieces, and then it cannot be
        # known when a bucket is full. So a first pass only watches.
        self._passes, self._in_pieces, self._overlapping = 0, False, False
        self._arrived: set[Tensor] = set()
        self._missing: list[int] = []
        self._used: set[Tensor] = set()
        self._sent = 0

    def attach(self, group: Group) -> None:
        self._group = group

    def begin_step(self, micro_batches: int) -> None:
        self._used, self._sent = set(), 0

    def backward(self, index: int, loss: Tensor | None, *, last: bool) -> None:
        if loss is not None:
            self._overlapping = last and self._passes > 0 and not self._in_pieces and self._group.size > 1
            self._arrived = set()
            self._missing = list(map(len, self._buckets))
            loss.backward()
            self._passes, self._missing = self._passes + 1, []

    def start_exchange(self) -> list[bool]:
        while self._sent < len(self._buckets):
            self._send_next()
        return [parameter in self._used for parameter in self._parameters]

    def sums(self) -> list[Tensor]:
        return [view for bucket in self._results() for view in bucket.views]

    def install(self, used: Sequence[float]) -> None:
        anywhere = {parameter for parameter, users in zip(self._parameters, used, strict=True) if users}
        for bucket in self._results():
            bucket.give(anywhere)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @abc.abstractmethod
    def _send(self, bucket: int) -> None: ...

    @abc.abstractmethod
    def _results(self) -> list[FlatGradients]: ...

    def _ready(self, parameter: Tensor) -> None:
        if not self._missing:  # This backward pass is no step's.
            return
        if parameter in self._arrived:
            self._in_pieces, self._overlapping = True, False
            if self._bucket_of[parameter] < self._sent:
                raise ConfigError(
                    "A parameter got more gradient after its bucket was sent. "
                    "Pass use_reentrant=False to activation checkpointing."
                )
        self._arrived.add(parameter)
        self._missing[self._bucket_of[parameter]] -= 1
        # Always in the same order, which is all that matches one worker's collectives with another's.
        while self._overlapping and self._sent < len(self._buckets) and not self._missing[self._sent]:
            self._send_next()

    def _send_next(self) -> None:
        self._send(self._sent)
        self._sent += 1


class AllReduceSum(BucketedSum):
    def __init__(self, parameters: Sequence[Tensor], group: Group) -> None:
        super().__init__(parameters, group)
        self._flats = [FlatLayout(bucket).allocate() for bucket in self._buckets]

    def _send(self, bucket: int) -> None:
        self._flats[bucket].take(self._used)
        self._group.start_sum(self._flats[bucket].flat)

    def _results(self) -> list[FlatGradients]:
        return self._flats
