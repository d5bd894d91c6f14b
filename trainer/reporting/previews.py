"""Puts what a task drew or wrote during validation into the run's folder."""

import hashlib
import re
from collections.abc import Callable, Mapping

from trainer.storage.publisher import Publisher

LONGEST_NAME = 200
"""In bytes. File systems take 255, and a file that is being written has a longer name."""


def publish_previews(publisher: Publisher, step: int, previews: Mapping[str, bytes | str]) -> None:
    for name, content in previews.items():
        data = content.encode(errors="replace") if isinstance(content, str) else content
        publisher.publish(f"previews/step-{step:09d}/{_as_key(name)}", _constant(data))


def _constant(data: bytes) -> Callable[[], bytes]:
    return lambda: data


def _as_key(name: str) -> str:
    key = "/".join(re.sub(r"[^\w.+=-]|^\.", "_", part) or "_" for part in name.split("/"))
    if len(key.encode()) <= LONGEST_NAME:
        return key
    # A character has up to four bytes. The end holds the file's type.
    flat = key.replace("/", "_")
    return f"{flat[:30]}-{hashlib.sha256(key.encode()).hexdigest()[:8]}-{flat[-15:]}"
