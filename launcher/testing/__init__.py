"""The tests that every scheduler must pass, for the authors of plug-ins. They need pytest."""

import pytest

pytest.register_assert_rewrite("launcher.testing.conformance", "launcher.testing.site")

from launcher.testing.conformance import SchedulerConformance  # noqa: E402
from launcher.testing.site import Site  # noqa: E402

__all__ = ["SchedulerConformance", "Site"]
