"""Puts what a task drew or wrote during validation into the run's folder."""

import re
from collections.abc import Callable, Mapping

from trainer.storage.publisher import Publisher


def publish_previews(publisher: Publisher, step: int, previews: Mapping[str, bytes | str]) -> None:
    for name, content in previews.items():
        data = content.encode() if isinstance(content, str) else content
        publisher.publish(f"previews/step-{step:09d}/{_as_key(name)}", _constant(data))


def _constant(data: bytes) -> Callable[[], bytes]:
    return lambda: data


def _as_key(name: str) -> str:
    return "/".join(re.sub(r"[^\w.+=-]|^\.", "_", part) or "_" for part in name.split("/"))
