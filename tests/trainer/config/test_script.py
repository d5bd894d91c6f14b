import pytest
from jsonschema import Draft7Validator

from launcher.spec.model import Spec, load_spec
from launcher.spec.schema import json_schema
from tests.support.spec_files import spec_file
from trainer.errors import ConfigError


def load(folder, lines):
    (folder / "train.py").touch()
    return load_spec(spec_file(folder, f"name: run\n{lines}\n"))


@pytest.mark.parametrize("script", ["train.py --lr 1e-4 'a b' no", "[train.py, --lr, 1e-4, a b, no]"])
def test_arguments_stay_as_typed_and_no_trainer_key_is_stored(tmp_path, script):
    spec = load(tmp_path, f"script: {script}")
    assert spec.script == (str(tmp_path / "train.py"), "--lr", "1e-4", "a b", "no")
    assert not spec.stored().keys() & {"task", "train"}
    assert Spec.model_validate(spec.stored()) == spec


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("script: trian.py", ":2: script: there is no file .*did you mean 'train.py'"),
        ("script: python train.py", "without `python` or `torchrun`"),
        ("script: ''", "must be a .py file"),
        ("script: {a: 1}", "must be a list"),
        ('script: train.py "a', "unclosed quote"),
        ("script: train.py\ntask: a:B", ":3: task: cannot go with `script`"),
        ("script: [1]\nargs: {a: 1}", "args: cannot go with `script`"),
        ("script: train.py --hf-token hunter2hunter2", "seems to hold a secret"),
        ("script: train.py password=hunter2hunter2", "seems to hold a secret"),
        ("script: train.py\nsetup: pip install -i https://me:hunter2@host/ a", "holds a password"),
    ],
)
def test_mistakes_are_named_without_showing_a_secret(tmp_path, lines, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        load(tmp_path, lines)
    assert "hunter2" not in str(caught.value)


def test_editors_want_a_task_or_a_script():
    editor = Draft7Validator(json_schema(Spec))
    assert editor.is_valid({"name": "run", "script": "train.py --lr 1", "setup": "pip install a"})
    assert not editor.is_valid({"name": "run"})
