import sys
from pathlib import Path

import pytest

from launcher.testing.site import Site, undisturbed_weights
from tests.cluster.testbeds import ray_network, slurm_cluster
from tests.support.runs import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("hosts"), pytest.mark.timeout(1800)]

TORCHX = Path(sys.executable).with_name("torchx")


def test_one_bitwise_run_moves_through_every_scheduler_and_ends_like_one_worker(tmp_path):
    folder = tmp_path / "project"

    def check(site, scheduler, step, workers):
        status = site.status()
        site.close()
        assert (status["state"], status["scheduler"]) == ("succeeded", scheduler)
        assert (status["step"], status["world_size"], status["ledger"]["steps_redone"]) == (step, workers, 0)

    def write_spec(site, steps, nodes, workers):
        site.write_spec(steps=steps, nodes=nodes, resources={"workers": workers}, args={"pause": 0})

    local = Site("local", folder)
    write_spec(local, steps=7, nodes=1, workers=4)
    local.submit()
    check(local, "local", 7, workers=4)

    with slurm_cluster() as slurm:
        login = slurm.site(folder)
        write_spec(login, steps=14, nodes=3, workers=1)
        login.submit("--wait")
        check(login, "slurm", 14, workers=3)

        with ray_network() as network:
            own_ray = network.site(folder)
            write_spec(own_ray, steps=21, nodes=1, workers=1)
            own_ray.submit("--wait")
            check(own_ray, "ray", 21, workers=1)

        write_spec(login, steps=28, nodes=2, workers=1)
        # Having submitted, TorchX asks sacct for the job's state, and fails where there is no accounting.
        started = login.run(TORCHX, "run", "-s", "slurm", "launcher.train", "--spec", login.spec, expect=None)
        assert "slurm://" in started.stdout, started.stderr
        wait_until(lambda: not slurm.jobs("RUNNING,PENDING"), "TorchX's job to end")
        check(login, "torchx", 28, workers=2)

    write_spec(local, steps=35, nodes=1, workers=5)
    local.run(TORCHX, "run", "-s", "local_cwd", "launcher.train", "--spec", local.spec)
    check(local, "torchx", 35, workers=5)

    assert local.status()["submission"] == 5
    assert local.weights() == undisturbed_weights(tmp_path / "undisturbed", 35)
