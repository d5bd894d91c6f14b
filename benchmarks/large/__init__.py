"""What grows with the model, at 768 MiB of state and at 4 GiB. `BENCH=large.joins` runs one part."""

import importlib

PARTS = ("joins", "losses", "saves", "bitwise", "memory")
SIZES = {"768 MiB": 16, "4,128 MiB": 86}
"""The layers that make each size of state."""


def main():
    for part in PARTS:
        importlib.import_module(f"{__name__}.{part}").main()
