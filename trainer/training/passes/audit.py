"""Has other nodes compute a step's micro-batches too, and compares the gradients before they are used.

That finds a device which computes wrongly with no error. Its replica would look right, since all workers
update from the same sum.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Sequence

from torch import Tensor

from trainer.distributed.gradients import GradientSum, LocalSum
from trainer.distributed.group import Group
from trainer.distributed.tally import Tally
from trainer.errors import DisagreementError, NodeFault, Outvoted
from trainer.tensors import digests
from trainer.tensors.digests import Digest
from trainer.training.passes.backward import Passes
from trainer.training.passes.batches import Batches
from trainer.training.passes.result import StepResult
from trainer.training.workload import Workload

TOLERANCE, TOLERANCE_IN_16_BITS = 1e-2, 1e-1
"""Without `train.bitwise`: the share of its norm by which a gradient may differ between devices."""


def is_audited(workload: Workload, step: int, *, before_a_save: bool = False) -> bool:
    """Steps that may be saved are too. A run whose audit fails can then go back to its last checkpoint."""
    config = workload.config
    if not config.recovery.audit_every:
        return False
    periods = [config.recovery.audit_every, config.checkpoint.every, config.checkpoint.permanent_every]
    periods += [config.validation.every] if config.validation.best else []
    return (
        before_a_save
        or step == workload.total_steps
        or any(workload.plan.is_due(step, one) for one in periods)
    )


class Audit:
    """Of one step. Workers stand in a ring, and each repeats the share of the one a `shift` behind it."""

    def __init__(self, workload: Workload, group: Group, batches: Batches) -> None:
        self._workload, self._group, self._batches = workload, group, batches
        self._ring = sorted(range(group.size), key=group.nodes.__getitem__)
        workers = max(Counter(group.nodes).values())
        self._shift = workers if 2 * workers <= group.size else 1
        self._borrowed = batches.of_rank(self._behind(group.rank, self._shift))
        self.has_failed = False

    def begin(
        self,
        passes: Passes,
        parameters: Sequence[Tensor],
        compute: Callable[[Passes], None],
        drop_gradients: Callable[[], None],
    ) -> Passes:
        """Repeats another's share, and returns the passes to run in place of those. It is for one phase."""
        self._passes, self._parameters = passes, parameters
        self._compute, self._drop_gradients = compute, drop_gradients
        self._repeated = self._repeat(self._borrowed)
        self._own = _Witness(self._workload, parameters, passes.gradients)
        return dataclasses.replace(passes, gradients=self._own)

    def judge(self) -> None:
        """After the passes. A difference ends the step, whoever turns out to be wrong."""
        group = self._group
        own, repeated = zip(*group.gather((self._own.digest, self._repeated)), strict=True)
        runs = {
            rank: [(rank, own[rank]), (other := self._behind(rank, -self._shift), repeated[other])]
            for rank in range(group.size)
        }
        runs = {rank: two for rank, two in runs.items() if not self._agree(two[0][1], two[1][1])}
        if not runs:
            return
        self.has_failed = True
        for shift in self._tie_breakers():
            third = group.gather(self._repeat(self._batches.of_rank(self._behind(group.rank, shift))))
            for rank, some in runs.items():
                some.append((other := self._behind(rank, -shift), third[other]))
        step = self._passes.result.plan.step
        wrong = {worker for some in runs.values() for worker in self._outvoted(some)}
        for workers in ([worker for worker, _ in some] for some in runs.values()):
            if wrong.isdisjoint(workers):
                raise DisagreementError(
                    f"In the audit of step {step}, the same micro-batches gave different gradients on "
                    f"{' and '.join(dict.fromkeys(map(group.name_of, workers)))}, and no majority tells "
                    "which are right. Unless a node is faulty, the task has randomness or state that the "
                    "trainer cannot see, and cannot use recovery.audit_every."
                )
        words = f"computed other gradients in step {step} than came out when that work was repeated."
        raise Outvoted({rank: NodeFault("audit", f"{group.name_of(rank)} {words}") for rank in wrong})

    def _tie_breakers(self) -> list[int]:
        """With no third worker, all go again. One that erred only once then contradicts itself."""
        size = self._group.size
        if size < 3:
            return list(range(size))
        return [2 * self._shift if 3 * self._shift <= size else self._shift + 1]

    def _outvoted(self, runs: Sequence[tuple[int, Digest]]) -> set[int]:
        """A node has one vote, since its workers share its files. Only within a node do workers vote."""
        found = digests.camps({index: digest for index, (_, digest) in enumerate(runs)}, self._agree)
        nodes = [self._group.nodes[worker] for worker, _ in runs]
        right = digests.majority(found, nodes if len(set(nodes)) > 1 else range(len(runs)))
        return {worker for index, (worker, _) in enumerate(runs) if right and index not in right}

    def _repeat(self, batches: Batches) -> Digest:
        witness = _Witness(self._workload, self._parameters, None)
        aside = {"result": StepResult(self._passes.result.plan), "terms": Tally(self._group).new_terms()}
        self._drop_gradients()
        self._compute(dataclasses.replace(self._passes, batches=batches, gradients=witness, **aside))  # type: ignore[arg-type]
        self._drop_gradients()
        self._passes.status.wait_for_others()
        return witness.digest

    def _agree(self, one: Digest, other: Digest) -> bool:
        return digests.are_close(
            one, other, TOLERANCE_IN_16_BITS if self._workload.runtime.half else TOLERANCE
        )

    def _behind(self, rank: int, shift: int) -> int:
        return self._ring[(self._ring.index(rank) - shift) % len(self._ring)]


class _Witness:
    """Looks at a share's gradients on their way into a sum. Without one, they are dropped."""

    def __init__(self, workload: Workload, parameters: Sequence[Tensor], inner: GradientSum | None) -> None:
        self._layout, self._exact = workload.layout, workload.config.train.bitwise
        self._parameters, self._keeps = parameters, inner is not None
        self._inner = inner = inner or LocalSum(parameters)
        self.begin_step, self.start_exchange, self.sums = inner.begin_step, inner.start_exchange, inner.sums
        self.attach, self.install, self.close = inner.attach, inner.install, inner.close
        self.digest = Digest("")

    def backward(self, index: int, loss: Tensor | None, *, last: bool) -> None:
        if self._layout.shards > 1:
            with self._layout.showing_gradients(self._look):
                self._inner.backward(index, loss, last=last)
            return
        if loss is not None:
            loss.backward()
        # An exact sum takes each micro-batch's gradients away. The others let them add up.
        if self._exact or last:
            self._look([one.grad.to_dense() for one in self._parameters if one.grad is not None])
        self._inner.backward(index, None, last=last)
        for parameter in self._parameters if self._exact and not self._keeps else ():
            parameter.grad = None

    def _look(self, gradients: Sequence[Tensor]) -> None:
        if not all(digests.read_all([one.isfinite().all() for one in gradients])):
            self.digest = Digest("overflowed")  # As is usual in fp16, and NaNs have no fixed bits.
        elif self._exact:
            self.digest = Digest(
                digests.hashed([self.digest, digests.read_all(list(map(digests.checksum, gradients)))])
            )
        elif gradients and self.digest.exact != "overflowed":
            sketches = [*self.digest.sketches, *digests.read_all(list(map(digests.sketch, gradients)))]
            norms, *products = zip(*sketches, strict=True)
            self.digest = Digest("finite", [[math.hypot(*norms), *map(sum, products)]])
