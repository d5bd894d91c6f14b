"""Real runs of the probe task, driven through the real command. Use the `make_run` fixture."""

import contextlib
import copy
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import pytest
import yaml

from components.rendezvous.messages import Invitation
from components.worker import drill_notes
from components.worker.drill_notes import DrillNotes
from launcher.runs.status import run_status
from trainer.process.shadowing import PYTHON
from trainer.run.catalog import Catalog
from trainer.run.folder import RunFolder
from trainer.run.journal import read_events, read_history
from trainer.storage import open_storage

PROBE = Path(__file__).parent / "tasks" / "probe.py"
LAUNCHER = str(Path(sys.executable).with_name("launcher"))
LAUNCH = [LAUNCHER] if Path(LAUNCHER).exists() else [*PYTHON, "-m", "launcher"]
"""The GPU tests run from a checkout that was never installed."""
PATIENCE = 180.0
"""Only a failing test waits this long."""


_UNDISTURBED = {}


def wait_until(condition, what, timeout=PATIENCE):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def merged(base, changes):
    result = copy.deepcopy(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if nested else value
    return result


def assert_same_bits(actual, expected):
    import torch

    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def signal_family(process, number):
    """Signals a process and its descendants, as the loss or the freezing of their machine would."""
    family = []
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.send_signal(number)
    return family


class Run:
    """A spec for `steps` bitwise steps of the probe in `root/code`. Keyword arguments are merged into it.

    A `held` run stands still after 12 steps, as in a drill: it regroups and saves, but trains on only as far
    as `allow` and the waits for steps let it, until `release`. So no test depends on the machine's speed.
    """

    def __init__(self, root, *, steps=None, held=False, **changes):
        self.root, self.notes, self.path = root, root / "notes", root / "code" / "spec.yaml"
        self.notes.mkdir(parents=True)
        self.path.parent.mkdir()
        shutil.copy(PROBE, self.path.parent)
        self.steps = steps = steps or (60 if held else 30)
        self._drill, self._allowed = DrillNotes(self.notes) if held else None, 0
        if held:
            (self.notes / "hold").touch()  # For a script.
            self.allow(12)
        self.spec = {
            "name": "probe",
            "task": "probe.py:Probe",
            "args": {"notes": str(self.notes)},
            "storage": str(root / "runs"),
            "train": {
                "duration": f"{steps} steps",
                "batch_size": 10,
                "micro_batch_size": 2,
                "bitwise": True,
                "clip_grad_norm": 1.0,
                "optimizer": {"name": "adamw", "lr": 0.01},
                "schedule": {"name": "cosine", "warmup": "2 steps"},
            },
            "logging": {"every": "5 steps"},
        }
        self.change(**changes)
        self.process = None
        self._mark = uuid.uuid4().hex

    def change(self, **changes):
        self.spec = merged(self.spec, changes)
        self.path.write_text(yaml.safe_dump(self.spec))

    def append_to_task(self, code):
        task = self.path.parent / "probe.py"
        task.write_text(task.read_text() + textwrap.dedent(code))

    def simulate_nccl(self, *faults, how="install"):
        shutil.copy(PROBE.with_name("simulated_nccl.py"), self.path.parent)
        self.append_to_task(
            f"\nimport simulated_nccl\nsimulated_nccl.{how}({str(self.notes)!r}, {faults!r})\n"
        )

    # Commands

    def environment(self):
        return (
            os.environ
            | {"TEST_RUN_MARK": self._mark}
            | ({drill_notes.VARIABLE: str(self.notes)} if self._drill else {})
        )

    def launcher(self, command, *arguments, expect=0, prefix=()):
        """Runs `launcher COMMAND SPEC ARGUMENTS`, and checks its exit code unless `expect` is None."""
        line = [*prefix, *LAUNCH, command, str(self.path), *map(str, arguments)]
        done = subprocess.run(line, env=self.environment(), capture_output=True, text=True, timeout=PATIENCE)
        assert expect in (None, done.returncode), (
            f"{line} exited with {done.returncode}\n{done.stdout}{done.stderr}"
        )
        return done

    def submit(self, *arguments, expect=0):
        return self.launcher("submit", *arguments, expect=expect)

    def start(self, *arguments, prefix=()):
        """Starts a waiting submit, and returns at once."""
        return self.spawn([*prefix, *LAUNCH, "submit", str(self.path), *arguments])

    def start_on(self, workers):
        """Starts a held run, and returns before its first step, once it has that many workers."""
        self._drill.allow(0)
        self._allowed = 0
        self.start()
        self.wait_for(lambda: len(self._latest_group()) == workers, f"a group of {workers}")

    def spawn(self, command, **options):
        with (self.root / "output").open("a") as output:
            options = {"env": self.environment(), "stdout": output, "stderr": output} | options
            self.process = subprocess.Popen(command, start_new_session=True, **options)
        return self.process

    def finish(self, expect=0):
        """Lets the run go on to its end, and waits for the submit."""
        self.release()
        code = self.process.wait(PATIENCE)
        assert code == expect, f"the submit exited with {code}\n{self.output()}"

    def output(self):
        return (self.root / "output").read_text() if (self.root / "output").exists() else ""

    def allow(self, step):
        if self._drill and step > self._allowed:
            self._drill.allow(step)
            self._allowed = step

    def train(self, steps):
        """That many more than it has done or may do already."""
        self.wait_for_step(max(self._allowed, self.last_step()) + steps)

    def release(self):
        (self.notes / "hold").unlink(missing_ok=True)
        self.allow(10**9)

    # The run's folder

    @property
    def folder(self):
        return RunFolder(open_storage(f"{self.spec['storage']}/{self.spec['name']}"))

    def status(self):
        submission = self.folder.latest_submission()
        return submission and run_status(submission)

    def status_json(self):
        return json.loads(self.launcher("status", "--json").stdout)

    def events(self, kind=None):
        return [event for event in read_events(self.folder.storage) if kind in (None, event["kind"])]

    def history(self, kind="train"):
        return [row for row in read_history(self.folder.storage) if row["kind"] == kind]

    def invitation(self):
        return self.folder.generation_claim(self.folder.latest_generation(), Invitation)

    def coordinating_node(self):
        return self.invitation().coordinator.node.name

    def checkpoint_steps(self):
        return sorted(checkpoint.step for checkpoint in Catalog(self.folder.storage).committed())

    def state(self, checkpoint="last"):
        """What decides how training goes on: weights, buffers, the optimizer's moments and the EMA."""
        from trainer.checkpoint.restore import read_state

        catalog = Catalog(self.folder.storage)
        saved = read_state(catalog, catalog.select(checkpoint))
        return {key: saved[key] for key in ("model", "optimizer", "task", "step")}

    def undisturbed(self, **changes):
        """The same spec, trained by one worker in this process, without faults. Tests share it."""
        shared = {key: self.spec[key] for key in ("train", "validation", "logging") if key in self.spec}
        shared["train"] = {key: value for key, value in shared["train"].items() if key != "shards"}
        args = {key: value for key, value in self.spec["args"].items() if key not in ("notes", "faults")}
        if (key := json.dumps([shared, args, changes], sort_keys=True)) not in _UNDISTURBED:
            twin = Run(Path(tempfile.mkdtemp(dir=self.root)))
            twin.spec |= shared
            twin.change(args=args, **changes)
            twin.fit()
            _UNDISTURBED[key] = twin
        return _UNDISTURBED[key]

    def fit(self):
        """Trains or resumes in this process, which saves the seconds of importing torch."""
        from tests.support.tasks.probe import Probe
        from trainer import fit

        spec = merged(self.spec, {"resources": {"workers": None}})
        return fit(Probe, **{key: value for key, value in spec.items() if key != "task"})

    def fit_task(self, task, **args):
        """The same for another task, with its own arguments."""
        from trainer import fit

        return fit(task, **{key: value for key, value in self.spec.items() if key != "task"} | {"args": args})

    def assert_ended_as_if_undisturbed(self):
        assert self.status().state == "succeeded"
        assert_same_bits(self.state(), self.undisturbed().state())

    # What the task noted

    def noted(self, name):
        path = self.notes / name
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def noted_steps(self):
        """Each completed step, worker by worker, as (step, process id, time)."""
        rows = map(str.split, self.noted("steps"))
        return [(int(step), int(pid), float(when)) for step, pid, when in rows]

    def last_step(self):
        return max((step for step, _, _ in self.noted_steps()), default=0)

    def steps_lost(self):
        """How far the run has ever gone back behind a step that some worker had completed."""
        furthest = lost = 0
        done = set()
        for step, pid, _ in self.noted_steps():
            furthest, lost = max(furthest, step), max(lost, furthest - step, (step, pid) in done)
            done.add((step, pid))
        return lost

    def faults_fired(self):
        return len(list(self.notes.glob("fired-*")))

    def wait_for(self, condition, what):
        """Like `wait_until`, but fails as soon as the submit has exited."""

        def check():
            ended = self.process is not None and self.process.poll() is not None
            value = condition()
            assert value or not ended, f"the submit exited before {what}\n{self.output()}"
            return value

        return wait_until(check, what)

    def wait_for_step(self, step):
        self.allow(step)
        self.wait_for(lambda: self.last_step() >= step, f"step {step}")

    def wait_for_workers(self, count, without=()):
        """Until exactly that many workers have together done a step begun after this call. Returns them."""
        start = len(self.noted_steps())

        def workers():
            if len(group := self._latest_group()) == count and group.isdisjoint(without):
                self.allow(self.last_step() + 1)
            by_step = {}
            for step, pid, _ in self.noted_steps()[start:]:
                by_step.setdefault(step, set()).add(pid)
            whole_steps = list(by_step.values())[1:-1]
            return next(
                (pids for pids in whole_steps if len(pids) == count and pids.isdisjoint(without)), None
            )

        return self.wait_for(workers, f"a step on {count} workers")

    def _latest_group(self):
        joined = [note for note in self._drill.read() if note.event == "joined"] if self._drill else []
        latest = max((note.generation for note in joined), default=0)
        return {note.pid for note in joined if note.generation == latest}

    # Its processes on this machine

    def processes(self):
        found = []
        psutil.process_iter.cache_clear()  # A cached process cannot be signalled once its id is reused.
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if (
                    process.environ().get("TEST_RUN_MARK") == self._mark
                    and process.status() != psutil.STATUS_ZOMBIE
                ):
                    found.append(process)
        return found

    def agents(self):
        """By the node's name."""
        agents = {}
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                words = process.cmdline()
                if (
                    "components.agent" in words
                    and "--name" in words
                    and words[words.index("components.agent") - 1] == "-m"
                    # An agent's child looks like it, until its exec.
                    and words != psutil.Process(process.ppid()).cmdline()
                ):
                    agents[words[words.index("--name") + 1]] = process
        return agents

    def workers_of(self, node):
        """A worker leads a process group, unlike a program that the fork server's imports run."""
        workers = []
        for server in self.agents()[node].children():
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                workers += [child for child in server.children() if os.getpgid(child.pid) == child.pid]
        return workers

    def coordinator_and_others(self, workers):
        """Processes for those ids. Which one coordinates is a race, and so follows from no id or rank."""
        port = self.invitation().port
        processes = [psutil.Process(pid) for pid in sorted(workers)]
        (coordinator,) = (
            process
            for process in processes
            if any(one.laddr.port == port and one.status == "LISTEN" for one in process.net_connections())
        )
        return coordinator, [process for process in processes if process != coordinator]

    def kill_node(self, node):
        """Returns the ids of the processes that died."""
        return {process.pid for process in signal_family(self.agents()[node], signal.SIGKILL)}

    def kill_all(self):
        def none_left():
            # Frozen first, so that none gets to see another die.
            processes = self.processes()
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.send_signal(number)
            return not processes

        wait_until(none_left, "the run's processes to die")
        if self.process:
            self.process.wait()
            self.process = None


@pytest.fixture
def make_run(tmp_path):
    """Makes `Run`s, and ends whatever they leave running."""
    runs = []

    def make(**options):
        runs.append(Run(tmp_path / f"run{len(runs)}", **options))
        return runs[-1]

    yield make
    for run in runs:
        run.kill_all()
        print(run.output())
    assert [run.noted("misuses") for run in runs if run.noted("misuses")] == []
