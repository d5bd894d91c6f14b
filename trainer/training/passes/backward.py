"""The forward and backward passes of a worker's micro-batches, for `loss` or for `joint_loss`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trainer.distributed.gradients import GradientSum
from trainer.distributed.group import Group
from trainer.distributed.tally import Terms
from trainer.process.status import WorkerStatus
from trainer.training.buffers import Buffers
from trainer.training.passes.batches import Batches
from trainer.training.passes.encodings import Encodings, checked, refuse_unrepeatable
from trainer.training.passes.result import StepResult, named_terms
from trainer.training.workload import Workload


@dataclass
class Passes:
    """Those of one phase of one step."""

    workload: Workload
    group: Group
    status: WorkerStatus
    batches: Batches
    buffers: Buffers
    gradients: GradientSum
    result: StepResult
    terms: Terms
    phase: str | None
    is_last_phase: bool
    loss_scale: float

    def separately(self, loss_of: Callable[[Any, str], Any]) -> None:
        """For the objective Σ nᵢ·lossᵢ / Σ nᵢ."""
        plan, counts_itself = self.result.plan, self.workload.counts_itself
        counts = self.batches.counts()
        if counts_itself:
            self.group.start_sum(all_counts := self.group.to_device(counts))

        def weighted(index: int, loss: Tensor) -> Tensor:
            """Before the backward pass, since a sum over tokens would overflow fp16."""
            weight: Tensor | float = counts[index] / plan.samples
            if counts_itself:
                self._await_counts()
                weight = all_counts[index] / all_counts.sum()
            weight *= self.loss_scale
            return loss * weight if counts_itself or weight != 1 else loss

        layout = self.workload.layout
        waited = layout.waited
        with layout.together(alike=True):
            for index in self.batches.share:
                batch, loss = self.batches.get(index, last_use=self.is_last_phase), None
                with layout.turn():
                    if counts[index]:
                        with self._computing("forward", index), self._carrying(index):
                            loss = self._note(layout.run(loss_of, batch, plan.source), counts[index])
                    self._backward(index, None if loss is None else weighted(index, loss))
        self.result.communication_seconds += layout.waited - waited

    def jointly(self, encode: Callable[[Any, str], Any], *, verify: bool) -> None:
        """Encodes, gathers, and replays with the joint loss's gradient, holding one micro-batch's graph."""
        source, share = self.result.plan.source, self.batches.share
        count = sum(self.batches.counts()[share.start : share.stop])

        def encoded(index: int, *, last_use: bool) -> dict[str, Any]:
            batch = self.batches.get(index, last_use=last_use and self.is_last_phase)
            with self._computing("forward", index):
                return checked(encode(batch, source))

        # A single graph can wait for its gradient, unless rewinding the buffers would spoil it.
        kept = encoded(share[0], last_use=True) if len(share) == 1 and not self.buffers else None
        encodings = Encodings()
        for index in share:
            encodings.add(kept or encoded(index, last_use=False))
            self.buffers.rewind()
        with self._waiting():
            encodings.gather(self.group, share)
        if not share:
            return

        with self._computing("joint"):
            loss = self._note(self.workload.task.joint_loss(encodings.whole(), source), count)
        # Every worker has the gradient of a temperature, say, and it must be counted once.
        wanted = encodings.leaves() if share.start else None
        if loss is not None and wanted != []:
            (loss * self.loss_scale).backward(inputs=wanted)
        self.buffers.after_joint_loss()
        for index in share:
            outputs = kept or encoded(index, last_use=True)
            if verify and not kept:
                refuse_unrepeatable(outputs, encodings.of(index))
            self._backward(index, encodings.surrogate(index, outputs))

    def _note(self, returned: Any, count: float) -> Tensor | None:
        """A phase may sit a step out."""
        self.batches.computed()
        if returned is None and self.phase is not None:
            return None
        named = named_terms(returned)
        for name, mean in named.items():
            self.terms.add(str(name), mean, count)
        return named["loss"]  # type: ignore[no-any-return]

    def _backward(self, index: int, loss: Tensor | None) -> None:
        self.gradients.backward(index, loss, last=index == self.batches.share[-1])
        self.buffers.after_micro_batch(index)
        if self.is_last_phase:
            self.batches.copy_ahead()

    @contextlib.contextmanager
    def _computing(self, purpose: str, *index: int) -> Iterator[None]:
        workload, phase = self.workload, [] if self.phase is None else [str(self.phase)]
        seed = workload.seed_globals(purpose, self.result.plan.step, *index, *phase)
        with workload.generators.borrowed(seed), workload.runtime.autocast():
            yield

    def _carrying(self, index: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.phase is None else self.batches.carrying(index)

    def _await_counts(self) -> None:
        """The device has a forward pass to work on meanwhile, and the counts stay there."""
        if self.group.pending:
            with self._waiting():
                self.group.wait()

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        started = time.perf_counter()
        self.status.wait_for_others()
        yield
        self.status.expect(self.batches.allowance)
        self.result.communication_seconds += time.perf_counter() - started
