"""`torchrun -m trainer SPEC`, or `python -m trainer SPEC` for one process."""

import argparse
import os
import sys
from pathlib import Path

from trainer.config.reading.reader import read_config
from trainer.errors import ConfigError, FatalError, GroupBroken
from trainer.standalone.fitting import run_standalone
from trainer.storage import StorageError


def main() -> int:
    parser = argparse.ArgumentParser(prog="torchrun -m trainer", description="Trains or resumes a spec.")
    parser.add_argument("spec", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY.PATH=VALUE", help="override a key")
    arguments = parser.parse_args()
    try:
        config = read_config(arguments.spec, arguments.set)
        os.chdir(arguments.spec.parent.resolve())
        return 0 if run_standalone(config).state == "succeeded" else 1
    except GroupBroken as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)  # An orderly exit would wait for the broken group's collectives.
    except (FatalError, StorageError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1


if __name__ == "__main__":
    sys.exit(main())
