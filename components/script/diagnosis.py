"""Why a script's worker died, as far as its exit code and its last lines tell."""

import re
import signal
from collections.abc import Sequence

from trainer.run.records import Failure

_TRACEBACK = "Traceback (most recent call last):"
_LINES_WITHOUT_A_TRACEBACK = 15
_LINES_AFTER_A_CRASH = 3
_PEER_GONE = re.compile(
    r"(gloo|c10d|nccl|tcpstore|Dist(Network|Store|Backend)Error).*"
    r"(connection (was likely )?(closed|reset|refused)|broken pipe|remote process exited|failed to recv)",
    re.IGNORECASE | re.DOTALL,
)


def diagnose(output: Sequence[str], *, code: int, stopped: bool, out_of_memory: bool) -> Failure | None:
    """None for a worker that succeeded, or that ended because it was told to."""
    # Once a process group exists, torch puts the rank before each line of a traceback.
    lines = [re.sub(r"^\[rank\d+\]: ?", "", line) for line in output]
    tail = "".join(f"{line}\n" for line in lines[-_LINES_WITHOUT_A_TRACEBACK:]) or None
    raised = _last_exception(lines)
    if stopped and code:
        # Its peers may notice a crash, and have it stopped, while it is still exiting.
        just_raised = raised and raised.message in lines[-_LINES_AFTER_A_CRASH:]
        return raised if just_raised and code in (1, -signal.SIGTERM) else None
    if code == 0:
        return None
    if code == -signal.SIGKILL and out_of_memory:
        message = "The script ran out of memory, and the kernel killed it. Raise resources.memory"
        return Failure(kind="oom", message=message)
    if -code in list(signal.Signals):
        message = f"The script was killed by {signal.Signals(-code).name}"
        return Failure(kind="signal", message=message, traceback=tail)
    return raised or Failure(kind="signal", message=f"The script exited with code {code}", traceback=tail)


def follows_from_a_lost_peer(failure: Failure) -> bool:
    """Such an error is only the echo of what happened to another worker."""
    text = f"{failure.message}\n{failure.traceback or ''}"
    if failure.kind == "exception":
        return _PEER_GONE.search(text[text.rfind(failure.message) :]) is not None
    # NCCL's watchdog aborts the process.
    return "SIGABRT" in failure.message and _PEER_GONE.search(text) is not None


def _last_exception(lines: Sequence[str]) -> Failure | None:
    """One that the script had long got past does not count."""
    starts = [index for index, line in enumerate(lines) if line.endswith(_TRACEBACK)]
    if not starts:
        return None
    rest = lines[starts[-1] + 1 :]
    end = next((index for index, line in enumerate(rest) if line[:1].strip()), None)
    if end is None or len(rest) - end > 4 * _LINES_WITHOUT_A_TRACEBACK:
        return None
    trace = "".join(f"{line}\n" for line in (_TRACEBACK, *rest))
    return Failure(kind="exception", message=rest[end], traceback=trace)
