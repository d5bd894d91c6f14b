import pytest

from trainer.distributed.group import Group
from trainer.errors import GroupBroken


class Twin:
    """A backend whose one peer has the same values. Once `aborted`, it leaves what the last sum left."""

    aborted = False

    def allreduce(self, tensors):
        if self.aborted:
            tensors[0].copy_(self.last)
        else:
            self.last = tensors[0].mul_(2)
        return self

    def wait(self, timeout=None):
        return True


def test_a_sum_that_completes_with_stale_values_breaks_the_group():
    group = Group(size=2, backend=Twin())
    assert group.sum([1.5, 0]) == [3.0, 0.0]
    group.backend.aborted = True
    with pytest.raises(GroupBroken, match="without every worker's part"):
        group.sum([1.5, 0])
