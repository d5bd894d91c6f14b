from pathlib import Path

import pytest

from launcher.testing import SchedulerConformance
from launcher.testing.site import Site


@pytest.mark.services
class TestLocal(SchedulerConformance):
    @pytest.fixture
    def site(self, tmp_path: Path) -> Site:
        return Site("local", tmp_path)
