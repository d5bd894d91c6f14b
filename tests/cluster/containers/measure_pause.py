"""Prints how long training stands still when one of three pods is deleted. Run it as a module, as root."""

import contextlib
import itertools
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

from launcher.testing.site import ENDLESS, Site
from tests.cluster.containers.gated_runs import write_gated_spec
from tests.cluster.containers.testbed import Namespace, own_testbed

REPLACEMENT_SECONDS = 10
"""No replacement starts sooner. Until then nothing is asked of the run, which would compete with it."""


def gaps_between_steps(site: Site, since: float) -> list[tuple[float, float]]:
    """When each began, and how long it was."""
    first_done: dict[int, float] = {}
    for step, when in re.findall(r"completed step (\d+) at (\S+)", site.logs()):
        first_done.setdefault(int(step), float(when))
    pairs = itertools.pairwise(sorted(first_done.values()))
    return [(start, end - start) for start, end in pairs if end > since]


def main() -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        namespace = Namespace(stack.enter_context(own_testbed(os.environ.get("TESTBED_DIR"))), folder, stack)
        site = namespace.site(folder / "code")
        write_gated_spec(site, steps=ENDLESS, pause=0.05, nodes="2-3")
        stack.callback(site.stop)
        site.submit()
        status = site.wait_for_training(workers=3)
        for index in (0, 1):
            pod, deleted, before = namespace.running_pod(index), time.time(), status["generation"]
            namespace.kubectl("delete", "pod", pod, "--wait=false")
            time.sleep(REPLACEMENT_SECONDS)
            status = site.wait_until(
                lambda s, before=before: s["generation"] > before and s["world_size"] == 3
            )
            status = site.wait_for_training(workers=3, beyond=status["step"])
            gaps = gaps_between_steps(site, deleted)
            leaving = max(gap for start, gap in gaps if start < deleted + REPLACEMENT_SECONDS)
            joining = max(gap for start, gap in gaps if start >= deleted + REPLACEMENT_SECONDS)
            usual = statistics.median(gap for _, gap in gaps)
            print(f"pod {index}: {leaving:.2f} s leaving, {joining:.2f} s rejoining, {usual:.2f} s a step")


if __name__ == "__main__":
    main()
