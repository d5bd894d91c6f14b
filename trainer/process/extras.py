"""Turns a missing optional package into the command that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager

from trainer.errors import ConfigError


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Wraps imports of packages that come with that extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"This needs the module {error.name}. In a checkout: pip install '.[{name}]'"
        ) from None
