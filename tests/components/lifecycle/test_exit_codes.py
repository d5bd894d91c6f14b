import signal

import pytest

from components.lifecycle import exit_codes


@pytest.mark.parametrize(
    ("code", "left", "crashed"),
    [
        (exit_codes.OVER, False, False),
        (exit_codes.FAILED, False, False),
        (exit_codes.LEFT, True, False),
        (-signal.SIGTERM, True, False),
        (128 + signal.SIGUSR1, True, False),
        (-signal.SIGKILL, False, False),
        (-signal.SIGSEGV, False, True),
        (1, False, True),
    ],
)
def test_only_a_crash_counts_against_an_agent(code, left, crashed):
    assert (exit_codes.has_left(code), exit_codes.has_crashed(code)) == (left, crashed)
