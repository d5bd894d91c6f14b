import json
import os

import pytest
from click.testing import CliRunner

from launcher.commands.start import submit_command
from launcher.schedulers import find_scheduler
from tests.support.launches import forget_aws_settings, launch_in
from trainer.errors import ConfigError, FatalError


@pytest.fixture
def render(tmp_path, monkeypatch):
    forget_aws_settings(monkeypatch)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda **keys: list(
        json.loads(find_scheduler("docker").render(launch_in(tmp_path, **keys))).values()
    )


def test_each_node_gets_gpus_of_its_own(render, monkeypatch):
    def devices():
        nodes = render(resources={"nodes": "1-2", "gpus": 2})
        return [node["HostConfig"]["DeviceRequests"][0]["DeviceIDs"] for node in nodes]

    assert devices() == [["0", "1"], ["2", "3"]]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7,6")
    assert devices() == [["4", "5"], ["7", "6"]]


def test_a_container_runs_as_the_user_under_an_init_with_time_to_save(render):
    (node,) = render(recovery={"grace_period": "10m"}, resources={"memory": "2Gi"})
    assert node["User"] == f"{os.getuid()}:{os.getgid()}"
    assert node["StopTimeout"] > 600
    assert node["HostConfig"]["Init"]
    assert node["HostConfig"]["Memory"] == node["HostConfig"]["ShmSize"] == 2**31


def test_paths_mean_the_same_inside_a_container(render, tmp_path):
    mounts = ["/data, and more", {"source": "../set", "path": "/set", "read_only": True}]
    (node,) = render(storage="/srv/runs", docker={"mounts": mounts})
    assert [(one["Source"], one["Target"], one["ReadOnly"]) for one in node["HostConfig"]["Mounts"]] == [
        (str(tmp_path), str(tmp_path), False),
        ("/srv/runs/run", "/srv/runs/run", False),
        ("/data, and more", "/data, and more", False),
        (str(tmp_path.parent / "set"), "/set", True),
    ]


def test_a_spec_named_from_a_sibling_folder_is_mounted_at_its_real_path(render, tmp_path, monkeypatch):
    (direct,) = render()
    (tmp_path / "sibling").mkdir()
    monkeypatch.chdir(tmp_path / "sibling")
    result = CliRunner().invoke(submit_command, ["../spec.yaml", "--scheduler", "docker", "--dry-run"])
    assert list(json.loads(result.stdout).values()) == [direct]


def test_a_store_on_localhost_stays_within_reach(render):
    def network(endpoint):
        return render(storage="s3://runs", s3={"endpoint": endpoint})[0]["HostConfig"]["NetworkMode"]

    assert (network("http://localhost:9000"), network("http://store.example")) == ("host", "bridge")


def test_a_mount_in_dockers_own_spelling_is_explained(render):
    with pytest.raises(ConfigError, match=r"docker\.mounts.*source: /here, path: /there"):
        render(docker={"mounts": ["/a:/b"]})


def test_an_absent_engine_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    with pytest.raises(FatalError, match=r"cannot be reached.*DOCKER_HOST"):
        find_scheduler("docker").check(launch_in(tmp_path))
