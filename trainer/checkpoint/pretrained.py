"""Writes a model as the folder that `from_pretrained` or peft loads."""

import re
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from trainer.errors import ConfigError
from trainer.task import Task

_OF_A_MODEL = re.compile(r"(adapter_config|config)\.json|.*model.*\.(safetensors|bin)(\.index\.json)?")


def pretrained_part(task: Task, name: str) -> nn.Module:
    part = getattr(task, name, None)
    if not (isinstance(part, nn.Module) and hasattr(part, "save_pretrained")):
        others = [key for key, one in vars(task).items() if isinstance(one, nn.Module) and _can_save(one)]
        advice = f"--part can name {', '.join(others)}" if others else "Leave out --format"
        raise ConfigError(f"The task's {name} is no model with save_pretrained. {advice}.")
    return part


def save_pretrained(task: Task, model: Any, folder: Path) -> None:
    """With the task's tokenizer or processor. Nothing in the folder changes until all is written."""
    companions = [one for one in vars(task).values() if _can_save(one) and not isinstance(one, nn.Module)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as draft:
            for part in (*companions, model):
                part.save_pretrained(draft)
            written = {path.relative_to(draft) for path in Path(draft).rglob("*") if path.is_file()}
            for path in folder.iterdir():
                if _OF_A_MODEL.fullmatch(path.name) and Path(path.name) not in written:
                    raise ConfigError(f"{path} is another model's, and might be loaded in place of this one.")
            for name in written:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                Path(draft, name).replace(folder / name)
    except OSError as error:
        raise ConfigError(f"Cannot write the folder {folder}: {error.strerror}.") from error


def _can_save(value: object) -> bool:
    return hasattr(value, "save_pretrained") and not isinstance(value, type)
