"""How an agent ends, which tells its scheduler whether to start it again. Any other code is a crash."""

OVER = 0
"""The run succeeded or was cancelled."""
FAILED = 3
"""The run failed, and another try would not help."""
LEFT = 75
"""This node was asked to stop, and the run is not over."""
