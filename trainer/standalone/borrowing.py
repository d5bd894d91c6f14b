"""`fit` trains in its caller's process, and gives that back as it was."""

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.utils.deterministic


@contextlib.contextmanager
def process_left_as_it_was() -> Iterator[None]:
    backends: Any = torch.backends
    flags: list[tuple[Any, str]] = [
        (torch.utils.deterministic, "fill_uninitialized_memory"),
        (backends.cudnn, "deterministic"),
        (backends.cudnn, "benchmark"),
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(_set_environment, dict(os.environ))
        for owner, name in flags:
            stack.callback(setattr, owner, name, getattr(owner, name))
        for owner in (backends.cudnn, backends.cuda.matmul):
            with contextlib.suppress(
                RuntimeError
            ):  # The caller has used `fp32_precision`, which replaces it.
                stack.callback(_set_tf32, owner, owner.allow_tf32)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
        yield


def _set_tf32(owner: Any, allowed: bool) -> None:
    """Only if it has changed, since even setting the same value excludes `fp32_precision`."""
    with contextlib.suppress(RuntimeError):
        if owner.allow_tf32 != allowed:
            owner.allow_tf32 = allowed


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
