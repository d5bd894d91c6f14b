"""A run's settings as frozen, typed objects. Nothing here imports torch."""

from trainer.config.model import Config
from trainer.config.units import Interval

__all__ = ["Config", "Interval"]
