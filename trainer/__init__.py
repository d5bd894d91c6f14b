"""One training loop for every cluster. Users subclass `Task`; `fit` runs it from Python.

Names load on first use, so that `trainer.config`, `trainer.storage` and `trainer.run` import without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainer import moved

if TYPE_CHECKING:
    from trainer.standalone.fitting import fit
    from trainer.streaming.shards import Shards
    from trainer.streaming.tokens import Tokens
    from trainer.task import Context, Source, Task

__all__ = ["Context", "Shards", "Source", "Task", "Tokens", "fit"]

_HOMES = dict.fromkeys(("Context", "Source", "Task"), "trainer.task") | {
    "Shards": "trainer.streaming.shards",
    "Tokens": "trainer.streaming.tokens",
    "fit": "trainer.standalone.fitting",
}

moved.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}", name=name)
    return getattr(import_module(_HOMES[name]), name)
