"""A node's output, on its way to the run's folder and to the scheduler's own log."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import TextIO

from trainer.config.credentials import is_secret_variable
from trainer.run.journal import Journal
from trainer.run.publisher import Publisher

_SHORTEST_SECRET = 8
"""Masking shorter values, such as `true`, would garble ordinary text."""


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


def secret_masker() -> Callable[[str], str]:
    """Hides the secrets that are in the environment now."""
    found = (value for name, value in os.environ.items() if is_secret_variable(name, value))
    secrets = [value for value in found if len(value) >= _SHORTEST_SECRET]

    def masked(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "***")
        return text

    return masked
