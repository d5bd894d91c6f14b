import signal

from components.lifecycle import exit_codes
from components.lifecycle.restarts import STEADY_SECONDS, Restarts


class Node:
    def __init__(self, **settings):
        self.now = 0.0
        self.restarts = Restarts(clock=lambda: self.now, **settings)

    def live(self, code, seconds=1, **options):
        """Returns the pause before its next start."""
        self.restarts.started()
        self.now = ended = self.now + seconds
        self.restarts.exited(code, **options)
        while not self.restarts.due:
            self.now += 0.25
        return self.now - ended


def test_crashes_back_off_and_exhaust_the_node_but_a_loss_or_a_notice_does_not():
    node = Node(max_crashes=2, return_seconds=2)
    assert [node.live(code) for code in (1, -signal.SIGKILL, exit_codes.LEFT, 1)] == [0, 0, 2, 0.5]
    assert not node.restarts.exhausted
    node.live(1)
    assert node.restarts.exhausted


def test_a_steady_life_is_forgiven_its_earlier_crashes():
    node = Node(max_crashes=1, shortest_pause=5)
    assert [node.live(0, seconds, crashed=True) for seconds in (1, STEADY_SECONDS + 1)] == [5, 5]
    assert not node.restarts.exhausted
    node.live(0, crashed=True)
    assert node.restarts.exhausted
