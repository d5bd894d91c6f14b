"""Buffers (BatchNorm statistics) follow micro-batch 0, as they follow rank 0 in DDP.

Every micro-batch sees them as they were when the step began, whatever ran on the same worker before it.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer import torch_private
from trainer.distributed.group import Group
from trainer.inspection.objects import is_writable


class Buffers:
    def __init__(self, model: nn.Module, group: Group) -> None:
        saved = model.state_dict().keys()
        paths = [
            path.rpartition(".") for path, one in model.named_buffers() if path in saved and is_writable(one)
        ]
        # Looked up anew each time, since a layer may rebind a buffer instead of writing into it.
        self._slots = [(model.get_submodule(owner), name) for owner, _, name in paths]
        self._group = group
        self._resized: list[Tensor] | None = None
        """What micro-batch 0 left, if that does not fit the message. An observer's first pass does this."""
        self._of_joint_loss: list[Tensor] | None = None
        self._lay_out()

    def __bool__(self) -> bool:
        return bool(self._slots)

    @property
    def resized(self) -> bool:
        return self._resized is not None

    def begin_step(self) -> None:
        self._resized = self._of_joint_loss = None
        if not self._fit(self._live()):
            self._lay_out()
        self._copy(self._at_start, self._live())

    def after_joint_loss(self) -> None:
        """What it changes (a queue of negatives, say) is kept too."""
        self._of_joint_loss = self.copies()
        self.rewind()

    def after_micro_batch(self, index: int) -> None:
        if index == 0 and self._slots:
            kept = self._live()
            if self._of_joint_loss:
                kept = list(map(_latest, self._at_start, kept, self._of_joint_loss))
            if self._fit(kept):
                self._copy(self._after_first, kept)
            else:
                self._resized = [buffer.detach().clone() for buffer in kept]
        self.rewind()

    def rewind(self) -> None:
        self.assign(self._at_start)

    def start_exchange(self) -> None:
        if self._slots:
            self._group.start_broadcast(self._message, root=0)

    def finish_exchange(self, *, resized: bool) -> None:
        """`resized` is rank 0's."""
        if resized:
            self._resized = self.of_rank_0(self._resized)

    def of_rank_0(self, own: list[Tensor] | None) -> list[Tensor]:
        """The slow way, which needs no agreement on their shapes."""
        return [buffer.to(self._group.device) for buffer in self._group.decide(lambda: own)]

    def commit(self) -> None:
        self.assign(self._resized or self._after_first)

    def copies(self) -> list[Tensor]:
        return [buffer.detach().clone() for buffer in self._live()]

    def changed(self) -> list[str]:
        """Those that the last commit has changed, apart from a norm layer's statistics."""
        return [
            f"{type(module).__name__}.{name}"
            for (module, name), before, after in zip(
                self._slots, self._at_start, self._resized or self._after_first, strict=True
            )
            if not hasattr(module, "track_running_stats") and not torch.equal(before, after)
        ]

    def equal(self, values: Sequence[Tensor]) -> bool:
        return all(map(torch.equal, self._live(), values))

    def assign(self, values: Sequence[Tensor]) -> None:
        if not self._slots:
            return None
        live = self._live()
        if self._fit(live) and (values is self._at_start or self._fit(values)):
            return self._copy(live, values)
        for (module, name), value in zip(self._slots, values, strict=True):
            setattr(module, name, value.clone())
        return None

    def _lay_out(self) -> None:
        live = self._live()
        self._shapes = [buffer.shape for buffer in live]
        # Widest first, which keeps each aligned in the message.
        order = sorted(range(len(live)), key=lambda i: (-live[i].element_size(), str(live[i].dtype)))
        self._runs = [list(same) for _, same in itertools.groupby(order, lambda i: live[i].dtype)]
        self._at_start = [torch.empty_like(buffer) for buffer in live]
        sizes = [live[i].nbytes for i in order]
        self._message = torch.empty(sum(sizes), dtype=torch.uint8, device=self._group.device)
        parts = dict(zip(order, self._message.split(sizes), strict=False))
        self._after_first = [parts[i].view(one.dtype).view(one.shape) for i, one in enumerate(live)]

    def _live(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._slots]

    def _fit(self, values: Sequence[Tensor]) -> bool:
        return [value.shape for value in values] == self._shapes

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """By dtype, since on a GPU a list of mixed ones takes a kernel for each tensor."""
        for run in self._runs:
            with torch.no_grad():
                torch_private.foreach_copy_([targets[i] for i in run], [sources[i] for i in run])


def _latest(at_start: Tensor, encoded: Tensor, joint: Tensor) -> Tensor:
    if at_start.shape == encoded.shape == joint.shape:
        return torch.where(joint == at_start, encoded, joint)
    return encoded if joint.shape == at_start.shape else joint
