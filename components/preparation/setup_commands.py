"""Runs a spec's `setup` in a throwaway virtual environment, laid over the one that this process has."""

import collections
import contextlib
import importlib.util
import multiprocessing
import os
import shlex
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import threading
import venv
from collections.abc import Callable
from pathlib import Path

from trainer.config.credentials import secret_masker
from trainer.errors import FatalError

_LINES_IN_AN_ERROR = 15


class Interrupted(Exception):
    """The node was asked to stop before it was ready."""


def enter_overlay(folder: Path) -> str:
    """Makes `python` and `pip` those of a new environment that sees all of this one. Returns its Python."""
    has_pip = importlib.util.find_spec("pip") is not None
    try:
        venv.create(folder, symlinks=True, with_pip=not has_pip and _can_install_pip())
    except (OSError, subprocess.CalledProcessError) as error:
        raise FatalError(f"setup needs a virtual environment, and none can be made: {error}") from error
    python = folder / "bin" / "python"
    beneath = [entry for entry in sys.path if entry in (*site.getsitepackages(), site.getusersitepackages())]
    additions = "".join(f"; site.addsitedir({entry!a})" for entry in beneath)
    # Read last, so that what setup installs in editable mode comes first too.
    (_packages(folder) / "zz-beneath.pth").write_text(f"import site{additions}\n")
    for name in ("pip", "pip3") if has_pip else ():
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.quote(str(python))} -P -m pip "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    path = [str(python.parent), str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
    os.environ.update(PATH=os.pathsep.join(path), VIRTUAL_ENV=str(folder), PIP_USER="0")
    os.environ.setdefault("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    if not os.access(os.path.expanduser("~"), os.W_OK):  # noqa: PTH111 (Path's raises for a nameless user)
        os.environ.setdefault("PIP_CACHE_DIR", str(folder / "cache"))
    return str(python)


def import_from_overlay(folder: Path) -> None:
    """Puts what setup installed first, for this process and for the fork server of its workers."""
    before = list(sys.path)
    site.addsitedir(str(_packages(folder)))
    sys.path[:] = [*(entry for entry in sys.path if entry not in before), *before]
    importlib.invalidate_caches()
    # Before Python 3.12.8, a fork server imports its preloads without its parent's path.
    multiprocessing.set_executable(str(folder / "bin" / "python"))


def run_command(command: str, log: Callable[[str], None], stopping: Callable[[], bool]) -> None:
    log(f"$ {command}")
    last_lines: collections.deque[str] = collections.deque(maxlen=_LINES_IN_AN_ERROR)
    process = subprocess.Popen(
        [shutil.which("bash") or "/bin/sh", "-ec", command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )

    def read() -> None:
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                last_lines.append(line.rstrip())
                log(line.rstrip())

    reader = threading.Thread(target=read, name="setup-output", daemon=True)
    reader.start()
    while process.poll() is None and not stopping():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.1)
    # A scheduler signals every process of a job, and this one may hear of it before the agent does.
    if stopping() or process.returncode in (-signal.SIGTERM, -signal.SIGUSR1):
        process.kill()
        process.wait()
        raise Interrupted
    reader.join(2.0)  # Something that the command left running may hold the pipe.
    if process.returncode:
        summary = f"The setup command `{command}` failed with exit code {process.returncode}."
        raise FatalError(secret_masker()("\n".join([summary, *last_lines.copy()])))


def _can_install_pip() -> bool:
    return importlib.util.find_spec("ensurepip") is not None


def _packages(folder: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
