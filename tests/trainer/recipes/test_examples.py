"""The example specs, shortened, through the real trainer and the real commands."""

import json
import re

import pytest
import yaml
from PIL import Image

from launcher.spec.model import load_spec
from tests.support.recipe_files import EXAMPLES, TINY, tiny_args
from tests.support.runs import assert_same_bits, merged
from trainer.config.reading.reader import read_config
from trainer.config.tasks import RECIPES
from trainer.standalone.fitting import run_standalone


@pytest.fixture
def example(make_run):
    def example(name, **changes):
        run = make_run()
        spec = yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())
        run.spec = merged(spec, {"storage": run.spec["storage"], "train": {"threads": 1}})
        run.change(**changes)
        return run

    return example


def train_here(run):
    outcome = run_standalone(read_config(run.path))
    assert outcome.state == "succeeded"
    return outcome.progress


def short(steps, **settings):
    return {"duration": f"{steps} steps", "schedule": {"warmup": f"{max(1, steps // 10)} steps"}, **settings}


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_has_a_valid_spec_for_a_gpu_cluster(name):
    spec = load_spec(EXAMPLES / f"{name}-cluster.yaml")
    assert (spec.task, spec.resources.gpus > 0) == (name, True)


@pytest.mark.parametrize("name", TINY)
def test_each_image_recipe_trains_and_saves_pictures_with_a_gpus_settings(example, name):
    train = short(4, precision="bf16", channels_last=True, batch_size=4, micro_batch_size=2)
    run = example(name, args=TINY[name], train=train, validation={"max_samples": 1})
    assert None not in train_here(run).validation.values()
    pictures = list(run.root.glob("runs/*/previews/**/*.png"))
    assert len(pictures) == (3 if name == "multitask" else 1)
    assert all(len(Image.open(picture).getcolors(2**24)) > 10 for picture in pictures)


def test_the_language_model_saves_what_it_generates_with_a_gpus_settings(example, tmp_path):
    args = tiny_args("language-model", tmp_path) | {"prompts": ["A class is"]}
    run = example(
        "language-model", args=args, train=short(2, precision="bf16"), validation={"at_start": False}
    )
    assert train_here(run).validation["perplexity"] > 1
    (preview,) = run.root.glob("runs/*/previews/**/*samples.txt")
    assert re.fullmatch(r"A class is\n-+ generated:\n.+", preview.read_text(), re.DOTALL)


@pytest.mark.long
@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_passes_the_drill_bit_for_bit(example, tmp_path, name):
    run = example(name, args=tiny_args(name, tmp_path), validation={"max_samples": 4})
    faults = ("--nodes", 2, "--faults", 2, "--kind", "kill-worker", "--kind", "resize")
    findings = json.loads(run.launcher("drill", *faults, "--json").stdout)
    assert (findings["passed"], findings["identical"], len(findings["blows"])) == (True, True, 2)


@pytest.mark.long
def test_super_resolution_beats_bicubic(example):
    scores = train_here(example("super-resolution", train=short(100))).validation
    assert scores["psnr"] > scores["bicubic_psnr"] + 0.3
    assert scores["ssim"] > scores["bicubic_ssim"]


@pytest.mark.long
def test_the_autoencoder_beats_the_mean_patch_and_logs_each_falling_term(example):
    run = example("masked-autoencoder", train=short(200))
    scores = train_here(run).validation
    assert scores["mse"] < 0.7 * scores["mean_patch_mse"]
    first, *_, last = (row["terms"] for row in run.history())
    assert all(last[term] < first[term] for term in ("mse", "ssim_loss", "gradient"))


@pytest.mark.long
def test_segmentation_stops_early_at_the_same_step_with_and_without_a_resume(example):
    # A constant rate, so that a shorter duration is the same run, interrupted.
    train = {"schedule": {"name": "constant"}, "optimizer": {"lr": 0.1}}
    validation = {"every": "1 epoch", "early_stop": {"patience": 3, "min_duration": "12 epochs"}}
    calm, resumed = (
        example(
            "segmentation", args={"width": 4, "depth": 2, "hd95": False}, train=train, validation=validation
        )
        for _ in range(2)
    )
    stopped = train_here(calm)
    assert stopped.stopped_early
    assert stopped.best["dice"].value > 0.85 > 4 * stopped.validation["best_constant_dice"]

    # Interrupted with only one validation of its patience left.
    resumed.change(train={"duration": f"{calm.history('validation')[-2]['step']} steps"})
    assert not train_here(resumed).stopped_early
    resumed.change(train=calm.spec["train"])
    assert train_here(resumed).step == stopped.step
    assert_same_bits(resumed.state(), calm.state())


@pytest.mark.long
def test_multitask_keeps_a_best_for_each_set_and_evaluate_reproduces_it(example):
    train = {"duration": "500 steps", "schedule": {"floor": 0.8}}
    run = example("multitask", train=train, validation={"every": "160 steps"}, checkpoint={"keep": 1})
    run.submit()
    bests = run.status().best
    # Above the scores of the blind baseline after its full training.
    floors = {"captions/cider": 1.2, "questions/exact_match": 0.25, "search/mean_recall": 0.15}
    assert set(bests) == set(floors)
    for score, best in bests.items():
        evaluated = json.loads(run.launcher("evaluate", "--checkpoint", f"best:{score}", "--json").stdout)
        assert (evaluated["step"], evaluated["validation"][score]) == (best.step, best.value)
        assert best.value > floors[score]


@pytest.mark.long
@pytest.mark.parametrize("name", ["language-model", "language-model-chat"])
def test_a_pretrained_language_model_learns_and_is_exported(example, name):
    from transformers import pipeline

    run = example(name, train=short(4))
    run.submit()
    before, after = (row["scores"]["perplexity"] for row in run.history("validation"))
    assert after < before < 500
    run.launcher("export", "--format", "huggingface", "-o", run.root / "model")
    assert pipeline("text-generation", str(run.root / "model"))("A class", max_new_tokens=2)
