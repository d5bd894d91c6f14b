import json

import pytest

from launcher.spec.model import load_spec
from launcher.spec.starter import write_starter
from trainer.errors import ConfigError


def test_the_starter_is_a_valid_spec_with_its_task_and_an_offline_schema(tmp_path):
    folder = tmp_path / "new" / "project"
    assert sorted(write_starter(folder)) == sorted(folder.iterdir())
    spec = load_spec(folder / "spec.yaml")
    assert (spec.task, spec.resources.workers) == (f"{folder}/task.py:Spirals", 2)
    schema = (folder / "spec.yaml").read_text().splitlines()[0].partition("$schema=")[2]
    assert "train" in json.loads((folder / schema).read_text())["properties"]


@pytest.mark.parametrize("name", ["task.py", "spec.yaml"])
def test_an_existing_file_stops_everything(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ConfigError, match=f"will not overwrite .*{name}"):
        write_starter(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_an_existing_schema_is_left_alone(tmp_path):
    (tmp_path / "spec.schema.json").write_text("mine")
    assert [path.name for path in write_starter(tmp_path)] == ["task.py", "spec.yaml"]
    assert (tmp_path / "spec.schema.json").read_text() == "mine"


def test_a_file_in_the_folders_place_is_explained(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(ConfigError, match="cannot write to"):
        write_starter(tmp_path / "taken")
