"""A place to run: a scheduler, how its commands are reached, and one `bitwise` run to try on it."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from safetensors.numpy import load_file

from launcher.testing.observer import Observer

TASK_FILE = Path(__file__).with_name("paced.py.template")
ENDLESS = 10**6
"""Steps of a run that goes on until the test ends it. The rate is constant, so its length may change."""
GREETING = "it's $(not) a `command` ${macro} 100%"
SECRET = "tok-4f9c1b7e2a6d"
PATIENCE_SECONDS = 600.0
"""Only a failing test waits this long, or one that starts Ray on a very busy machine."""
_TRAIN_AND_EXPORT = """
import pathlib, sys
from trainer.offline.exporting import export
from trainer.config.reading.reader import read_config
from trainer.run.catalog import Catalog
from trainer.standalone.fitting import run_standalone
from trainer.storage import open_storage

run_standalone(config := read_config(pathlib.Path(sys.argv[1])))
export(catalog := Catalog(open_storage(config.run_url)), catalog.select("last"), pathlib.Path(sys.argv[2]))
"""
"""In one process, since importing torch takes longer than either."""


@dataclass
class Site:
    scheduler: str
    folder: Path
    """Holds the spec and its task."""
    prefix: Sequence[str] = ()
    """A command that runs another where the scheduler and the storage can be reached."""
    environment: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Top-level keys of the spec, such as `image` or `storage`. A mapping is merged into ours."""
    _observer: Observer | None = field(default=None, init=False, repr=False)

    @property
    def spec(self) -> Path:
        return self.folder / "spec.yaml"

    def write_spec(self, *, steps: int = ENDLESS, nodes: int | str = 1, **keys: Mapping[str, Any]) -> None:
        spec: dict[str, Any] = {
            "name": "Trial_run.1",
            "task": "paced.py:Paced",
            "args": {"pause": 0.1},
            "env": {"GREETING": GREETING, "SERVICE_TOKEN": SECRET},
            "resources": {"nodes": nodes},
            "train": {"duration": f"{steps} steps", "batch_size": 20, "micro_batch_size": 4, "bitwise": True},
            "logging": {"every": "5 steps"},
        }
        for key, value in [*self.settings.items(), *keys.items()]:
            spec[key] = {**spec.get(key, {}), **value} if isinstance(value, Mapping) else value
        self.folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(TASK_FILE, self.folder / "paced.py")
        self.spec.write_text(yaml.safe_dump(spec))

    def write_script(self, source: str, *, nodes: int | str) -> None:
        self.write_spec(nodes=nodes)
        spec = yaml.safe_load(self.spec.read_text())
        kept = {key: value for key, value in spec.items() if key not in ("task", "args", "train", "logging")}
        self.spec.write_text(yaml.safe_dump(kept | {"script": "train.py"}))
        (self.folder / "train.py").write_text(source)

    def run(self, *command: object, expect: int | None = 0) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(
            [*self.prefix, *map(str, command)],
            cwd=self.folder,
            env={**os.environ, **self.environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert expect in (None, done.returncode), (
            f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}"
        )
        return done

    def launcher(self, *arguments: object, expect: int | None = 0) -> subprocess.CompletedProcess[str]:
        return self.run(sys.executable, "-m", "launcher", *arguments, expect=expect)

    def submit(self, *options: str, expect: int | None = 0) -> subprocess.CompletedProcess[str]:
        return self.launcher("submit", self.spec, "--scheduler", self.scheduler, *options, expect=expect)

    def status(self) -> dict[str, Any]:
        return dict(json.loads(self._observe("status", "--json")))

    def logs(self) -> str:
        return self._observe("logs")

    def wait_until(self, condition: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        """The first status that meets the condition. Fails at once if the run ends without one."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition(status := self.status()):
            live = status["state"] in ("pending", "running") or status["requeued"]
            assert live and time.monotonic() < deadline, f"{status}\n{self.logs()}"
            time.sleep(0.5)
        return status

    def wait_for_training(self, workers: int, beyond: int = 0) -> dict[str, Any]:
        """Until that many workers have made a step after `beyond`."""
        return self.wait_until(
            lambda s: s["state"] == "running" and s["world_size"] == workers and s["step"] > beyond
        )

    def hurry(self) -> None:
        """Ends the task's pauses, on nodes that see the spec's folder."""
        (self.folder / "hurry").touch()

    def stop(self) -> None:
        if self.spec.exists():
            self._observe("cancel")
        self.close()

    def close(self) -> None:
        if self._observer:
            self._observer.close()
            self._observer = None

    def weights(self) -> dict[str, bytes]:
        self.launcher("export", self.spec, "-o", path := self.folder / "weights.safetensors")
        return _weights_in(path)

    def _observe(self, command: str, *options: str) -> str:
        if self._observer is None:
            self._observer = Observer(self.prefix, self.folder, {**os.environ, **self.environment})
        return self._observer.output_of([command, str(self.spec), *options])


def undisturbed_weights(folder: Path, steps: int) -> dict[str, bytes]:
    """What one worker makes of the same run, with no scheduler."""
    site, path = Site("standalone", folder), folder / "weights.safetensors"
    site.write_spec(steps=steps, args={"pause": 0})
    site.run(sys.executable, "-P", "-c", _TRAIN_AND_EXPORT, site.spec, path)
    return _weights_in(path)


def _weights_in(path: Path) -> dict[str, bytes]:
    return {name: array.tobytes() for name, array in load_file(path).items()}
