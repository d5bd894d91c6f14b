"""NCCL's ways on top of gloo, so that the code for it runs without a GPU. `install` puts it in NCCL's place.

- Collectives are kernels in a queue. `wait` returns at once, and the thread's next tensor operation is what
  waits, as a later kernel would.
- A dead peer gives no error. The collective stays pending until an abort.
- After an abort, every collective completes with garbage.
- Connections are made inside a collective's first call, which waits for all peers and can time out. With
  NCCL_RUNTIME_CONNECT=0 they are made at the start, but for all-to-all.
- An abort during another call, or a new communicator during an abort, ends the process.

Faults are dicts of `do`, `at` (the collective), and optionally `rank`, `least_bytes` and `after` (how many of
those pass first). Each fires once in a run. `lose` never completes. `tear` is a kernel that was aborted:
it sends half of its data, and its peers notice nothing.
"""

import contextlib
import os
import queue
import threading
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from trainer import torch_private
from trainer.distributed import group, nccl, nccl_settings

_this_thread = threading.local()
_aborting = threading.Event()
_seen = Counter()


class Work:
    def __init__(self, communicator):
        self.communicator, self.done = communicator, threading.Event()

    def is_completed(self):
        with self.communicator.call():
            return self.done.is_set()

    def wait(self):
        with self.communicator.call():
            if not hasattr(_this_thread, "stream"):
                _this_thread.stream = Stream().__enter__()
            _this_thread.stream.ahead.append(self)
        return True


