from click.testing import CliRunner

from launcher.cli import launcher
from tests.support.spec_files import spec_file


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
