import os
import sys
from pathlib import Path

import pytest
import yaml
from torchx import specs
from torchx.specs.finder import get_component

from components.torchx_node import join
from launcher.testing.site import SECRET, Site
from launcher.torchx_component import train
from trainer.errors import FatalError
from trainer.run.folder import RunFolder
from trainer.storage import open_storage

TORCHX = Path(sys.executable).with_name("torchx")


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # The component puts the spec's secrets there.
    return Site("torchx", tmp_path)


def test_torchx_finds_the_component_valid_and_keeps_its_own():
    assert get_component("launcher.train").validation_errors == []
    assert get_component("dist.ddp")


def test_the_app_carries_resources_mounts_environment_nodes_and_retries(site):
    site.write_spec(nodes="2-4", resources={"gpus": 8, "cpus": 12, "memory": "2Gi"}, env={"MODE": "fast"})
    app = train("recovery.max_failures=7", spec=str(site.spec), mounts=["type=bind", "src=/a", "dst=/b"])
    (role,) = app.roles
    assert (role.min_replicas, role.num_replicas, role.max_retries) == (2, 4, 7)
    assert (role.resource.cpu, role.resource.gpu, role.resource.memMB) == (12, 8, 2048)
    assert role.mounts == [specs.BindMount("/a", "/b")]
    assert role.env == {"MODE": "fast"}


def test_the_kubernetes_dry_run_renders_shows_no_secret_and_writes_nothing(site):
    site.settings = {"image": "train:1"}
    site.write_spec(nodes="2-3", resources={"gpus": 2})
    options = ["--dryrun", "--workspace=", "-s", "kubernetes", "-cfg", "queue=default"]
    shown = site.run(TORCHX, "run", *options, "launcher.train", "--spec", site.spec).stdout
    tasks = yaml.safe_load(shown.partition("=== SCHEDULER REQUEST ===")[2])["spec"]["tasks"]
    assert [task["minAvailable"] for task in tasks] == [1, 1, 0]
    (container,) = tasks[2]["template"]["spec"]["containers"]
    assert container["image"] == "train:1"
    assert container["command"][:4] == ["python", "-P", "-m", "components.torchx_node"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert SECRET not in shown
    assert not (site.folder / "runs").exists()


def test_of_two_queued_apps_only_the_first_to_start_runs(site):
    site.write_spec()
    (url, first), (_, second) = (train(spec=str(site.spec)).roles[0].args[3:5] for _ in range(2))
    run = RunFolder(open_storage(url))
    assert run.latest_submission() is None
    assert join(run, first).record == join(run, first).record
    with pytest.raises(FatalError, match="not started twice"):
        join(run, second)


def test_a_secret_that_did_not_reach_a_node_fails_the_run_by_name(site):
    site.write_spec()
    (role,) = train(spec=str(site.spec)).roles
    del os.environ["SERVICE_TOKEN"]
    site.run(role.entrypoint, *role.args, expect=3)
    assert "SERVICE_TOKEN did not reach" in site.status()["error"]["message"]


def test_a_bad_spec_exits_with_2_and_its_line(site, capsys):
    site.write_spec(train={"batch_size": 0})
    with pytest.raises(SystemExit, match="2"):
        train(spec=str(site.spec))
    assert "spec.yaml:" in capsys.readouterr().err
