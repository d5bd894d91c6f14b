"""Tells the kernel's out-of-memory killer from any other SIGKILL."""

import contextlib
from pathlib import Path


def oom_kills() -> int:
    """The kernel's count for this process's control group, or else for the machine."""
    counters: list[str] = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers == "memory":
                counters.insert(0, f"/sys/fs/cgroup/memory{group}/memory.oom_control")
            elif not controllers:
                counters.append(f"/sys/fs/cgroup{group}/memory.events")
    for path in (*counters, "/proc/vmstat"):
        with contextlib.suppress(OSError, KeyError):
            return int(dict(line.split() for line in Path(path).read_text().splitlines())["oom_kill"])
    return 0
