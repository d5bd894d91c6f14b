"""A test for every scheduler. Import it into a module that has a `site` fixture."""

import pytest

from launcher.testing.site import undisturbed_weights


@pytest.mark.long
def test_two_nodes_that_hold_a_shard_each_end_like_one_undisturbed_worker(site, tmp_path_factory):
    site.write_spec(steps=10, nodes=2, train={"shards": 2})
    try:
        assert "no redundancy" in site.submit("--wait").stderr
        assert site.weights() == undisturbed_weights(tmp_path_factory.mktemp("undisturbed"), 10)
    finally:
        site.stop()
