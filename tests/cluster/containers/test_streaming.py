import shutil
import sys

import pytest

from launcher.testing.site import Site
from tests.cluster.containers.gated_runs import docker_run, release
from tests.support.corpora import size_of, write_corpus
from tests.support.runs import PROBE

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.long,
    pytest.mark.xdist_group("containers"),
    pytest.mark.timeout(1500),
]

STEPS = 500
UPLOAD = """
import pathlib, sys, trainer.storage
for path in pathlib.Path(sys.argv[1]).iterdir():
    trainer.storage.open_storage(sys.argv[2]).write(path.name, path.read_bytes())
"""
GATED = """
from gated import Gated

class GatedWords(NextWord, Gated):
    after_step = Gated.after_step

    def __init__(self, files, **pace):
        Gated.__init__(self, **pace)
        NextWord.__init__(self, files)
        self.val_data = None
"""


def write_streaming_spec(site, files, pause, **keys):
    args = {"files": files, "steps": STEPS, "pause": pause}
    site.write_spec(steps=STEPS, task="streamed.py:GatedWords", args=args, **keys)
    shutil.copy(PROBE.with_name("gated.py"), site.folder)
    (site.folder / "streamed.py").write_text(PROBE.with_name("streamed.py").read_text() + GATED)


def test_pods_stream_through_a_kill_and_two_resizes_and_end_as_one_worker_on_local_files(
    testbed, namespace, tmp_path, request
):
    local, site = Site("local", tmp_path / "local"), namespace.site(tmp_path / "code")
    request.addfinalizer(lambda: namespace.kubectl("delete", "jobs", "--all", "--cascade=foreground"))
    corpus = write_corpus(tmp_path / "corpus", [1400] * 8, "jsonl.zst", words=450)
    keys = {"streaming": {"cache_size": size_of(corpus) // 10}, "recovery": {"heartbeat_timeout": 30}}
    write_streaming_spec(site, "s3://runs/corpus/*.jsonl.zst", 0.2, nodes="2-3", **keys)
    site.run(sys.executable, "-c", UPLOAD, corpus, "s3://runs/corpus")
    site.submit()
    status = site.wait_for_training(workers=3)

    for workers, disturb in [
        (
            3,
            lambda: namespace.kubectl(
                "delete", "pod", namespace.running_pod(1), "--force", "--grace-period=0"
            ),
        ),
        (2, lambda: site.launcher("scale", site.spec, 2)),
        (3, lambda: site.launcher("scale", site.spec, 3)),
    ]:
        disturb()
        before = status["generation"]
        status = site.wait_until(lambda s: s["generation"] > before and s["world_size"] == workers)  # noqa: B023
        status = site.wait_for_training(workers, beyond=status["step"])
    release(site)
    site.wait_until(lambda status: status["state"] == "succeeded")

    write_streaming_spec(local, "/corpus", 0)
    container = docker_run(testbed, local.folder, "--volume", f"{corpus}:/corpus:ro")
    request.addfinalizer(lambda: testbed.docker("rm", "--force", container))
    assert testbed.docker("wait", container).strip() == "0"
    assert site.weights() == local.weights()
