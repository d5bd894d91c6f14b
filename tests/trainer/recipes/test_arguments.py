import subprocess
import sys

import pytest

from tests.support.recipe_files import batch_of, write_photos
from trainer.errors import ConfigError
from trainer.recipes.super_resolution import SuperResolution

OWN = """
from torch import nn

def network(scale, kernel):
    return nn.Sequential(nn.Conv2d(3, 3 * scale**2, kernel, padding=1), nn.PixelShuffle(scale))

def power(prediction, truth, exponent):
    return (prediction - truth).abs().pow(exponent).mean()

def parts(prediction, truth):
    return {"l1": power(prediction, truth, 1), "l2": power(prediction, truth, 2)}
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own.py").write_text(OWN)
    write_photos(tmp_path / "photos")
    return lambda **options: SuperResolution("photos", **{"crop_size": 12, "width": 4, "depth": 1, **options})


def test_a_users_model_gets_its_arguments_and_the_facts_that_it_names(build):
    task = build(scale=3, model="own.py:network", model_args={"kernel": 3})
    assert task.model[0].weight.shape == (27, 3, 3, 3)
    assert task.loss(batch_of(task.train_data), "default")["loss"].requires_grad


def test_a_users_loss_may_be_a_function_a_class_or_several_terms(build):
    batch = batch_of(build().train_data)
    terms = build(loss="own.py:parts").loss(batch, "default")
    assert terms["loss"] == terms["l1"] + terms["l2"]
    for options in ({"loss": "torch.nn:MSELoss"}, {"loss": "own.py:power", "loss_args": {"exponent": 2}}):
        assert build(**options).loss(batch, "default")["loss"].item() == pytest.approx(terms["l2"].item())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 0}, r"args\.scale: .*greater than 0"),
        ({"val": 1.5}, r"^args\.val: Input should be less than 1$"),
        ({"loss": "l3"}, "not l1, charbonnier or a path"),
        ({"loss_args": {"epsilon": 1}}, r"args\.loss_args do not fit l1"),
        ({"model": "own.py:network"}, r"args\.model_args do not fit network: .*kernel"),
        ({"model": "torch.nn:Identity"}, r"must return a tensor of the shape \(3, 3, 12, 12\)"),
    ],
)
def test_a_wrong_argument_is_named(build, options, message):
    with pytest.raises(ConfigError, match=message):
        task = build(**options)
        task.loss(batch_of(task.train_data), "default")


def test_without_the_extra_metrics_work_and_a_recipe_says_what_to_install():
    script = """
import sys
sys.modules["PIL"] = sys.modules["scipy"] = None
from trainer.recipes.metrics import exact_match
print(exact_match(["a cat"], ["cat"]))
import trainer.recipes.segmentation
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "1.0\n"
    assert result.stderr.endswith("needs the module PIL. In a checkout: pip install '.[recipes]'\n")
