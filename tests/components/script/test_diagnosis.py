import pytest

from components.script.diagnosis import diagnose, follows_from_a_lost_peer


def raising(message):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 3', "    step()", message]
    return ["step 1", *(f"[rank1]: {line}" for line in lines)]


@pytest.mark.parametrize(
    ("output", "code", "stopped", "message"),
    [
        (raising("KeyError: 'x'"), 1, False, "KeyError: 'x'"),
        (raising("KeyError: 'x'"), -15, True, "KeyError: 'x'"),
        (raising("KeyError: 'x'"), 0, False, None),
        ([*raising("KeyError: 'x'"), *["step"] * 100], 2, False, "The script exited with code 2"),
        (["step 1"], -11, False, "The script was killed by SIGSEGV"),
        (["step 1"], -15, True, None),
    ],
)
def test_a_crash_is_told_from_a_stop(output, code, stopped, message):
    failure = diagnose(output, code=code, stopped=stopped, out_of_memory=False)
    assert (failure and failure.message) == message


def test_an_out_of_memory_kill_is_named():
    assert diagnose([], code=-9, stopped=False, out_of_memory=True).kind == "oom"


@pytest.mark.parametrize(
    ("message", "is_echo"),
    [
        ("RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1", True),
        ("torch.distributed.DistNetworkError: Failed to recv, got 0 bytes.", True),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", False),
        ("RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 1800000ms", False),
    ],
)
def test_only_a_lost_connection_to_a_peer_is_an_echo(message, is_echo):
    failure = diagnose(raising(message), code=1, stopped=False, out_of_memory=False)
    assert follows_from_a_lost_peer(failure) == is_echo
