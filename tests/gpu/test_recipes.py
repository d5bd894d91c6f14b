"""Every recipe in every mode, with validation and a resume."""

import functools
import itertools

import pytest
import torch
import yaml

from tests.gpu.device import ON_GPU, RESOURCES, assert_is_the_device
from tests.support.groups import fit_on
from tests.support.recipe_files import EXAMPLES, stripes, tiny_args, write_labelled
from tests.support.runs import assert_same_bits, merged
from trainer.config.tasks import RECIPES
from trainer.process.loading import import_object

MODES = {
    "compile": {"compile": True},
    "bf16": {"precision": "bf16", "cudnn_benchmark": True},
    "fp16": {"precision": "fp16"},
    "bitwise": {"bitwise": True},
}
IN_CI = set(zip(RECIPES, itertools.cycle(MODES)))
"""Each recipe and each mode once."""
STEPS = 12 if ON_GPU else 4
# On CPUs the graphs are traced but not built, which takes g++ minutes.
PREPARE = None if ON_GPU else functools.partial(torch.compiler.set_stance, force_backend="eager")


@pytest.fixture
def train(make_run, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp().parent / "cache"))
    monkeypatch.setattr("tests.support.groups.PATIENCE", 420)  # For a compiler with a cold cache.
    # The example's brain scans would need nilearn.
    masks = str(
        write_labelled(tmp_path / "masks", *(stripes([0, 1, 2][: 2 + n % 2], 32, 32) for n in range(8)))
    )

    def train(name, mode, *durations):
        run = make_run()
        settings = {
            "batch_size": 4,
            "micro_batch_size": 2,
            "channels_last": True,
            "threads": 1,
            **MODES[mode],
        }
        changes = {
            "storage": run.spec["storage"],
            "resources": RESOURCES,
            "args": tiny_args(name, tmp_path)
            | ({"train": masks, "val": masks} if name == "segmentation" else {}),
            "train": settings | {"schedule": {"name": "constant", "warmup": None}},
            "validation": {"every": f"{STEPS // 2} steps", "max_samples": 2, "early_stop": None},
        }
        run.spec, states = merged(yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text()), changes), []
        for steps in durations:
            run.change(train={"duration": f"{steps} steps"})
            assert fit_on(1, import_object(RECIPES[name]), run.spec, PREPARE) == [0]
            states.append(run.state())
        return run, states

    return train


def distance(first, second):
    return (
        sum((first["model"][key] - value).double().square().sum() for key, value in second["model"].items())
        ** 0.5
    )


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, marks=[] if (name, mode) in IN_CI else [pytest.mark.long])
        for mode in MODES
        for name in RECIPES
    ],
)
def test_a_recipe_trains_validates_and_resumes(train, name, mode):
    _, (whole,) = train(name, mode, STEPS)
    run, (halfway, resumed) = train(name, mode, STEPS // 2, STEPS)

    status = run.status()
    assert_is_the_device(status.device)
    assert status.precision == MODES[mode].get("precision", status.precision)
    assert [event["step"] for event in run.events("restored")] == [STEPS // 2]
    assert status.validation and None not in status.validation.values()
    assert list(run.root.glob("runs/*/previews/**/*.*")) and not run.events("no-mfu")
    if mode == "bitwise":
        for part in ("model", "optimizer"):
            assert_same_bits(resumed[part], whole[part])
    # Some GPU kernels add in a varying order, so the runs need only be much closer than training took them.
    assert distance(resumed, whole) < 0.25 * distance(halfway, whole)
