"""A node's output, on its way to the run's folder and to the scheduler's own log."""

import atexit
import contextlib
import io
import os
import sys
import threading
import time
from collections import deque
from typing import TextIO

from trainer.config.credentials import secret_masker
from trainer.run.journal import BoundedJournal, Row
from trainer.storage.publisher import Publisher

BACKLOG_BYTES = 16 * 2**20
"""How much may wait for the store, and how much for the scheduler's log."""
LONGEST_TEXT = 2**20
_SECONDS_AT_EXIT = 2.0


class NodeLog:
    """`write` waits for neither destination, since a worker's prints and the agent's loop wait for it."""

    def __init__(
        self, publisher: Publisher, submission: int, node_id: str, echo: TextIO | None = None
    ) -> None:
        self._echo = _Echo(echo or sys.stdout)
        self._journal = BoundedJournal(publisher, f"logs/{submission:06d}/{node_id}", BACKLOG_BYTES, _gap)
        self.masked = secret_masker()

    def write(self, source: str, text: str) -> None:
        text = self.masked(text)
        if len(text) > LONGEST_TEXT:
            text = f"{text[:LONGEST_TEXT]} [{len(text) - LONGEST_TEXT} characters were dropped]"
        self._journal.append({"time": time.time(), "source": source, "text": text})
        self._echo.write(f"[{source}] {text}\n")


def _gap(lines: int, last: Row) -> Row:
    text = f"[{lines} lines of this node were dropped here, since the storage did not keep up]"
    return last | {"text": text, "dropped": lines}


class _Echo:
    """Writes to a stream from a thread. If the stream does not keep up, the oldest lines are dropped."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._lines: deque[bytes] = deque()
        self._size, self._dropped, self._writing = 0, 0, False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="log-echo", daemon=True).start()
        atexit.register(self._drain)

    def write(self, text: str) -> None:
        line = text.encode(errors="backslashreplace")
        with self._changed:
            self._lines.append(line)
            self._size += len(line)
            while self._size > BACKLOG_BYTES:
                self._size -= len(self._lines.popleft())
                self._dropped += 1
            self._changed.notify_all()

    def _drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._lines or self._writing), _SECONDS_AT_EXIT)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._lines)
                lines, dropped = self._lines, self._dropped
                self._lines, self._size, self._dropped, self._writing = deque(), 0, 0, True
            if dropped:
                lines.appendleft(b"[%d lines were dropped here, since this output was not read]\n" % dropped)
            with contextlib.suppress(OSError, ValueError):
                while lines:
                    self._send(lines.popleft())

    def _send(self, line: bytes) -> None:
        try:
            descriptor = self._stream.fileno()
        except io.UnsupportedOperation:
            self._stream.write(line.decode())
            return
        # Past the stream's buffer, whose lock a blocked thread would keep from the interpreter's exit.
        while line:
            line = line[os.write(descriptor, line) :]
