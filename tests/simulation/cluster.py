"""One schedule: real workers on simulated nodes, from their start to the run's outcome.

The workers run the product's own rendezvous, loop, state sync and saver. Only their agents are played.
"""

import collections
import contextlib
import re
from unittest import mock

from components.lifecycle import exit_codes
from components.rendezvous import network as real_network
from components.worker import training
from components.worker.assignment import Assignment
from tests.simulation.checks import ENDS, Checks, Violation
from tests.simulation.faults import Faults
from tests.simulation.kernel import Kernel, Process
from tests.simulation.network import Network, Transport
from tests.simulation.storage import Bucket, SimulatedStorage
from tests.simulation.task import BATCH, STEPS, Drift
from tests.support.runs import merged
from trainer.config import Config
from trainer.layouts.commits import Commits
from trainer.layouts.fsdp.gradients import ShardedSum
from trainer.process.status import Stop, WorkerStatus
from trainer.run.folder import RunFolder, Submission
from trainer.run.records import Submitted
from trainer.storage.publisher import Publisher

LARGE_EVERY = 500
"""Seeds that are multiples of this have 64 members."""
SECONDS_TO_FINISH = 120.0
"""Of simulated time, after the last fault."""
_MOMENTS = re.compile(r"shard|receipt|manifest|generations")


class WorkerProcess(Process):
    """It is also the `Observer` of its own loop."""

    def __init__(self, node, local_rank):
        super().__init__(node.clock_offset)
        self.node, self.local_rank, self._cluster = node, local_rank, node.cluster
        self.member_id = f"{node.record.id}-{local_rank}-{len(self._cluster.workers)}"
        self.status, self.task, self.step, self.group = WorkerStatus(), Drift(), 0, None
        self.frozen = node.silent
        self._cluster.workers[self.member_id] = self
        self._cluster.kernel.spawn(self, self._run)

    def weights(self):
        return self.task.model[0].tolist()

    def joined(self, group, step):
        self._cluster.log(
            f"{self.member_id} is rank {group.rank}/{group.size} of {group.generation} at {step}"
        )
        self.group = (group.generation, group.shard)
        self._cluster.checks.joined(self, group, step)
        self.step = step

    def stepped(self, group, step):
        self._cluster.checks.stepped(self, step)
        self.step = step
        self._cluster.kernel.sleep(0.2)

    def holds(self, step):
        return False

    def end(self, code=None):
        if not self.dead:
            self.dead = True
            self._cluster.network.change()
            self.node.worker_ended(self, code)

    def _run(self):
        cluster, record = self._cluster, self.node.record
        cluster.kernel.sleep(cluster.kernel.random.uniform(0, 0.3))
        run = RunFolder(SimulatedStorage(cluster.bucket))
        submission = Submission(run, cluster.record)
        submission.config = cluster.config
        assignment = Assignment(run.url, cluster.record, record, self.member_id, self.local_rank, 64)
        transport = Transport(cluster.network, self, cluster.config.recovery.heartbeat_timeout / 5)
        publisher = Publisher(run.storage)
        self.program = training.Worker(submission, assignment, self.status, publisher, self, transport)
        code = self.program.run()
        if code == exit_codes.LEFT and not self.status.stop and cluster.shards > 1:
            cluster.checks.gave_up(self)
        publisher.close(patience=2.0)
        self.end(code)


class Node:
    """An agent, and the scheduler that replaces it."""

    def __init__(self, cluster, name):
        self.cluster, self.name, self.silent, self.leaving, self.gone = cluster, name, False, False, False
        self.clock_offset = cluster.kernel.random.uniform(-100, 100)
        size = cluster.config.resources.workers_per_node
        identity = f"{name}.{len(cluster.network.nodes)}"
        self.record = real_network.Node(
            id=identity, name=name, host=name, addresses=(name,), pulse_port=0, workers=size
        )
        cluster.network.nodes[identity] = self
        self.workers = {rank: WorkerProcess(self, rank) for rank in range(size)}

    def worker_ended(self, worker, code):
        if self.leaving:
            if all(other.dead for other in self.workers.values()):
                self.end()
        elif code != exit_codes.OVER:
            self.workers[worker.local_rank] = WorkerProcess(self, worker.local_rank)

    def ask_to_leave(self):
        self.leaving = True
        for worker in self.workers.values():
            worker.status.ask_to_stop(Stop.LEAVE)
            if not worker.status.generation:
                worker.end()

    def freeze(self):
        self.silent = True
        for worker in self.workers.values():
            worker.frozen = True

    def thaw(self):
        self.silent = False
        for worker in self.workers.values():
            self.cluster.kernel.thaw(worker)

    def end(self):
        if not self.gone:
            self.gone = self.leaving = True
            for worker in self.workers.values():
                worker.end()
            self.cluster.later(
                self.cluster.kernel.random.uniform(0.1, 3), lambda: Node(self.cluster, self.name)
            )


