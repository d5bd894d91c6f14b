import json
import os
import shlex

import pytest

from components import ray_train
from components.ray_train import secrets
from components.ray_train.scripts import task_options
from launcher.schedulers.ray.jobs import ADDRESS_VARIABLES
from launcher.schedulers.ray.scheduler import RayScheduler
from tests.support.launches import launch_in
from trainer.errors import ConfigError


@pytest.fixture(autouse=True)
def _no_address(monkeypatch):
    for name in ADDRESS_VARIABLES:
        monkeypatch.delenv(name, raising=False)


def test_the_specs_address_outranks_the_environments(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://other:8265")
    ray = {"address": "http://head:8265/", "runtime_env": {"pip": ["timm"]}}
    launch = launch_in(tmp_path, ray=ray, storage="s3://bucket/a b", s3={"region": "north"})
    request = json.loads(RayScheduler().render(launch))
    assert request["address"] == "http://head:8265"
    assert shlex.split(request["entrypoint"])[-2:] == ["s3://bucket/a b/run", "1"]
    assert request["runtime_env"] == {"pip": ["timm"], "env_vars": {"AWS_DEFAULT_REGION": "north"}}


def test_without_an_address_it_starts_a_ray_of_its_own(tmp_path):
    assert RayScheduler().render(launch_in(tmp_path)).endswith("--own-ray")


def test_a_scripts_node_asks_for_all_its_workers_resources_in_amounts_that_ray_accepts():
    options = task_options({"CPU": 0.5, "GPU": 1, "memory": 2**30, "accelerator_type:H100": 0.125}, workers=3)
    assert (options["num_cpus"], options["num_gpus"], options["memory"]) == (1, 3, 3 * 2**30)
    assert options["resources"] == {"accelerator_type:H100": 0.375}


def test_an_address_that_is_not_the_dashboards_is_explained(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match=r"ray\.address.*http://head:8265"):
        launch_in(tmp_path, ray={"address": "ray://head:10001"})
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")
    with pytest.raises(ConfigError, match="RAY_ADDRESS must be the URL"):
        RayScheduler().render(launch_in(tmp_path))


def test_a_missing_extra_gives_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_train, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"^[^\n]*pip install '\.\[ray\]'$"):
        RayScheduler().check(launch_in(tmp_path))


def test_a_secret_has_nothing_for_ray_to_expand(monkeypatch):
    (packed,) = secrets.packed({"API_KEY": "a${HOME}$b"}).values()
    assert "$" not in packed
    monkeypatch.setattr(os, "environ", {secrets.VARIABLE: packed})
    secrets.unpack_into_environment()
    assert os.environ["API_KEY"] == "a${HOME}$b"
