"""Liveness probes, c10d stores and gloo collectives between simulated nodes, which fail as the real ones do.

A process that dies closes its sockets, so its peers get errors. One that is frozen or cut off gives silence.
"""

import contextlib
import itertools
import math
from types import SimpleNamespace

import torch

from tests.simulation.kernel import Signal


class Network:
    def __init__(self, kernel, notice):
        self.kernel, self.notice = kernel, notice
        self.nodes, self.servers, self.ports = {}, {}, itertools.count(1)
        self.cuts = []
        """Pairs of sets of nodes' names, between which nothing passes."""
        self.changed, self.version = Signal(kernel), 0

    def change(self):
        """Call it after any death, freeze, cut or repair."""
        self.version += 1
        self.changed.fire()

    def passes(self, own, other):
        a, b = own.name, other.name
        return not other.silent and not any((a in x and b in y) or (a in y and b in x) for x, y in self.cuts)

    def answers(self, own, process):
        """With data, or with a reset if it is dead."""
        return self.passes(own, process.node) and (process.dead or not process.frozen)

    def travel(self):
        self.kernel.sleep(0.0005)


class Transport:
    """One worker's end, in place of `components.rendezvous.transport.Transport`."""

    def __init__(self, network, process, patience):
        self._network, self._kernel, self._process, self._patience = (
            network,
            network.kernel,
            process,
            patience,
        )

    def living(self, node):
        network, other = self._network, self._network.nodes[node.id]
        network.travel()
        if not self._await(lambda: network.passes(self._process.node, other), self._patience):
            return None
        return frozenset(worker.member_id for worker in other.workers.values() if not worker.dead)

    def route(self, node):
        return node.addresses[0], self._process.node.name

    def listen(self, node):
        port = next(self._network.ports)
        return contextlib.nullcontext(SimpleNamespace(getsockname=lambda: (node.name, port)))

    def host_store(self, node, listener):
        server = self._network.servers[listener.getsockname()[1]] = Server(self._network, self._process)
        self._network.change()
        return HostedStore(self._network, self._process, server)

    def connect_store(self, address, port, timeout):
        def accepts():
            server = self._network.servers.get(port)
            return server and server.is_open and self._network.answers(self._process.node, server.host)

        if not self._await(accepts, timeout):
            raise RuntimeError("the connection to the store timed out")
        return Store(self._network, self._process, self._network.servers[port])

    def connect_gloo(self, store, rank, size, address, *, connect_timeout, timeout):
        server = store.signed.raw.server
        store.set(f"address of {rank}", address)
        store.wait([neighbour := f"address of {(rank + 1) % size}"], connect_timeout)
        assert store.get(neighbour).decode() in {node.name for node in self._network.nodes.values()}
        ring = server.rings.setdefault(store._prefix, Ring(self._network, size))
        ring.members[rank] = self._process
        backend = Gloo(ring, rank)
        backend.allreduce([torch.zeros(1)]).wait(connect_timeout)
        return backend

    def _await(self, condition, timeout):
        return self._kernel.wait_until(condition, self._network.changed, timeout=timeout)


class Server:
    def __init__(self, network, host):
        self.host, self.values, self.closed, self.rings = host, {}, False, {}
        self.written = Signal(network.kernel)

    @property
    def is_open(self):
        return not (self.closed or self.host.dead)


class Store:
    def __init__(self, network, process, server):
        self._network, self._process, self.server = network, process, server

    def wait(self, keys, timeout=None):
        self._reach(*keys, timeout=timeout and timeout.total_seconds())

    def set(self, key, value):
        self._write(key, value, appended=False)

    def append(self, key, value):
        self._write(key, value, appended=True)

    def compare_set(self, key, expected, value):
        assert expected == value, "it serves only to read"
        self._reach()
        return self.server.values.get(key, expected.encode())

    def _write(self, key, line, *, appended):
        self._reach()
        self.server.values[key] = (self.server.values.get(key, b"") if appended else b"") + line
        self.server.written.fire()
        self._network.notice(key.partition("/")[0], line[65:-1])  # Without its signature.

    def _reach(self, key=None, timeout=None):
        network, server = self._network, self.server

        def replies():
            ready = key is None or key in server.values or not server.is_open
            return ready and network.answers(self._process.node, server.host)

        network.travel()
        if not network.kernel.wait_until(replies, network.changed, server.written, timeout=timeout):
            raise RuntimeError("the wait timed out")
        if not server.is_open:
            raise RuntimeError("the store has closed the connection")


