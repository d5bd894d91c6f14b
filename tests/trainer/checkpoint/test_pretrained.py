import pytest
from torch import nn

from launcher.commands.results import file_at
from trainer import Task
from trainer.checkpoint.pretrained import pretrained_part, save_pretrained
from trainer.errors import ConfigError


@pytest.fixture
def task(tmp_path):
    from transformers import AutoModel

    from tests.support.language_models import write_language_model

    task = Task()
    task.model, task.encoder = (
        nn.Linear(1, 1),
        AutoModel.from_pretrained(write_language_model(tmp_path / "model")),
    )
    return task


def test_a_model_without_save_pretrained_is_refused_with_one_that_has_it(task):
    with pytest.raises(ConfigError, match="--part can name encoder"):
        pretrained_part(task, "model")


def test_nothing_is_written_beside_another_model_or_over_a_file(task, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (other := folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ConfigError, match=r"adapter_config\.json is another model's"):
        save_pretrained(task, task.encoder, folder)
    with pytest.raises(ConfigError, match="Cannot write the folder"):
        save_pretrained(task, task.encoder, other)
    assert list(folder.iterdir()) == [other] and other.read_text() == "{}"


def test_an_output_that_names_a_folder_gets_a_file_inside(tmp_path):
    assert file_at(str(tmp_path), "a") == file_at(f"{tmp_path}/.", "a") == tmp_path / "a"
    assert file_at(f"{tmp_path}/new/", "a") == tmp_path / "new" / "a"
    assert file_at(f"{tmp_path}/new", "a") == tmp_path / "new"
