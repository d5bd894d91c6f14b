import os
import sys

import pytest

pytest_plugins = ["tests.support.object_stores", "tests.support.runs"]

# No test may call out, whatever the libraries' defaults are.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", RAY_USAGE_STATS_ENABLED="0", WANDB_MODE="offline")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _default_torch_settings():
    """Training in the test's own process sets these for good."""
    yield
    if torch := sys.modules.get("torch"):
        torch.use_deterministic_algorithms(False)
