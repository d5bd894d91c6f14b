"""`make test-cluster` has two lanes: SLURM's tests, which mostly wait, run while the images are built."""

import pytest


@pytest.hookimpl(tryfirst=True)  # xdist reads the marks in a hook of the same name.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cluster"):
            # The others take turns, since they keep both cores busy.
            item.add_marker(pytest.mark.xdist_group("slurm" if item.path.stem == "test_slurm" else "others"))
