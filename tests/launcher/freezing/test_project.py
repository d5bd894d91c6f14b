"""A spec in `configs/`, beside the project's own package."""

import io
import json
import sys
import tarfile

import pytest

from launcher.freezing.freezer import freeze
from launcher.spec.model import load_spec
from tests.support.commands import launcher
from tests.support.spec_files import write
from trainer.process.loading import import_object

TRAIN = "name: run\ntrain: {duration: 1 steps, batch_size: 2}\n"
TASK = """
import torch, trainer
from ..words import WORD
from helpers import OTHER

class Task(trainer.Task):
    def __init__(self):
        print("words:", WORD, OTHER)
        self.model, self.train_data = torch.nn.Linear(1, 1), torch.ones(2, 1)

    def loss(self, batch, source):
        return self.model(batch).sum()
"""
PROJECT = {
    "pyproject.toml": "",
    "helpers.py": "OTHER = 'frozen'",
    "mine/__init__.py": "",
    "mine/words.py": "WORD = 'frozen'",
    "mine/vocabulary.json": "{}",
    "mine/tasks/__init__.py": "",
    "mine/tasks/task.py": TASK,
    "mine/train.py": "from .words import WORD\nfrom helpers import OTHER\nprint('words:', WORD, OTHER)",
    "data/big.bin": "",
    "tests/__init__.py": "",
}
EDIT = "sed -i s/frozen/edited/ {0}/helpers.py {0}/mine/words.py"


def frozen(project, files, *overrides):
    path = (
        write(project, files | {"configs/spec.yaml": f"{TRAIN}task: mine.tasks.task:Task"})
        / "configs/spec.yaml"
    )
    result = freeze(load_spec(path, overrides), path.parent, nodes_see_workdir=False)
    with tarfile.open(fileobj=io.BytesIO(result.archive)) as archive:
        return result, set(archive.getnames())


@pytest.mark.parametrize(
    "entry",
    [
        f"{TRAIN}task: ../mine/tasks/task.py:Task",
        pytest.param(f"{TRAIN}task: mine.tasks.task:Task", marks=pytest.mark.long),
        "name: run\nscript: -m mine.train",
    ],
    ids=["file", "module", "script"],
)
def test_an_edit_to_the_package_does_not_reach_a_run_that_was_submitted(tmp_path, entry):
    """`setup` makes the edit, since it runs after the submit and before any import."""
    write(tmp_path, PROJECT | {"configs/spec.yaml": f"{entry}\nsetup: {json.dumps(EDIT.format(tmp_path))}"})
    assert "words: frozen frozen" in launcher("submit", "configs/spec.yaml", cwd=tmp_path).stdout
    assert "edited" in (tmp_path / "mine/words.py").read_text()


def test_code_is_frozen_and_the_rest_of_the_project_is_not(tmp_path):
    more = {"src/more/__init__.py": "", "loose/deep/tool.py": ""}
    result, names = frozen(tmp_path, PROJECT | more | {"mine/.env": "", "loose/table.csv": ""})
    assert names == PROJECT.keys() - {"pyproject.toml", "data/big.bin", "tests/__init__.py"} | more.keys()
    assert result.code.import_roots == (str(tmp_path),)


def test_a_project_joins_the_path_of_a_task_outside_it_only_if_it_is_on_the_users(tmp_path, monkeypatch):
    files = PROJECT | {"configs/own.py": "class Task: ..."}
    assert frozen(tmp_path, files, "task=own.py:Task")[0].code.import_roots == ()
    monkeypatch.syspath_prepend(tmp_path)
    assert frozen(tmp_path, files, "task=own.py:Task")[0].code.import_roots == (str(tmp_path),)


def test_a_project_that_is_too_big_never_stops_a_submit(tmp_path):
    result, names = frozen(tmp_path, PROJECT | {"mine/weights.bin": bytes(2**20)}, "code.max_size=1Mi")
    assert "mine/words.py" in names and "mine/weights.bin" not in names and result.note is None
    result, names = frozen(tmp_path, PROJECT | {"mine/table.py": bytes(2**20)}, "code.max_size=1Mi")
    assert names == set() and "an edit to them reaches this run" in result.note


@pytest.mark.parametrize(
    ("package", "marked"), [("plain_package", True), ("trainer", True), ("my-project.v2", False)]
)
def test_relative_imports_work_whatever_the_package_is_called(tmp_path, monkeypatch, package, marked):
    monkeypatch.setattr(sys, "path", list(sys.path))
    files = {"task.py": "from .near import WORD", "near.py": f"WORD = {package!r}"}
    write(tmp_path / package, files | ({"__init__.py": ""} if marked else {}))
    assert import_object(f"{tmp_path / package}/task.py:WORD") == package


def test_a_file_without_relative_imports_does_not_run_its_package(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(tmp_path, {"__init__.py": "raise SystemExit", "lonely_task.py": "NAME = __name__"})
    assert import_object(f"{tmp_path}/lonely_task.py:NAME") == "lonely_task"
