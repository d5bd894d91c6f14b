import os
import socket

import pytest
import yaml

from launcher.runs import submitting
from launcher.runs.status import run_status
from launcher.schedulers import find_scheduler
from launcher.schedulers.kubernetes.api import Api, has_context
from tests.support.launches import launch_in
from trainer.errors import ConfigError
from trainer.run import admission
from trainer.run.folder import RunFolder
from trainer.storage import open_storage


@pytest.fixture
def kubeconfig(tmp_path, monkeypatch):
    """Two contexts of a server that refuses connections."""
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", str(path := tmp_path / "kubeconfig"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{deaf.getsockname()[1]}"}}],
            "users": [{"name": "u", "user": {"token": "hidden-token"}}],
            "contexts": [
                {"name": "plain", "context": {"cluster": "c", "user": "u"}},
                {"name": "team", "context": {"cluster": "c", "user": "u", "namespace": "ml"}},
            ],
            "current-context": "plain",
        }
        path.write_text(yaml.safe_dump(config))
        yield path


def test_the_namespace_is_the_specs_else_the_contexts(kubeconfig):
    choices = [(None, None), ("team", None), ("team", "own")]
    assert [Api(*choice).namespace for choice in choices] == ["default", "ml", "own"]


def test_the_first_of_several_kubeconfigs_picks_the_context_as_it_does_for_kubectl(kubeconfig, monkeypatch):
    blank, chosen = kubeconfig.with_name("blank"), kubeconfig.with_name("chosen")
    blank.write_text('current-context: ""')
    chosen.write_text("current-context: team")
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, [blank, chosen, kubeconfig])))
    assert Api(None, None).context == "team"


def test_a_runs_context_is_found_again_though_none_is_current(kubeconfig):
    kubeconfig.write_text(kubeconfig.read_text().replace("current-context: plain", ""))
    assert (has_context("team"), has_context("absent")) == (True, False)
    kubeconfig.unlink()
    assert not has_context("team")


def test_a_run_on_a_cluster_that_does_not_answer_stays_live_until_it_is_cancelled(kubeconfig, tmp_path):
    spec = launch_in(tmp_path, recovery={"grace_period": 0.1}).spec
    run = RunFolder(open_storage(spec.run_url))
    submission = run.add_submission(admission.next_record(None, spec, "kubernetes", tmp_path))
    submission.set_handle(
        {"context": "team", "server": Api(None, None).server, "namespace": "ml", "job": "run"}
    )
    status = run_status(submission)
    assert status.is_live
    assert "cannot be reached" in status.reason
    submitting.cancel(submission, find_scheduler("kubernetes"))
    assert run_status(submission).state == "cancelled"


def test_a_wrong_context_or_kubeconfig_is_explained_without_quoting_the_file(kubeconfig):
    with pytest.raises(ConfigError, match="absent"):
        Api("absent", None)
    kubeconfig.write_text("token: hidden-token: [")
    with pytest.raises(ConfigError, match="not valid YAML") as caught:
        Api(None, None)
    assert "hidden-token" not in str(caught.value)
    kubeconfig.unlink()
    with pytest.raises(ConfigError, match="does not exist"):
        Api(None, None)
