"""The decisions around an NCCL backend, which need no GPU."""

import threading
from types import SimpleNamespace

from torch._C._distributed_c10d import ErrorType

from components.worker.process_group import abort_when_ended


def test_a_collective_that_timed_out_ends_the_generation_and_is_only_then_aborted():
    ended, happened = threading.Event(), []

    def propose(verdict):
        happened.append(verdict.detail)
        ended.set()

    backend = SimpleNamespace(get_error=lambda: ErrorType.TIMEOUT, abort=lambda: happened.append("abort"))
    abort_when_ended(backend, SimpleNamespace(ended=ended, propose=propose))
    assert happened == ["an NCCL collective timed out", "abort"]
