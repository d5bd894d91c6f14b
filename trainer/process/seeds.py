"""All randomness is a function of the run's seed and of what it is for, never of who draws it."""

import hashlib
import random

import numpy as np
import torch


def derive(*purpose: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest(), "little")


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    np.random.seed(seed >> 32)
    # torch.manual_seed visits every backend, which takes longer than a small model's step.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def permutation(length: int, seed: int) -> np.ndarray:
    return _stream(seed).permutation(length)


def weighted_draws(cumulative_weights: np.ndarray, seed: int) -> np.ndarray:
    """As many indices as there are weights, with replacement."""
    points = _stream(seed).random_sample(len(cumulative_weights)) * cumulative_weights[-1]
    return np.asarray(np.searchsorted(cumulative_weights, points, side="right"))


def _stream(seed: int) -> np.random.RandomState:
    # NumPy promises never to change RandomState's stream, and makes no such promise for Generator.
    return np.random.RandomState([seed >> 32, seed & 0xFFFFFFFF])
