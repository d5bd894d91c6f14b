"""Launches for tests that render a request, and send none."""

import os
from pathlib import Path

import pytest
import yaml

from launcher.schedulers.base import Launch
from launcher.spec.model import load_spec
from tests.support.spec_files import SMALLEST, spec_file


def launch_in(folder: Path, number: int = 1, **keys) -> Launch:
    text = yaml.safe_dump(yaml.safe_load(SMALLEST) | {"image": "train:1"} | keys)
    return Launch(load_spec(spec_file(folder, text)), folder, number)


def forget_aws_settings(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
