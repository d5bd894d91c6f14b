"""A node's output, on its way to the run's folder and to the scheduler's own log."""

import contextlib
import time
from typing import TextIO

from trainer.config.credentials import secret_masker
from trainer.run.journal import Journal
from trainer.storage.publisher import Publisher


class NodeLog:
    def __init__(
        self, publisher: Publisher, submission: int, node_id: str, echo: TextIO | None = None
    ) -> None:
        self._echo = echo
        self._journal = Journal(publisher, f"logs/{submission:06d}/{node_id}")
        self.masked = secret_masker()

    def write(self, source: str, text: str) -> None:
        text = self.masked(text)
        self._journal.append({"time": time.time(), "source": source, "text": text})
        with contextlib.suppress(OSError, ValueError):
            print(f"[{source}] {text}", file=self._echo, flush=True)
