"""What the task drew and wrote during validation, ready to be embedded."""

import base64
import re
from collections.abc import Collection
from dataclasses import dataclass

from trainer.storage import Entry, MissingObject, Storage

MOST_BYTES = 16 * 2**20
LONGEST_TEXT = 4000
_PICTURE_TYPES = {rb"\x89PNG": "png", rb"\xff\xd8\xff": "jpeg", rb"GIF8": "gif", rb"(?s)RIFF....WEBP": "webp"}


@dataclass(frozen=True)
class Preview:
    name: str
    step: int
    picture: str | None = None
    """A data URL."""
    text: str | None = None


def previews(storage: Storage, last_step: int, best_steps: Collection[int]) -> list[Preview]:
    """Of the first, the best and the latest validation, each file's side by side."""
    by_step: dict[int, dict[str, Entry]] = {}
    for entry in storage.list("previews"):
        if (match := re.fullmatch(r"previews/step-(\d+)/(.+)", entry.key)) and int(match[1]) <= last_step:
            by_step.setdefault(int(match[1]), {})[match[2]] = entry
    steps = {min(by_step), max(by_step), *(step for step in best_steps if step in by_step)} if by_step else ()
    found, room = [], MOST_BYTES
    for step in sorted(steps, reverse=True):
        for name, entry in by_step[step].items():
            if entry.size > room:
                found.append(Preview(name, step, text=f"Too large to show here: {entry.key}"))
                continue
            room -= entry.size
            try:
                found.append(_preview(name, step, storage.read(entry.key)))
            except MissingObject:
                continue
    return sorted(found, key=lambda preview: (preview.name, preview.step))


def _preview(name: str, step: int, data: bytes) -> Preview:
    for signature, kind in _PICTURE_TYPES.items():
        if re.match(signature, data):
            return Preview(name, step, picture=f"data:image/{kind};base64,{base64.b64encode(data).decode()}")
    try:
        text = data.decode()
    except UnicodeDecodeError:
        text = f"{len(data):,} bytes that are neither a picture nor text"
    return Preview(name, step, text=text[:LONGEST_TEXT] + "…" * (len(text) > LONGEST_TEXT))