class HostedStore(Store):
    def __del__(self):
        self.server.closed = True
        self._network.change()


class Ring:
    """What the members of one gloo group share."""

    def __init__(self, network, size):
        self.network, self.size, self.members, self.closed, self.collectives = network, size, {}, set(), {}
        self._absent = {}

    def absent(self, rank):
        """The ranks that this one cannot hear, and for each whether it has seen their sockets close."""
        network, version = self.network, (self.network.version, len(self.members))
        if self._absent.get(rank, (None,))[0] != version:
            found = {}
            for other, process in self.members.items():
                answers = network.answers(self.members[rank].node, process)
                if not answers or process.dead or other in self.closed:
                    found[other] = answers
            self._absent[rank] = version, found
        return self._absent[rank][1]


class Gloo:
    def __init__(self, ring, rank):
        self._ring, self._rank, self._serial = ring, rank, itertools.count()

    def __del__(self):
        self._ring.closed.add(self._rank)
        self._ring.network.change()

    def allreduce(self, tensors):
        return self._start("sum", tensors[0].clone(), tensors[0], lambda sent: torch.stack(sent).sum(0))

    def broadcast(self, tensor, root):
        return self._start("broadcast", tensor.clone(), tensor, lambda sent: sent[root])

    def _allgather_base(self, output, own):
        return self._start("gather", own.clone(), output, torch.cat)

    def alltoall_base(self, output, own, receive, send):
        def by_receiver(sent):
            return [torch.cat(parts) for parts in zip(*sent, strict=True)]

        return self._start("exchange", own.clone().split(send), output, by_receiver)

    def _start(self, kind, sent, output, combine):
        ring, serial = self._ring, next(self._serial)
        collective = ring.collectives.get(serial) or Collective(ring, kind)
        ring.collectives[serial] = collective
        assert collective.kind == kind, f"one rank starts a {kind} where another started a {collective.kind}"
        collective.add(self._rank, sent, combine)
        ring.network.notice("collective")
        return Work(ring, self._rank, collective, output)


class Collective:
    def __init__(self, ring, kind):
        self.kind, self._size, self._sent = kind, ring.size, {}
        self.result, self.finished, self.complete = None, set(), Signal(ring.network.kernel)

    def add(self, rank, sent, combine):
        self._sent[rank] = sent
        if len(self._sent) == self._size:
            self.result = combine([self._sent[rank] for rank in range(self._size)])
            self.complete.fire()


class Work:
    """Ranks finish one by one, so a fault can leave some with the result and others without."""

    def __init__(self, ring, rank, collective, output):
        self._ring, self._rank, self._collective, self._output = ring, rank, collective, output
        self._failed = False

    def is_completed(self):
        return self._failed or self._rank in self._collective.finished

    def wait(self, timeout=None):
        network, collective = self._ring.network, self._collective
        seconds = timeout.total_seconds() if timeout else math.inf
        if not network.kernel.wait_until(self._settle, network.changed, collective.complete, timeout=seconds):
            raise RuntimeError("the wait timed out")
        if self._failed:
            raise RuntimeError("the connection was closed by a peer")
        return True

    def _settle(self):
        ring, rank, collective = self._ring, self._rank, self._collective
        if self.is_completed():
            return True
        absent = {
            other: closed for other, closed in ring.absent(rank).items() if other not in collective.finished
        }
        if collective.result is not None and not absent:
            self._output.copy_(
                collective.result[rank] if collective.kind == "exchange" else collective.result
            )
            collective.finished.add(rank)
        else:  # Only a neighbour in the ring gets an error.
            self._failed = any(absent.get((rank + side) % ring.size) for side in (-1, 1))
        return self.is_completed()
