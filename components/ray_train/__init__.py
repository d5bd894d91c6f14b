"""The trainer inside a Ray Train `TorchTrainer`. Call `train` from a Ray script."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from trainer.errors import ConfigError

if TYPE_CHECKING:
    from components.ray_train.driver import train

__all__ = ["require_ray", "train"]

OUTPUT_VARIABLE = "LAUNCHER_RAY_OUTPUT"
"""Names the temporary file with the output of a driver that has a Ray of its own."""


def require_ray() -> None:
    if not all(map(find_spec, ("ray", "pyarrow"))):
        raise ConfigError("Ray Train needs the `ray` extra. In a checkout: pip install '.[ray]'")


def __getattr__(name: str) -> Any:
    """Late, since it imports torch, and the launcher imports this package."""
    if name != "train":
        raise AttributeError(name)
    require_ray()
    from components.ray_train.driver import train

    return train