class Stream(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.ahead = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        while self.ahead:
            self.ahead.pop().done.wait()
        if function is torch.Tensor.backward and not kwargs["inputs"]:  # Its hooks must wait too.
            with self:
                ends, ones = (args[0],), (torch.ones_like(args[0]),)
                keeps, options = (
                    bool(kwargs["retain_graph"]),
                    {"allow_unreachable": True, "accumulate_grad": True},
                )
                return torch.autograd.graph._engine_run_backward(ends, ones, keeps, False, (), **options)
        return function(*args, **(kwargs or {}))


class Communicator:
    faults, notes = (), None

    @staticmethod
    def Options():
        return SimpleNamespace(config=SimpleNamespace(blocking=1))

    def __init__(self, store, rank, size, options=None):
        if _aborting.is_set():
            self.misuse("a new communicator during an abort")
        self.store, self.rank, self.size = dist.PrefixStore("simulated", store), rank, size
        self.blocking = options is None or options.config.blocking
        self.kernels, self.works, self.connected = queue.SimpleQueue(), [], set()
        self.calls, self.aborted = set(), threading.Event()
        self.note("communicators")
        threading.Thread(target=self.run_kernels, daemon=True).start()

    def name(self):
        return "nccl"

    def eager_connect_single_device(self, device):
        if self.rank == 0:
            self.store.set("unique-id", "")
        self.store.get("unique-id")

    def get_error(self):
        with self.call():
            return

    def allreduce(self, tensors):
        return self.launch("allreduce", tensors[0], tensors[0], lambda gloo, out, _: gloo.allreduce([out]))

    def broadcast(self, tensor, root):
        return self.launch("broadcast", tensor, tensor, lambda gloo, out, _: gloo.broadcast(out, root))

    def _allgather_base(self, output, own):
        return self.launch("allgather", output, own, lambda gloo, *both: gloo._allgather_base(*both))

    def alltoall_base(self, output, own, *splits):
        return self.launch("alltoall", output, own, lambda gloo, *both: gloo.alltoall_base(*both, *splits))

    def abort(self):
        _aborting.set()
        if self.calls:
            self.misuse("an abort during another call")
        self.aborted.set()
        self.kernels.put(None)
        for work in list(self.works):
            work.done.wait()
        time.sleep(0.05)  # A real one takes a while.
        _aborting.clear()
        self.note("aborts")

    @contextlib.contextmanager
    def call(self):
        if self.aborted.is_set():
            self.misuse("a call during or after an abort")
        self.calls.add(threading.get_ident())
        try:
            yield
        finally:
            self.calls.discard(threading.get_ident())

    def launch(self, kind, output, own, collective):
        with self.call():
            self.connect("communicator")
            if kind == "alltoall" or os.environ.get("NCCL_RUNTIME_CONNECT") != "0":
                with torch._C.DisableTorchFunction():
                    self.connect(kind if kind == "alltoall" else f"{kind} of {output.dtype}")
            self.works.append(work := Work(self))
            self.kernels.put((work, kind, output, own, collective))
            return work

    def connect(self, what):
        if what in self.connected:
            return
        patience = 3600 if self.blocking else int(os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"])
        deadline = time.monotonic() + patience
        with contextlib.suppress(RuntimeError):
            self.store.add(what, 1)
            while self.store.add(what, 0) < self.size and time.monotonic() < deadline:
                time.sleep(0.005)
            if time.monotonic() < deadline:
                self.connected.add(what)
                return
        raise dist.DistBackendError(f"NCCL timeout in: NCCLUtils.cpp\nLast error:\nconnecting {what}")

    def run_kernels(self):
        connected = []
        threading.Thread(target=lambda: connected.append(self.connect_gloo()), daemon=True).start()
        while kernel := self.kernels.get():
            work, kind, output, own, collective = kernel
            fault = self.fault_at(kind, max(output.nbytes, own.nbytes))
            # On copies, so that gloo never writes into a tensor after its abort.
            result = output.clone()
            sent = result if own is output else own.clone()
            if fault == "tear":
                sent.view(-1)[sent.numel() // 2 :] = 0
            if fault != "lose" and self.completes(connected, collective, result, sent):
                output.copy_(result)
            else:
                self.aborted.wait()
                output.view(-1)[output.numel() // 2 :] = 0
            self.works.remove(work)
            work.done.set()

    def completes(self, connected, collective, result, sent):
        while not connected and not self.aborted.wait(0.002):
            pass
        with contextlib.suppress(RuntimeError):
            if connected and connected[0] and not self.aborted.is_set():
                work = collective(connected[0], result, sent)
                while not self.aborted.is_set():
                    with contextlib.suppress(RuntimeError):
                        return work.wait(timedelta(milliseconds=20))
                    if work.is_completed():
                        return work.wait()
        return False

    def connect_gloo(self):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        with contextlib.suppress(RuntimeError):
            return dist.ProcessGroupGloo(self.store.clone(), self.rank, self.size, options)
        return None

    def fault_at(self, kind, size):
        for index, fault in enumerate(self.faults):
            if (fault["at"], fault.get("rank", self.rank)) == (kind, self.rank) and size >= fault.get(
                "least_bytes", 0
            ):
                _seen[index] += 1
                with contextlib.suppress(FileExistsError):
                    if _seen[index] > fault.get("after", 0):
                        Path(self.notes, f"fired-nccl-{index}").touch(exist_ok=False)
                        return fault["do"]
        return None

    def note(self, name, text=""):
        if self.notes:
            with Path(self.notes, name).open("a") as file:
                file.write(f"{os.getpid()} {text}\n")

    def misuse(self, what):
        self.note("misuses", what)
        os.abort()


def install(notes, faults=()):
    """For the workers of an agent."""
    Communicator.notes, Communicator.faults = notes, faults
    nccl.backend_name = lambda device: "nccl"
    dist.ProcessGroupNCCL = Communicator
    group._POLL_SECONDS = 1e-3  # The workers share their cores with their "devices".


def install_as_default(notes, faults=()):
    """For workers under torchrun, whose default group stays gloo's."""

    def default_backend(_):
        world = dist.group.WORLD
        return Communicator(world.get_group_store(), world.rank(), world.size())

    Communicator.notes, Communicator.faults = notes, faults
    torch_private.default_backend = default_backend
    nccl_settings.prepare_process()
    group._POLL_SECONDS = 1e-3