class Cluster:
    def __init__(self, seed, script=None, *, as_if_large=None, sharded=False, **changes):
        """A `script` is called with the cluster in place of the random faults. `changes` alter the spec."""
        self.seed, self.kernel, self._script = seed, Kernel(seed), script
        self.as_if_large = seed % 2 and not script if as_if_large is None else as_if_large
        spec = _choose_spec(self.kernel.random, large=seed % LARGE_EVERY == 0 and not sharded)
        spec = merged(spec, _choose_shards(self.kernel.random)) if sharded else spec
        self.config = Config.model_validate(merged(spec, changes))
        self.shards = self.config.train.shards
        self.record = Submitted(number=1, scheduler="simulation", spec={}, workdir="/")
        spares = self.kernel.random.random() < 0.2 and not script
        self.names = [f"n{index}" for index in range(self.config.resources.nodes.max + spares)]
        self.network = Network(self.kernel, self._notice)
        self.bucket = Bucket(self.kernel, self._notice, metered=self.kernel.random.random() < 0.5)
        self.bucket.objects["submissions/000001/submission.json"] = self.record.encode()
        self.workers, self.trace, self.seen = {}, [], collections.Counter()
        self.checks, self.faults = Checks(self.bucket.objects, self.workers, self.config), Faults(self)
        self._outside, self._disturbed = Process(), False

    def run(self):
        self.log(f"{self.config.resources}, metered: {self.bucket.metered}")
        with (
            self.kernel.installed(),
            mock.patch.object(training, "build_task", lambda _: self.kernel.process.task),
            contextlib.redirect_stdout(self),
            self._shards_simulated() if self.shards > 1 else contextlib.nullcontext(),
            _taken_for_large() if self.as_if_large else contextlib.nullcontext(),
        ):
            for name in self.names:
                Node(self, name)
            self.kernel.spawn(self._outside, self._disturb)
            self.kernel.run(done=lambda: "submissions/000001/outcome.json" in self.bucket.objects)
        assert self._disturbed or not self._script, "the run ended before its script"
        self.checks.ended()
        return self

    def living_nodes(self):
        return [node for node in self.network.nodes.values() if not node.gone]

    def living_workers(self):
        return [worker for worker in self.workers.values() if not worker.dead]

    def wait_until(self, condition):
        """For a script."""
        deadline = self.kernel.now + SECONDS_TO_FINISH
        while not condition():
            assert self.kernel.now < deadline
            self.kernel.sleep(0.01)

    def later(self, seconds, action):
        self.kernel.spawn(self._outside, lambda: (self.kernel.sleep(seconds), action()))

    def log(self, text):
        self.trace.append(f"{self.kernel.now:8.3f}  {text}")

    def write(self, text):
        """As the workers' standard output."""
        if text.strip():
            self.log(f"{self.kernel.process.member_id}: {text}")

    def flush(self):
        pass

    @contextlib.contextmanager
    def _shards_simulated(self):
        """Backward passes cannot interleave on one real thread. So gradients are sent after each."""

        def backward(gradients, *arguments, real=ShardedSum.backward, **options):
            replica, held = gradients._engine.replica, []
            with mock.patch.object(replica, "send_gradients", lambda *one: held.append(one)):
                real(gradients, *arguments, **options)
            for one in held:
                replica.send_gradients(*one)

        def commit(commits, group, change, real=Commits.commit):
            def noticed():
                self._notice(moment)
                change.apply()

            moment = "commit"
            try:
                real(commits, group, change._replace(apply=noticed))
            finally:
                moment = "roll forward"

        with (
            mock.patch.object(ShardedSum, "backward", backward),
            mock.patch.object(Commits, "commit", commit),
        ):
            yield

    def _disturb(self):
        self._script(self) if self._script else self.faults.run()
        self._disturbed = True
        self.kernel.sleep(SECONDS_TO_FINISH)
        raise Violation(f"{ENDS}: it has no outcome {SECONDS_TO_FINISH:g} s after the last")

    def _notice(self, moment, detail=None):
        if moment in ("roster", "written", "deleted"):
            getattr(self.checks, moment)(detail)
        if moment == "written" and (found := _MOMENTS.search(detail)):
            moment = found[0].replace("generations", "claim")
        if moment in ("claim", "manifest", "verdict", "deleted", "roll forward"):
            self.log(f"{self.kernel.process.member_id} {moment}: {detail!s:.100}")
        self.seen[moment] += 1
        self.faults.at(moment)


@contextlib.contextmanager
def _taken_for_large():
    """The tiny state then travels in pieces and beside steps, and its frozen weights are stored once."""
    with (
        mock.patch("trainer.training.state.OVERLAP_BYTES", 0),
        mock.patch("trainer.tensors.frozen.LEAST_BYTES", 0),
        mock.patch("trainer.copying.landing.LARGE_BYTES", 8),
        mock.patch("trainer.copying.transfer.PIECE_BYTES", 8),
    ):
        yield


def _choose_spec(random, *, large):
    nodes, workers = random.choice([(64, 1), (8, 8)] if large else [(2, 1), (3, 1), (3, 1), (4, 1), (2, 2)])
    return {
        "name": "run",
        "task": "tests.simulation.task:Drift",
        "resources": {"nodes": f"{random.choice((1, 1, 2))}-{nodes}", "workers": workers},
        "train": {
            "duration": f"{STEPS} steps",
            "batch_size": BATCH,
            "micro_batch_size": BATCH // 2,
            "bitwise": random.random() < 0.5,
            "schedule": "constant",
            "threads": 1,
        },
        "validation": {"every": "5 steps", "best": [{"metric": "loss", "mode": "min"}]},
        "checkpoint": {
            "every": random.choice(("1 step", "2 steps", "1s")),
            "keep": random.choice((1, 2)),
            "permanent_every": random.choice((None, "3 steps")),
        },
        "recovery": {"heartbeat_timeout": "1s", "join_window": "1s"},
        "logging": {"every": "1 step"},
    }


def _choose_shards(random):
    """With and without a second replica or a spare."""
    shards, nodes, workers = random.choice(
        [(2, 2, 1), (2, 3, 1), (2, 4, 1), (2, 4, 1), (2, 5, 1), (2, 2, 2), (3, 3, 2)]
    )
    return {
        "resources": {"nodes": f"{random.choice((1, 1, 2))}-{nodes}", "workers": workers},
        "train": {"shards": shards},
    }
