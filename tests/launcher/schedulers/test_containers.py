import re

import pytest

from launcher.schedulers.containers import is_loopback, job_name, node_variables, own_credentials
from tests.support.launches import forget_aws_settings, launch_in


@pytest.fixture(autouse=True)
def _no_aws_settings(monkeypatch):
    forget_aws_settings(monkeypatch)


def test_names_are_valid_host_names_and_never_collide(tmp_path):
    alike = ["a.b", "a_b", "A-b", "a-b", "a-b_", "7", "x" * 99 + "1", "x" * 99 + "2", "x" * 35 + "_y"]
    names = [job_name(launch_in(tmp_path, 1000, name=name)) for name in alike]
    names += [
        job_name(launch_in(tmp_path, 1000, name="7", storage="other")),
        job_name(launch_in(tmp_path, name="7")),
    ]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}", f"{name}-99999") for name in names)


def test_a_profile_reaches_a_container_as_its_settings_and_keys(tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        "[profile lab]\nregion = eu-west-3\nendpoint_url = http://store.example:9000\n"
        "aws_access_key_id = id\naws_secret_access_key = key\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    spec = launch_in(tmp_path, storage="s3://runs", s3={"profile": "lab"}, env={"HF_TOKEN": "t"}).spec
    plain, secret = node_variables(spec)
    assert plain == {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "eu-west-3",
        "AWS_ENDPOINT_URL": "http://store.example:9000",
    }
    assert secret == {"HF_TOKEN": "t"}
    assert own_credentials(spec) == {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key"}


def test_a_run_that_needs_no_bucket_is_given_no_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "key")
    assert own_credentials(launch_in(tmp_path).spec) == {}


def test_every_spelling_of_this_machine_is_recognised():
    assert all(is_loopback(f"http://{host}:9000") for host in ("localhost", "127.0.0.2", "[::1]", "0.0.0.0"))
    assert not any(map(is_loopback, [None, "http://dev-store:9000", "https://localhost.example"]))
