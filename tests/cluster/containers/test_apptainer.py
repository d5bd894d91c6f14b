"""The project's image under Apptainer on SLURM. It is here because the Docker testbed builds that image."""

import shutil

import pytest

from launcher.testing.site import GREETING, undisturbed_weights
from tests.cluster.containers.testbed import output_of
from tests.cluster.testbeds import PATH, slurm_cluster
from tests.support.runs import wait_until

pytestmark = [pytest.mark.long, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def apptainer(tmp_path_factory):
    """As an ordinary user has it. The testbed's jobs are root's, for whom it mounts images in another way."""
    real = shutil.which("apptainer")
    assert real, "Run .ci/install first."
    wrapper = tmp_path_factory.mktemp("bin") / "apptainer"
    wrapper.write_text(f'#!/bin/sh\nexec unshare --map-user=1000 --map-group=1000 "{real}" "$@"\n')
    wrapper.chmod(0o755)
    return wrapper


@pytest.fixture(scope="module")
def image(testbed, apptainer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    testbed.docker("save", "--output", archive := folder / "image.tar", testbed.image)
    # Compressing torch would take minutes.
    build = ["build", "--disable-cache", "--mksquashfs-args=-noI -noD -noF -noX"]
    output_of(
        ["unshare", "--net", apptainer, *build, sif := folder / "image.sif", f"docker-archive:{archive}"]
    )
    yield sif
    shutil.rmtree(folder)


@pytest.fixture
def slurm():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture
def site(slurm, apptainer, image, tmp_path):
    site = slurm.site(tmp_path / "it's 100%j mine")
    # Sites with small home folders turn the cache off.
    site.environment |= {"PATH": f"{apptainer.parent}:{PATH}", "APPTAINER_DISABLE_CACHE": "1"}
    site.settings = {"image": str(image), "slurm": {"container": "apptainer"}}
    yield site
    site.close()
    for log in sorted(site.folder.glob("runs/*/slurm/*.log")):
        print(f"==> {log.name}\n{log.read_text()}")


def test_a_run_in_an_image_saves_on_a_warning_and_on_scancel(slurm, site, image, tmp_path):
    site.write_spec(setup=["python -I -c 'import launcher; print(launcher.__file__)'"])
    site.submit()
    first = site.wait_for_training(workers=1)
    assert image.exists()

    slurm.run("scancel", "--batch", "--signal=USR1", *slurm.jobs())
    resumed = site.wait_until(lambda s: s["generation"] > first["generation"])
    site.wait_for_training(workers=1, beyond=resumed["step"])

    slurm.run("scancel", *slurm.jobs())
    wait_until(lambda: not slurm.jobs("RUNNING,PENDING,COMPLETING"), "the queue to empty")
    final = site.status()
    assert (final["state"], final["ledger"]["steps_redone"]) == ("cancelled", 0)
    assert final["checkpoint_step"] == final["step"] > resumed["step"]
    logs = site.logs()
    assert "/opt/venv/lib/" in logs
    assert f"greeting <{GREETING}>" in logs
    assert "Resuming from the checkpoint" in logs
    assert site.weights() == undisturbed_weights(tmp_path / "undisturbed", final["step"])
