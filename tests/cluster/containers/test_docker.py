import os
from pathlib import Path

import pytest
import yaml

from launcher.testing import SchedulerConformance
from launcher.testing.site import Site
from tests.cluster.containers.gated_runs import (
    assert_no_step_was_lost,
    docker_run,
    release,
    write_gated_spec,
)
from tests.support.recipe_files import EXAMPLES, TINY
from tests.support.runs import merged, wait_until
from tests.support.sharded_runs import test_two_nodes_that_hold_a_shard_each_end_like_one_undisturbed_worker  # noqa: F401

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("containers"), pytest.mark.timeout(1500)]


@pytest.fixture
def site(testbed, tmp_path):
    site = Site("docker", tmp_path / "code", testbed.prefix, testbed.environment, {"image": testbed.image})
    yield site
    runs = site.folder / "runs"
    of_this_run = f"label=elastic-launcher/url={runs}/Trial_run.1"
    wait_until(lambda: not testbed.docker("ps", "--all", "--quiet", "--filter", of_this_run), "no container")


class TestDocker(SchedulerConformance):
    @pytest.fixture(autouse=True)
    def _what_containers_write_is_the_submitters(self, site):
        yield
        assert {path.lstat().st_uid for path in site.folder.rglob("*")} == {os.getuid()}


def test_docker_stop_leaves_a_checkpoint_that_the_next_docker_run_resumes(testbed, site, request):
    def start():
        container = docker_run(testbed, site.folder)
        request.addfinalizer(lambda: testbed.docker("rm", "--force", container))
        return container

    write_gated_spec(site)
    container = start()
    wait_until(lambda: "completed step 3 " in testbed.docker("logs", container), "a few steps")
    assert testbed.docker("exec", container, "id", "-u").strip() != "0"
    testbed.docker("stop", "--time", 120, container)
    stopped = site.status()
    assert stopped["state"] == "preempted"
    assert stopped["checkpoint_step"] == stopped["step"] >= 3

    release(site)
    assert testbed.docker("wait", start()).strip() == "0"
    assert site.status()["state"] == "succeeded"
    assert_no_step_was_lost(site)


def test_a_recipe_trains_in_the_image_with_nothing_installed_beside_it(site):
    example = yaml.safe_load((EXAMPLES / "super-resolution.yaml").read_text())
    short = {"duration": "4 steps", "batch_size": 4, "micro_batch_size": 2, "schedule": {"warmup": None}}
    changes = {
        "name": "Trial_run.1",
        "args": TINY["super-resolution"],
        "train": short,
        "validation": {"max_samples": 1},
    }
    site.folder.mkdir()
    site.spec.write_text(yaml.safe_dump(merged(example, changes) | site.settings))
    site.submit("--wait")
    assert site.status()["validation"]["psnr"] > 10
    assert list(site.folder.glob("runs/*/previews/**/*.png"))


def test_a_missing_image_or_mount_is_refused_before_anything_is_submitted(site):
    site.write_spec(image="localhost/absent:1", docker={"pull_policy": "Never"})
    assert "The image localhost/absent:1 is not here" in site.submit(expect=2).stderr
    site.write_spec(docker={"mounts": ["data"]})
    found = site.launcher("doctor", site.spec, "--scheduler", "docker", expect=1).stdout
    assert f"{Path(site.folder, 'data')} does not exist" in found
    assert "There is no run" in site.launcher("status", site.spec, expect=2).stderr


def test_a_submit_whose_containers_cannot_start_leaves_none(site):
    site.write_spec(nodes=2, docker={"network": "absent"})
    assert "network absent not found" in site.submit(expect=2).stderr
    assert site.status()["state"] == "failed"
