"""Threads and a clock for simulated processes, all on one real thread, so that a seed decides every order.

A thread runs until it waits, and time passes only while all do. `installed` puts this in the place of the
`time` and `threading` modules, for the product's code alone.
"""

import contextlib
import gc
import heapq
import itertools
import math
import random
import sys
import threading
import time
import uuid
from types import SimpleNamespace

import torch
from greenlet import GreenletExit, getcurrent, greenlet


class Process:
    def __init__(self, clock_offset=0.0):
        self.clock_offset = clock_offset
        self.dead = self.frozen = False
        self.woken_while_frozen = []


class Signal:
    """Wakes the threads that wait for it at this moment."""

    def __init__(self, kernel):
        self.kernel, self.waiters = kernel, {}

    def fire(self):
        waiters, self.waiters = self.waiters, {}
        for thread, turn in waiters.items():
            self.kernel.wake(thread, turn)


class Kernel:
    def __init__(self, seed):
        self.random, self.now = random.Random(seed), 0.0
        self._queue, self._order, self._threads = [], itertools.count(), []
        self._scheduler, self._over = getcurrent(), False

    @property
    def process(self):
        return getattr(getcurrent(), "process", None) or Process()

    def spawn(self, process, function, *arguments):
        thread = greenlet(lambda: function(*arguments), self._scheduler)
        thread.process, thread.turn, thread.grad_enabled = process, 0, True
        self._threads.append(thread)
        self.wake(thread, 0)

    def wake(self, thread, turn, delay=0.0):
        """A little late, as on a real machine. A wake-up for an earlier wait is void."""
        lateness = self.random.random() * (0.05 if self.random.random() < 0.002 else 0.0005)
        heapq.heappush(self._queue, (self.now + delay + lateness, next(self._order), thread, turn))

    def wait(self, *signals, timeout=math.inf):
        if self._over:
            raise GreenletExit
        thread = getcurrent()
        for signal in signals:
            signal.waiters[thread] = thread.turn
        if timeout < math.inf:
            self.wake(thread, thread.turn, timeout)
        thread.grad_enabled = torch.is_grad_enabled()
        self._scheduler.switch()

    def wait_until(self, condition, *signals, timeout=None):
        deadline = math.inf if timeout is None else self.now + timeout
        while not (met := condition()) and self.now < deadline:
            self.wait(*signals, timeout=deadline - self.now)
        return met

    def sleep(self, seconds):
        self.wait(timeout=seconds)

    def thaw(self, process):
        process.frozen, woken, process.woken_while_frozen = False, process.woken_while_frozen, []
        for thread, turn in woken:
            self.wake(thread, turn)

    def run(self, done):
        """An exception in any thread ends the simulation."""
        while self._queue and not done():
            self.now, _, thread, turn = heapq.heappop(self._queue)
            if turn != thread.turn or thread.process.dead:
                continue
            if thread.process.frozen:
                thread.process.woken_while_frozen.append((thread, turn))
                continue
            thread.turn += 1
            if thread.grad_enabled != torch.is_grad_enabled():  # torch keeps it for each real thread.
                torch.set_grad_enabled(thread.grad_enabled)
            thread.switch()

    @contextlib.contextmanager
    def installed(self):
        stand_ins = {
            time: SimpleNamespace(
                sleep=self.sleep,
                monotonic=lambda: 1000 + self.now + self.process.clock_offset,
                perf_counter=lambda: self.now,
                time=lambda: 1.8e9 + self.now + self.process.clock_offset,
            ),
            threading: SimpleNamespace(
                Thread=lambda target, args=(), **_: Thread(self, target, args),
                Event=lambda: Event(self),
                Lock=lambda: Lock(self),
            ),
            uuid: SimpleNamespace(uuid4=lambda: uuid.UUID(int=self.random.getrandbits(128))),
        }
        replaced = [
            (vars(module), real)
            for name, module in sys.modules.items()
            if name.startswith(("trainer.", "components."))
            for real in stand_ins
            if vars(module).get(real.__name__) is real
        ]
        retry = vars(sys.modules["trainer.storage.retry"])
        gc.disable()  # A store or a backend closes with its last reference, and must not depend on a sweep.
        try:
            for names, real in replaced:
                names[real.__name__] = stand_ins[real]
            retry["random"] = SimpleNamespace(SystemRandom=lambda: self.random)
            yield
        finally:
            self._over = True
            for thread in self._threads:
                thread.throw()
                del thread.process  # The collector does not see a cycle through a greenlet.
            for names, real in [*replaced, (retry, random)]:
                names[real.__name__] = real
            torch.set_grad_enabled(True)
            gc.enable()


class Event:
    def __init__(self, kernel):
        self._kernel, self._signal, self._is_set = kernel, Signal(kernel), False

    def is_set(self):
        return self._is_set

    def set(self):
        self._is_set = True
        self._signal.fire()

    def wait(self, timeout=None):
        return self._kernel.wait_until(self.is_set, self._signal, timeout=timeout)


class Lock:
    def __init__(self, kernel):
        self._kernel, self._released, self._held = kernel, Signal(kernel), False

    def __enter__(self):
        while self._held:
            self._kernel.wait(self._released)
        self._held = True

    def __exit__(self, *_):
        self._held = False
        self._released.fire()


class Thread:
    def __init__(self, kernel, target, arguments):
        self._kernel, self._work, self._ended = kernel, [(target, arguments)], Event(kernel)

    def start(self):
        self._kernel.spawn(self._kernel.process, self._run)

    def join(self, timeout=None):
        self._ended.wait(timeout)

    def _run(self):
        target, arguments = self._work.pop()
        target(*arguments)
        self._ended.set()
