"""Keeps the host memory of one micro-batch for the next, as torch's own allocator does on a GPU.

By default glibc hands freed activations back to the kernel, and every forward pass faults them in again.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT_BLOCK = 32 * 2**20
"""The most that glibc allows."""
_MOST_KEPT = 256 * 2**20
_USERS_OWN_TUNING = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc" and not any(name in os.environ for name in _USERS_OWN_TUNING):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
