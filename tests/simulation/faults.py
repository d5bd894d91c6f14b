"""What the simulation does to a run, and when."""

from tests.simulation.kernel import Signal

MOMENTS = ("claim", "joined", "roster", "verdict", "collective", "shard", "receipt", "manifest", "deleted")
"""Races hide in narrow windows, so most faults wait for one of these and hit the worker that is at it."""


class Faults:
    KINDS = (
        *("kill_worker", "kill_node", "kill_others", "kill_all", "power_cut", "notice", "notice_to_all"),
        *("stall_worker", "stall_node", "partition", "cut_link"),
        *("storage_outage", "flaky_storage", "slow_storage", "intruder"),
    )

    def __init__(self, cluster):
        self._cluster, self._kernel, self._random = cluster, cluster.kernel, cluster.kernel.random
        self._armed, self._sprung = None, Signal(self._kernel)
        self.fired, self._moments = [], MOMENTS + ("commit",) * 4 * (cluster.shards > 1)

    def run(self):
        """The first comes during the first second of training, or even before it."""
        self._kernel.sleep(self._random.uniform(0.3, 1.5))
        for _ in range(self._random.randint(1, 5)):
            kind = self._random.choice(self.KINDS)
            self._armed = (self._random.choice(self._moments), kind)
            patience = self._random.choice((0, 1, 3)) if self.fired else 0.5
            if not self._kernel.wait_until(lambda: not self._armed, self._sprung, timeout=patience):
                self._fire(self._random.choice(self._cluster.living_workers() or [None]))
            self._kernel.sleep(self._random.choice((0.01, 0.5, 4)) * self._random.random())

    def at(self, moment):
        if self._armed and self._armed[0] == moment:
            # This one has the commit's result. It takes the loss of another to keep that from the rest.
            victims = self._cluster.living_workers() if moment == "commit" else None
            self._fire(self._random.choice(victims) if victims else self._kernel.process)
            self._sprung.fire()
            self._kernel.sleep(0)  # If it is dead or frozen now, it stops right here.

    def _fire(self, worker):
        (_, kind), self._armed = self._armed, None
        if worker:
            self.fired.append(kind)
            self._cluster.log(f"FAULT {kind} at {worker.member_id}")
            getattr(self, kind)(worker)
            self._cluster.network.change()

    def kill_worker(self, worker):
        worker.end()

    def kill_node(self, worker):
        worker.node.end()

    def kill_others(self, worker):
        for node in self._cluster.living_nodes():
            if node is not worker.node:
                node.end()

    def kill_all(self, worker):
        for node in self._cluster.living_nodes():
            node.end()

    def power_cut(self, worker):
        worker.node.silent = True
        worker.node.end()

    def notice(self, worker):
        worker.node.ask_to_leave()

    def notice_to_all(self, worker):
        for node in self._cluster.living_nodes():
            node.ask_to_leave()

    def stall_worker(self, worker):
        """Its agent kills it, unless it comes back within the heartbeat timeout."""
        worker.frozen, seconds = True, self._duration()
        timeout = self._cluster.config.recovery.heartbeat_timeout
        self._later(
            min(seconds, timeout), worker.end if seconds > timeout else lambda: self._kernel.thaw(worker)
        )

    def stall_node(self, worker):
        node = worker.node
        node.freeze()
        self._later(self._duration(), node.thaw)

    def partition(self, worker):
        names = self._cluster.names
        side = {worker.node.name, *self._random.sample(names, self._random.randrange(len(names) // 2 + 1))}
        self._for_a_while(self._cluster.network.cuts, (side, set(names) - side))

    def cut_link(self, worker):
        other = self._random.choice([name for name in self._cluster.names if name != worker.node.name])
        self._for_a_while(self._cluster.network.cuts, ({worker.node.name}, {other}))

    def intruder(self, worker):
        """It has no key, and spoils every entry of every store, also with what it has seen in others."""
        servers = self._cluster.network.servers.values()
        seen = [value for server in servers for value in server.values.values()]
        for server in servers:
            for name, value in list(server.values.items()):
                other = self._random.choice(seen)
                server.values[name] = self._random.choice((b"\xff{", other, value + other, 2 * value, b""))
                if not server.values[name]:
                    del server.values[name]
            server.written.fire()

    def storage_outage(self, worker):
        self._trouble("outage", worker)

    def flaky_storage(self, worker):
        self._trouble("flaky", worker)

    def slow_storage(self, worker):
        self._trouble("slow", worker)

    def _trouble(self, kind, worker):
        names = self._random.choice(([worker.node.name], self._cluster.names))
        self._for_a_while(self._cluster.bucket.troubles, (kind, names))

    def _duration(self):
        return self._random.uniform(0.1, 4) * self._cluster.config.recovery.heartbeat_timeout

    def _for_a_while(self, troubles, trouble):
        troubles.append(trouble)
        self._later(self._duration(), lambda: troubles.remove(trouble))

    def _later(self, seconds, repair):
        def mend():
            repair()
            self._cluster.log("a fault is over")
            self._cluster.network.change()

        self._cluster.later(seconds, mend)
