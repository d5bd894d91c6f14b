"""Tells a user's own code from ours and from the libraries'."""

import functools
import sysconfig
from pathlib import Path

_OURS = [Path(__file__).parents[2] / package for package in ("launcher", "components", "trainer")]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def is_ours(filename: str) -> bool:
    return any(map(Path(filename).is_relative_to, _OURS))


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    path = Path(filename)
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    built_in = filename.startswith("<frozen") or path.is_relative_to(_STANDARD_LIBRARY)
    return not (installed or built_in or is_ours(filename))
