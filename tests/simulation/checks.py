"""What must hold under any schedule. It is judged by the stores, and by each worker's weights."""

import collections
import hashlib
import json

import torch

from components.rendezvous.messages import Roster
from tests.simulation.task import STEPS, weights_by_step
from trainer.run.catalog import CheckpointId
from trainer.tensors import shards
from trainer.tensors.rooms import Room

ONE_GROUP = "at most one group commits"
NEWEST_WINS = "the newest state wins"
NOTHING_LOST = "no committed checkpoint is lost"
ENDS = "the run ends once faults stop"


class Violation(BaseException):
    """No `Exception`, so that none of the product's handlers takes it."""


def require(holds, rule, detail):
    if not holds:
        raise Violation(f"{rule}: {detail}")


class Checks:
    def __init__(self, objects, workers, config):
        self._objects, self._workers, self._config = objects, workers, config
        self._places = {}
        """The worker of each generation and rank."""
        self._at_roster = {}
        """For each worker, the furthest step of its next group's members, and the checkpoints back then."""
        self._latest_generation = 0
        self._finished_late = set()
        self._manifests = {}
        self._stale = set()
        """Checkpoints that landed after a later generation was claimed, which need not know of them."""

    def roster(self, value):
        roster = Roster.model_validate_json(value)
        workers = [self._workers[member.id] for member in (*roster.members, *roster.spares)]
        known = self._furthest_whole(workers), self._present() - self._stale
        self._at_roster |= dict.fromkeys(workers, known)

    def joined(self, worker, group, step):
        seated = self._places.setdefault((group.generation, group.rank), worker)
        require(seated is worker, ONE_GROUP, f"generation {group.generation} has two ranks {group.rank}")
        furthest, saved = self._at_roster[worker]
        # A coordinator that was frozen may close its roster after later groups have saved. It is fenced.
        least = max([furthest, *(found.step for found in saved if found.generation < group.generation)])
        require(step >= least, NEWEST_WINS, f"generation {group.generation} starts at {step}, before {least}")
        self.stepped(worker, step)

    def stepped(self, worker, step):
        rows = shards.rows_of(2, worker.group[1], self._config.train.shards)
        same = worker.weights() == [*weights_by_step()[step], 0][rows.start : rows.stop]
        require(same, NEWEST_WINS, f"{worker.member_id} does not have the weights of step {step}")

    def gave_up(self, worker):
        """It has thrown its shard away, to start again from a checkpoint."""
        saved = max((found.step for found in self._present()), default=0)
        is_in_vain = saved < worker.step <= self._at_roster[worker][0]
        require(
            not is_in_vain, NEWEST_WINS, f"{worker.member_id} gives up step {worker.step} of a whole state"
        )

    def written(self, key):
        if key.startswith("generations/"):
            self._latest_generation = max(self._latest_generation, int(key[12:20]))
        elif (found := CheckpointId.of_key(key)) and key == found.manifest_key:
            # A stale group may slip in between its look at the fence and its commit, but no earlier.
            require(
                found not in self._finished_late, ONE_GROUP, f"{found.folder} was committed past the fence"
            )
            if found.generation < self._latest_generation:
                self._stale.add(found)
            self._manifests[found] = json.loads(self._objects[key])
            self._require_whole(found)
            self._require_untorn(found)
        elif found and found in self._manifests:
            self._require_whole(found)
        elif found and found.generation < self._latest_generation:
            self._finished_late.add(found)

    def deleted(self, key):
        require(not key.startswith("checkpoints/frozen/"), NOTHING_LOST, f"{key} was deleted")
        if (found := CheckpointId.of_key(key)) not in self._manifests:
            return
        self._require_whole(found)
        if key == found.manifest_key and found not in self._stale:
            steps = {other.step for other in self._present()}
            newest = self._manifests[max(self._manifests)]
            kept = self._manifests[found]["permanent"] or found.step in newest["best"].values()
            replaced = found.step in steps if kept else found.step <= max(steps, default=-1)
            require(replaced, NOTHING_LOST, f"{found.folder} was deleted")

    def damage_every_checkpoint(self):
        """The rules then ask nothing more of those."""
        for found in self._present():
            self._objects[f"{found.folder}/{self._manifests.pop(found)['objects'][0]['name']}"] = b"rot"

    def ended(self):
        outcome = json.loads(self._objects["submissions/000001/outcome.json"])
        require(outcome["state"] == "succeeded", ENDS, f"it {outcome['state']}")
        require(
            STEPS in {found.step for found in self._present()}, NOTHING_LOST, "the last step is not saved"
        )
        if self._config.train.shards > 1 and self._config.checkpoint.permanent_every:
            saved = {found.step for found in self._present()}
            require(saved >= {3, 6}, NOTHING_LOST, f"of the permanent steps, only {saved} are saved")
        rows = map(json.loads, self._objects["history.jsonl"].splitlines())
        steps = [row["step"] for row in rows if row["kind"] == "train"]
        require(steps == [*range(1, STEPS + 1)], NOTHING_LOST, f"the history has steps {steps}")

    def _furthest_whole(self, workers):
        """If all shards of some group are still there, no step that one of their holders did may be lost."""
        groups = collections.defaultdict(list)
        for worker in (one for one in workers if one.group and one.status.has_state):
            groups[worker.group[0]].append(worker)
        whole = [
            one for one in groups.values() if len({w.group[1] for w in one}) == self._config.train.shards
        ]
        return max((worker.step for one in whole for worker in one), default=0)

    def _present(self):
        return {found for found in self._manifests if found.manifest_key in self._objects}

    def _require_untorn(self, found):
        if found in self._manifests:
            names = (stored["name"] for stored in self._manifests[found]["objects"])
            keys = map(found.key_of, sorted(names, key=lambda name: not name.startswith("shard-00000")))
            saved = Room().join(
                torch.frombuffer(bytearray(self._objects[key]), dtype=torch.uint8) for key in keys
            )
            weights = [tensor.tolist() for tensor in saved["model"].values()]
            is_right = weights == [weights_by_step()[found.step], [1, 1]] and saved["step"] == found.step
            require(is_right, NOTHING_LOST, f"{found.folder} does not hold the weights of its step")

    def _require_whole(self, found):
        # To the later group it was unfinished. No rule counts on it, so its steps must be saved elsewhere.
        cleared = found in self._stale and max(self._manifests).generation > found.generation
        for stored in self._manifests[found]["objects"] if found.manifest_key in self._objects else ():
            data = self._objects.get(found.key_of(stored["name"]), b"")
            whole = hashlib.sha256(data).hexdigest() == stored["sha256"]
            require(whole or cleared, NOTHING_LOST, f"{found.folder} lacks its {stored['name']}")
            if not whole:
                del self._manifests[found]
                return
