"""Fetches blocks ahead of their use, in a process of its own, so that unpacking never holds up training.

Nothing depends on it: a reader fetches what it does not find, and so meets any error itself.
"""

import contextlib
import os
import queue
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from trainer.process.shadowing import PYTHON
from trainer.streaming import settings
from trainer.streaming.cache.records import block_cache
from trainer.streaming.formats.blocks import Block

_THREADS = 6
_REUSED_MEMORY = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
}
"""Otherwise each block's buffers go back to the kernel, and the next block faults them in again."""


class Prefetcher:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # In a group of its own, which no Ctrl-C reaches. It ends with this process, when the socket does.
            command = [*PYTHON, "-m", __name__]
            environment = _REUSED_MEMORY | dict(os.environ)
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment, process_group=0)
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        current = settings.current()
        streaming = current.streaming.model_copy(
            update={"cache_dir": str(block_cache().folder.path.absolute())}
        )
        self._outbox.put((streaming, current.s3))
        threading.Thread(target=self._send, args=(Connection(ours.detach()),), daemon=True).start()

    def want(self, name: str, number: int, block: Block) -> None:
        self._put((name, number, block))

    def forget(self) -> None:
        """All that it has not begun."""
        self._put(())

    def close(self) -> None:
        self._outbox.put(None)
        self._process.kill()
        # Not even SIGKILL ends a process that waits for a dead mount.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)

    def _put(self, message: Any) -> None:
        if self._process.returncode is None:
            self._outbox.put(message)

    def _send(self, connection: Connection) -> None:
        try:
            with connection:
                for message in iter(self._outbox.get, None):
                    connection.send(message)
        except OSError:
            self._process.wait()


def main() -> None:
    connection = Connection(sys.stdin.fileno())
    wanted: queue.SimpleQueue[tuple[str, int, Block]] = queue.SimpleQueue()

    def work() -> None:
        while True:
            name, number, block = wanted.get()
            with contextlib.suppress(Exception):
                block_cache().fetch(name, number, lambda _: block, wait=False)  # noqa: B023 (called at once)

    with contextlib.suppress(EOFError, OSError):
        settings.use(settings.Settings(*connection.recv()))
        for _ in range(_THREADS):
            threading.Thread(target=work, daemon=True).start()
        while True:
            if message := connection.recv():
                wanted.put(message)
                continue
            with contextlib.suppress(queue.Empty):
                while True:
                    wanted.get_nowait()
    os._exit(0)  # Without waiting for requests that are under way.


if __name__ == "__main__":
    main()
