"""Turns a missing optional package into the command that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager

from trainer.errors import ConfigError


@contextmanager
def recipes_extra() -> Iterator[None]:
    """Wraps imports of packages that come with the `recipes` extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"The recipes need the module {error.name}. In a checkout: pip install '.[recipes]'"
        ) from None
