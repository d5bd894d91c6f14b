from pathlib import Path

import pytest

from tests.conformance import SchedulerConformance
from tests.support.sites import Site


class TestLocal(SchedulerConformance):
    @pytest.fixture
    def site(self, tmp_path: Path) -> Site:
        return Site("local", tmp_path)
