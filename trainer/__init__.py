"""One training loop for every cluster. Users subclass `Task`; `fit` runs it from Python.

Names load on first use, so that `trainer.config`, `trainer.storage` and `trainer.run` import without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainer import moved

if TYPE_CHECKING:
    from trainer.standalone.fitting import fit
    from trainer.task import Context, Source, Task

__all__ = ["Context", "Source", "Task", "fit"]

_HOMES = dict.fromkeys(("Context", "Source", "Task"), "trainer.task") | {"fit": "trainer.standalone.fitting"}

moved.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}", name=name)
    return getattr(import_module(_HOMES[name]), name)
