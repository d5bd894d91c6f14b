import pytest

from tests.support.spec_files import SMALLEST, refusal, spec_file
from trainer.config.reading.reader import read_config


def test_flags_create_sections_reach_into_lists_and_the_last_one_wins(tmp_path):
    flags = ["validation.best.0={metric: a, mode: max}", "validation.best.0.mode=min", "args.x=a: b=c #d"]
    config = read_config(spec_file(tmp_path), flags)
    assert [(best.metric, best.mode) for best in config.validation.best] == [("a", "min")]
    assert config.args == {"x": "a: b=c #d"}


@pytest.mark.parametrize(
    ("in_file", "flag"), [("SGD", "train.optimizer.lr=0.5"), ("{lr: 0.5}", "train.optimizer=sgd")]
)
def test_a_shorthand_and_a_flag_combine(tmp_path, in_file, flag):
    optimizer = read_config(spec_file(tmp_path, f"{SMALLEST}  optimizer: {in_file}"), [flag]).train.optimizer
    assert (optimizer.name, optimizer.lr) == ("sgd", 0.5)


def test_a_flag_can_clear_a_key_and_mend_a_wrong_one(tmp_path):
    path = spec_file(tmp_path, f"{SMALLEST}  clip_grad_norm: 1\n  seed: x")
    train = read_config(path, ["train.clip_grad_norm=null", "train.seed=2"]).train
    assert (train.clip_grad_norm, train.seed) == (None, 2)


@pytest.mark.parametrize(
    ("flag", "start"),
    [
        ("train.batch_size=big", "--set train.batch_size=big: train.batch_size (got 'big'): must be a whole"),
        ("trian.seed=1", "--set trian.seed=...: trian: unknown key; did you mean 'train'?"),
        ("train.seed", "--set train.seed: write key.path=value"),
        ("name.first=a", "--set name.first=...: what comes before 'first' is a single value"),
        ("validation.best.3.mode=max", "--set validation.best.3.mode=max: this is a list"),
        ("args.x=[1", "--set args.x=...: not valid YAML"),
    ],
)
def test_a_wrong_flag_is_blamed_instead_of_the_file(tmp_path, flag, start):
    assert refusal(tmp_path, overrides=[flag]).startswith(start)
