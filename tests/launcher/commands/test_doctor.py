import re

import pytest
import torch
from click.testing import CliRunner

from launcher.cli import launcher
from launcher.commands import gpu_checkup
from tests.support.spec_files import spec_file
from trainer.devices.check import run_kernel


def doctor(*arguments):
    result = CliRunner().invoke(launcher, ["doctor", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.output


def test_a_spec_that_would_run_passes_and_no_run_appears(tmp_path):
    code, output = doctor(spec_file(tmp_path))
    assert (code, {line.split()[0] for line in output.splitlines()} - {"warning", "Install"}) == (0, {"ok"})
    assert not (tmp_path / "runs" / "run").exists()


def test_one_problem_does_not_hide_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    path = spec_file(tmp_path)
    code, output = doctor(path, "--set", f"storage={path}/runs", "--set", "resources.gpus=2")
    assert code == 1
    assert "is not usable" in output
    assert "asks for 2 GPUs, and this machine has 0" in output


def test_without_a_spec_it_checks_access_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    code, output = doctor("--scheduler", "docker")
    assert code == 1
    assert output.startswith("problem  The Docker engine cannot be reached")


def findings(driver="580.65", error=None, capability=(9, 0), kernel=None):
    gpus = [] if error else [{"name": "Some GPU", "capability": capability, "error": kernel}]
    facts = {"cuda": "13.0", "architectures": ["sm_75", "sm_86", "sm_90"], "gpus": gpus, "error": error}
    return [f"{one.level}: {one.text} {one.remedy}" for one in gpu_checkup.judge(facts, driver, "problem")]


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({}, r"ok: GPU 0 \(Some GPU, compute capability 9.0\) ran a kernel with CUDA 13.0 and driver 580.65"),
        ({"driver": "535.1"}, "ok: "),  # As with NVIDIA's compatibility package.
        ({"driver": "535.1", "error": "too old"}, "problem: .*needs driver 580.*is 535.1.*CUDA 12 build"),
        ({"capability": (7, 0), "kernel": "no kernel image"}, "problem: .*7.0.*sm_75.*CUDA 12 build"),
        ({"capability": (12, 0), "kernel": "no kernel image"}, "problem: .*a newer build"),
        ({"capability": (8, 9), "kernel": "ECC error"}, "problem: .*could not run a kernel: ECC error"),
    ],
)
def test_driver_architecture_and_wheel_explain_a_kernel_that_fails(machine, expected):
    (finding,) = findings(**machine)
    assert re.match(expected, finding)


def test_a_gpu_that_torch_cannot_open_is_a_problem_and_so_is_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-absent")
    monkeypatch.setattr("launcher.commands.doctor.torch_version", lambda: "2.13.0")
    code, output = doctor()
    assert code == 1 and "problem  torch cannot use the GPUs: " in output
    assert run_kernel(torch.device("cpu")) is None


@pytest.mark.parametrize(("nodes", "warned"), [(1, False), (2, True)])
def test_a_run_on_several_gpu_nodes_is_warned_of_tcp(tmp_path, monkeypatch, nodes, warned):
    monkeypatch.setenv("NCCL_NET", "Socket")
    _, output = doctor(spec_file(tmp_path), "--set", f"resources={{nodes: {nodes}, gpus: 1}}")
    assert ("NCCL would fall back to TCP" in output) == warned
