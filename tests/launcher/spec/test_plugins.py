"""A scheduler from another package, registered as pip would."""

import subprocess

import pytest

from launcher.spec.model import load_spec
from tests.support.runs import LAUNCHER
from tests.support.spec_files import SMALLEST, spec_file
from trainer.config.reading.reader import read_config
from trainer.errors import ConfigError

PLUGIN = """
from launcher.schedulers.local.scheduler import LocalScheduler
from trainer.config.section import Section

class PbsSettings(Section):
    queue: str = "main"
    priority: int = 0

class Pbs(LocalScheduler):
    section = PbsSettings

    def render(self, launch):
        return f"qsub -q {launch.spec.section(PbsSettings).queue}"
"""


@pytest.fixture(autouse=True)
def _installed(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("site-packages")
    (folder / "pbs_plugin.py").write_text(PLUGIN)
    (about := folder / "pbs_plugin-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: pbs-plugin\nVersion: 1\n")
    points = "[elastic_launcher.schedulers]\npbs = pbs_plugin:Pbs\nbroken = no_such_module:Broken\n"
    (about / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder))


@pytest.mark.parametrize(
    ("lines", "options", "queue"),
    [
        ("", [], "main"),
        ("pbs:", [], "main"),
        ("pbs: {queue: 1.10}", [], "1.10"),
        ("", ["--set", "pbs.queue=007"], "007"),
    ],
)
def test_a_plugin_gets_its_section_from_the_file_a_flag_or_its_defaults(tmp_path, lines, options, queue):
    command = [LAUNCHER, "submit", spec_file(tmp_path, SMALLEST + lines), "-s", "pbs", "--dry-run", *options]
    assert subprocess.check_output(command, text=True).strip() == f"qsub -q {queue}"


def test_its_keys_are_checked_and_stored_and_the_trainer_passes_over_them(tmp_path):
    with pytest.raises(ConfigError, match=r"spec.yaml:6: pbs.qeue: unknown key; did you mean 'queue'"):
        load_spec(spec_file(tmp_path, SMALLEST + "pbs: {qeue: a}"))
    path = spec_file(tmp_path, SMALLEST + "pbs: {priority: 2}")
    assert load_spec(path).stored()["pbs"] == {"queue": "main", "priority": 2}
    assert read_config(path) == load_spec(path).config()
