"""How an agent ends, which tells its scheduler whether to start it again. Any other code is a crash."""

import signal

OVER = 0
"""The run succeeded or was cancelled."""
FAILED = 3
"""The run failed, and another try would not help."""
LEFT = 75
"""This node was asked to stop, and the run is not over."""

_NOTICES = (signal.SIGTERM, signal.SIGUSR1)


def has_left(code: int | None) -> bool:
    """Also if the notice came before the agent could handle it, and even if a shell reports that."""
    return code == LEFT or any(code in (-notice, 128 + notice) for notice in _NOTICES)


def has_crashed(code: int) -> bool:
    """SIGKILL is the loss of a machine, which no budget counts."""
    return code not in (OVER, FAILED, -signal.SIGKILL) and not has_left(code)
