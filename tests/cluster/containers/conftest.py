"""TEST_KUBE_CONTEXT and TEST_IMAGE name a cluster of your own. See "Testing" in docs/kubernetes.md."""

import contextlib
import os

import pytest

from tests.cluster.containers.testbed import Namespace, Testbed, own_testbed


@pytest.fixture(scope="package")
def testbed():
    if context := os.environ.get("TEST_KUBE_CONTEXT"):
        assert "TEST_IMAGE" in os.environ, "set TEST_IMAGE to this checkout's image, where pods can pull it"
        yield Testbed(os.environ["TEST_IMAGE"], context)
    else:
        with own_testbed(os.environ.get("TESTBED_DIR")) as own:
            yield own


@pytest.fixture(scope="package")
def namespace(testbed, tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        yield Namespace(testbed, tmp_path_factory.mktemp("namespace"), cleanup)
