"""What torchrun starts for each worker: it runs the script untouched, and tells the agent how that went.

It is run by its path and uses only the standard library, so that it adds milliseconds to a start.
"""

import json
import os
import select
import signal
import subprocess
import threading
from pathlib import Path
from typing import Any

ORDERS_VARIABLE = "LAUNCHER_SCRIPT"
GENERATION_VARIABLE = "LAUNCHER_GENERATION"
MARK = b"\0launcher\0"
"""Starts a report. Reports share the pipe with the script's output, which keeps the two in order."""


def main() -> None:
    environment = dict(os.environ)
    orders = json.loads(environment.pop(ORDERS_VARIABLE))
    output = os.open(Path(orders["pipes"], environment["LOCAL_RANK"]), os.O_WRONLY)

    def report(**facts: Any) -> None:
        os.write(output, MARK + json.dumps(facts).encode() + b"\n")

    # torchrun signals the whole process group, so the script gets these for itself.
    stopping = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1}
    stopped = threading.Event()
    for number in stopping:
        signal.signal(number, lambda *_: stopped.set())
    threading.Thread(target=_end_with_the_node, args=(os.getppid(),), daemon=True).start()
    report(
        generation=int(environment[GENERATION_VARIABLE]),
        rank=int(environment["RANK"]),
        world_size=int(environment["WORLD_SIZE"]),
        node_rank=int(environment["GROUP_RANK"]),
        nodes=int(environment["GROUP_WORLD_SIZE"]),
    )
    script = subprocess.Popen(
        orders["command"],
        env=environment | orders["environment"],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
    )
    if stopped.is_set():
        script.terminate()
    code = script.wait()
    report(code=code, stopped=stopped.is_set())
    # torchrun gives the other nodes just five minutes once its own workers are gone, and then reports
    # success whatever became of them. So a finished worker stays until its agent knows the outcome.
    while code == 0 and not stopped.wait(0.05):
        pass
    os.killpg(0, signal.SIGKILL)  # Also whatever the script left running.


def _end_with_the_node(torchrun: int) -> None:
    """Workers have sessions of their own, which a kill of the agent's process group does not reach."""
    while os.getppid() == torchrun:
        if select.select([0], [], [], 0.1)[0]:  # A pipe from the agent, which never writes to it.
            os.kill(torchrun, signal.SIGKILL)
            break
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
