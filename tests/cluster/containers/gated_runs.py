"""Runs of the gated task, which lasts for as long as a test needs and then ends quickly."""

import collections
import os
import re
import shutil
import sys
from pathlib import Path

from launcher.testing.site import Site
from tests.cluster.containers.testbed import Testbed
from tests.support.runs import PROBE

STEPS = 500


def write_gated_spec(site: Site, *, pause: float = 0.2, steps: int = STEPS, **keys) -> None:
    site.write_spec(steps=steps, task="gated.py:Gated", args={"steps": steps, "pause": pause}, **keys)
    shutil.copy(PROBE.with_name("gated.py"), site.folder)


def release(site: Site) -> None:
    code = "import sys, trainer.storage as s; s.open_storage(sys.argv[1]).write('release/now', b'')"
    site.run(sys.executable, "-c", code, site.status()["url"])


def assert_no_step_was_lost(site: Site) -> None:
    """A lost step is one that a node had to do again."""
    done = collections.Counter(re.findall(r"\[(\S+)\] completed step (\d+)", site.logs()))
    assert {int(step) for _, step in done} == set(range(1, STEPS + 1))
    assert [pair for pair, times in done.items() if times > 1] == []


def docker_run(testbed: Testbed, folder: Path, *options: str) -> str:
    """Starts `docker run IMAGE submit spec.yaml` on the folder, as the image's own user where it can."""
    user = []
    if os.getuid() == 0:
        os.chown(folder, 1000, 1000)
    else:
        user = ["--user", f"{os.getuid()}:{os.getgid()}"]
    mount = ["--volume", f"{folder}:/app", "--network", "none"]
    return testbed.docker(
        "run", "--detach", *mount, *user, *options, testbed.image, "submit", "spec.yaml"
    ).strip()
