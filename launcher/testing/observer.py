"""Runs commands over and over in one process. Polling with a new one each time would keep a core busy.

It is not the test's own process, since the scheduler and the storage may be in reach only behind a prefix.
"""

import json
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

_PROGRAM = """
import contextlib, io, json, sys
from launcher.cli import main

for line in sys.stdin:
    sys.argv[1:] = json.loads(line)
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.suppress(SystemExit):
        main()
    print(json.dumps(output.getvalue()), flush=True)
"""


class Observer:
    def __init__(self, prefix: Sequence[str], folder: Path, environment: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [*prefix, sys.executable, "-P", "-c", _PROGRAM],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.close = weakref.finalize(self, self._process.communicate)

    def output_of(self, arguments: Sequence[str]) -> str:
        """Of `launcher ARGUMENTS`. Its errors go to the test's output."""
        assert self._process.stdin and self._process.stdout
        print(json.dumps(arguments), file=self._process.stdin, flush=True)
        return str(json.loads(self._process.stdout.readline()))
