"""Small spec files, and what the reader says about wrong ones."""

from collections.abc import Sequence
from pathlib import Path

import pytest

from trainer.config.reading.reader import read_config
from trainer.errors import ConfigError

SMALLEST = "name: run\ntask: tasks:Demo\ntrain:\n  duration: 10 steps\n  batch_size: 8\n"
"""Five lines that end inside `train`, so an indented line added to them is a key of `train`."""


def spec_file(folder: Path, content: str | bytes = SMALLEST) -> Path:
    path = folder / "spec.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write(folder: Path, files: dict[str, str | bytes]) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def refusal(folder: Path, content: str | bytes = SMALLEST, overrides: Sequence[str] = ()) -> str:
    """The error's text, with the folder left out of its paths."""
    with pytest.raises(ConfigError) as caught:
        read_config(spec_file(folder, content), overrides)
    return str(caught.value).replace(f"{folder}/", "")
