"""Which GPUs a run gets. A script stands in for `nvidia-smi`, and a folder for AMD's driver."""

import json
import os
from unittest import mock

import pytest

from launcher import gpus
from launcher.drill.rehearsal import gpus_for
from launcher.runs import submitting
from launcher.schedulers import find_scheduler
from launcher.schedulers.docker.requests import container_requests
from launcher.schedulers.local import scheduler as local
from launcher.spec.model import load_spec
from tests.support.launches import forget_aws_settings, launch_in
from tests.support.runs import wait_until
from tests.support.spec_files import spec_file
from trainer.errors import ConfigError

NOTE_ENVIRONMENT = """
import os, pathlib
if "NCCL_HOSTID" in os.environ:
    pathlib.Path(__file__).with_name("seen-{CUDA_VISIBLE_DEVICES}-{NCCL_HOSTID}".format(**os.environ)).touch()
"""
WITH_SLICES = """\
GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-5d5ba0d6)
  MIG 3g.20gb     Device  0: (UUID: MIG-c6d4f1ef)
  MIG 3g.20gb     Device  1: (UUID: MIG-cba663e8)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-11aa22bb)
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def machine(listing, torch="2.13.0"):
        if isinstance(listing, int):
            listing = "".join(f"GPU {n}: NVIDIA L4 (UUID: GPU-{n})\n" for n in range(listing))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        for module in (gpus, local):
            monkeypatch.setattr(module, "torch_version", lambda: torch)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return machine


def settled(folder, resources, scheduler="local"):
    spec = load_spec(spec_file(folder), [f"resources={resources}"])
    spec, warning = submitting.with_gpus(spec, find_scheduler(scheduler))
    return spec.resources.gpus, spec.resources.workers_per_node, warning


@pytest.mark.parametrize(
    ("present", "resources", "expected"),
    [
        (0, "{gpus: auto}", (0, 1)),
        (0, "{gpus: auto, workers: 2}", (0, 2)),
        (1, "{gpus: Auto, workers: 2}", (1, 1)),
        (8, "{gpus: auto}", (8, 8)),
        (8, "{gpus: auto, workers: 2}", (2, 2)),
        (8, "{gpus: auto, nodes: 2-3}", (2, 2)),
        (WITH_SLICES, "{gpus: auto}", (1, 1)),
        (8, "{gpus: 0}", (0, 1)),
        (0, "{}", (0, 1)),
    ],
)
def test_auto_shares_out_what_the_box_has(machine, tmp_path, present, resources, expected):
    machine(present)
    assert settled(tmp_path, resources) == (*expected, None)


@pytest.mark.parametrize(
    ("resources", "torch", "scheduler", "reason"),
    [
        ("{}", "2.13.0", "local", "although this machine has 2 GPUs. Set `resources.gpus: auto`"),
        ("{gpus: auto, nodes: 3}", "2.13.0", "local", "its 3 nodes need a GPU each"),
        ("{gpus: auto}", "2.13.0+cpu", "local", "Install its CUDA build"),
        ("{gpus: auto}", "2.13.0", "slurm", "asks a cluster for none"),
    ],
)
def test_a_run_on_cpus_beside_gpus_says_why(machine, tmp_path, resources, torch, scheduler, reason):
    machine(2, torch)
    count, workers, warning = settled(tmp_path, resources, scheduler)
    assert (count, workers) == (0, 1)
    assert warning.startswith("WARNING: This run trains on CPUs") and reason in warning


def test_submit_prints_the_warning_and_names_the_device_wherever_it_reports(machine, make_run):
    machine(1)
    run = make_run(steps=2)
    done = run.submit()
    assert "WARNING: This run trains on CPUs, although this machine has 1 GPU." in done.stderr
    assert "Training on cpu in fp32" in done.stdout and "device     cpu, fp32" in done.stdout
    assert (run.status_json()["device"], run.status().precision) == ("cpu", "fp32")
    run.launcher("report", "-o", run.root / "report.html")
    assert "cpu in fp32" in (run.root / "report.html").read_text()


@pytest.mark.parametrize("value", ["-1", "all", "true", "1.5", "[0, 1]"])
def test_any_other_word_is_refused_with_the_choices(tmp_path, value):
    with pytest.raises(ConfigError, match=r"resources.gpus.*whole number from 0 up, or `auto`"):
        load_spec(spec_file(tmp_path), [f"resources.gpus={value}"])


def test_mig_slices_are_listed_in_place_of_their_card(machine):
    machine(WITH_SLICES)
    assert gpus.visible_gpus() == ["MIG-c6d4f1ef", "MIG-cba663e8", "GPU-11aa22bb"]


@pytest.mark.parametrize(
    ("present", "engine_is_here", "expected"),
    [
        (2, False, [["0"], ["1"]]),
        (WITH_SLICES, False, [["0"], ["1"]]),
        (WITH_SLICES, True, [["MIG-c6d4f1ef"], ["MIG-cba663e8"]]),
    ],
    ids=["cards, engine elsewhere", "slices, engine elsewhere", "slices, engine here"],
)
def test_only_a_docker_engine_on_this_machine_is_given_the_names_of_its_gpus(
    machine, tmp_path, monkeypatch, present, engine_is_here, expected
):
    forget_aws_settings(monkeypatch)
    machine(present)
    docker = find_scheduler("docker")
    docker._engine = mock.Mock(is_local=engine_is_here)
    nodes = json.loads(docker.render(launch_in(tmp_path, resources={"nodes": 2, "gpus": 1}))).values()
    assert [node["HostConfig"]["DeviceRequests"][0]["DeviceIDs"] for node in nodes] == expected


def test_a_rocm_build_sees_the_amd_gpus_that_it_may_open(machine, tmp_path, monkeypatch):
    for node, (simds, minor) in enumerate([(0, 0), (1216, 128), (1216, 129), (1216, 130)]):
        (tmp_path / str(node)).mkdir()
        (tmp_path / f"{node}/properties").write_text(f"simd_count {simds}\ndrm_render_minor {minor}\n")
    (tmp_path / "dri").mkdir()
    for minor in (128, 130):
        (tmp_path / f"dri/renderD{minor}").touch()
    monkeypatch.setattr(gpus, "_AMD_NODES", tmp_path)
    monkeypatch.setattr(gpus, "_DEVICES", tmp_path)
    machine(0)
    assert gpus.visible_gpus() == []
    machine(0, torch="2.13.0+rocm7.1")
    assert gpus.visible_gpus() == ["0", "1"]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "5,7")
    assert gpus.node_environment(gpus.visible_gpus(), 1, 1)["HIP_VISIBLE_DEVICES"] == "7"


def test_only_nodes_that_share_a_card_pose_as_hosts_of_their_own(machine):
    assert gpus.node_environment(["a", "b", "c", "d"], 2, 1) == {"CUDA_VISIBLE_DEVICES": "c,d"}
    shared = [gpus.node_environment(["a"] * 3, 1, index) for index in range(3)]
    assert {node["CUDA_VISIBLE_DEVICES"] for node in shared} == {"a"}
    assert len({node["NCCL_HOSTID"] for node in shared}) == 3


def test_a_drill_shares_too_few_gpus_among_its_nodes(machine, tmp_path):
    machine(2)
    spec = load_spec(spec_file(tmp_path), ["resources.gpus=auto"])
    assert gpus_for(spec, 3) == ["GPU-0", "GPU-1", "GPU-0"]
    assert gpus_for(load_spec(spec_file(tmp_path)), 3) == []


def test_the_nodes_of_a_real_run_get_the_gpus_that_its_scheduler_was_given(make_run):
    run = make_run(steps=2, resources={"nodes": 2, "gpus": 1})
    spec, scheduler = load_spec(run.path), local.LocalScheduler(["GPU-absent"] * 2)
    # The agents come up, and only their workers find that there is no such GPU.
    (run.root / "sitecustomize.py").write_text(NOTE_ENVIRONMENT)
    with mock.patch.dict(os.environ, run.environment() | {"PYTHONPATH": str(run.root)}):
        submission = submitting.submit(spec, run.path.parent, "local", scheduler, attached=True)
    assert "sees 0 GPUs" in wait_until(submission.outcome, "the run's end").error.message
    assert sorted(path.name for path in run.root.glob("seen-*")) == [
        f"seen-GPU-absent-node{n}" for n in (0, 1)
    ]


def test_the_trials_that_run_at_a_time_get_different_gpus(machine, tmp_path, monkeypatch):
    machine(5)
    started = []
    monkeypatch.setattr(
        local.subprocess, "Popen", mock.Mock(return_value=mock.Mock(pid=os.getpid(), stderr=None))
    )
    monkeypatch.setattr(local, "visible_gpus", lambda: list("01234"))
    launch = launch_in(tmp_path, resources={"gpus": 2})
    for slot in range(2):
        (scheduler := local.LocalScheduler()).sweep_slot = (slot, 2)
        scheduler.check(launch)
        scheduler.submit(launch, None)
        started.append((scheduler.local_gpus(), local.subprocess.Popen.call_args[0][0][-3:]))
    assert started == [
        (["0", "1"], ["--runs-on-host=2", "--gpu=0", "--gpu=1"]),
        (["2", "3"], ["--runs-on-host=2", "--gpu=2", "--gpu=3"]),
    ]
    (request,) = container_requests(launch, first_gpu=2).values()
    assert request["HostConfig"]["DeviceRequests"][0]["DeviceIDs"] == ["2", "3"]
    scheduler.sweep_slot = (0, 3)
    with pytest.raises(ConfigError, match="2 GPUs for each of 3 trials at a time, and this machine has 5"):
        scheduler.check(launch)
