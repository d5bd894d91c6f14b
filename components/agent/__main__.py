"""The one process that every scheduler starts on a node: `python -P -m components.agent RUN SUBMISSION`.

It keeps the node's workers running, answers for their liveness and records why one died. SIGTERM or SIGUSR1
makes the node leave at a step boundary, and SIGINT cancels the run. `exit_codes` says how it ends.
"""

import argparse
import socket
import sys

from components.agent.node import run_node
from components.lifecycle import exit_codes, lifeline
from components.preparation import scratch
from trainer.errors import FatalError
from trainer.storage import StorageError


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -P -m components.agent", description=__doc__)
    parser.add_argument("run", help="the run's URL or folder")
    parser.add_argument("submission", type=int)
    parser.add_argument("--name", default=socket.gethostname(), help="the node's name in logs and events")
    parser.add_argument("--nodes-on-host", type=int, default=1, help="how many nodes share these cores")
    parser.add_argument("--lifeline", action="store_true", help="end at once when standard input closes")
    arguments = parser.parse_args()
    if arguments.lifeline:
        lifeline.hold(scratch.remove_own)
    try:
        return run_node(arguments.run, arguments.submission, arguments.name, arguments.nodes_on_host)
    except (FatalError, StorageError) as error:
        print(error, file=sys.stderr)
        return exit_codes.FAILED if isinstance(error, FatalError) else 1


if __name__ == "__main__":
    sys.exit(main())
