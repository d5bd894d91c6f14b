import socket

import pytest
import yaml

from launcher.schedulers.kubernetes.api import Api
from trainer.errors import ConfigError, FatalError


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


def test_an_unreachable_server_is_not_taken_for_a_missing_job(kubeconfig):
    with pytest.raises(FatalError, match="cannot be reached"):
        Api(None, None).get("jobs", "run")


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
