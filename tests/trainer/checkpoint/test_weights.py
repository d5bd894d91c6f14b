"""`train.init_from`."""

import pytest
import safetensors.torch
import torch
from torch.optim.swa_utils import AveragedModel

from tests.support.runs import assert_same_bits
from tests.support.tasks.probe import Probe
from tests.support.tasks.small import Tokens, tied_model
from trainer.checkpoint.weights import read_weights, start_from
from trainer.config.model import S3
from trainer.errors import ConfigError
from trainer.storage import open_storage


def without_the_tied_copy(weights, path):
    safetensors.torch.save_file({name: value for name, value in weights.items() if name != "2.weight"}, path)


def as_lightning_does(weights, path):
    named = {f"net.{name}": value for name, value in weights.items()} | {"criterion.weight": torch.ones(2)}
    torch.save({"state_dict": named, "epoch": 3, "hyper_parameters": {"lr": 0.1}}, path)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("w.safetensors", without_the_tied_copy),
        ("w.pt", torch.save),
        ("w.pth.tar", torch.save),
        ("weights", torch.save),
        ("w.pth", lambda weights, path: torch.save({"params": weights}, path)),
        ("w.pth", lambda weights, path: torch.save({"params": {}, "params_ema": weights}, path)),
        ("last.ckpt", as_lightning_does),
        ("w.pt", lambda weights, path: torch.save({f"_orig_mod.{k}": v for k, v in weights.items()}, path)),
        ("w.PTH", lambda weights, path: torch.save({"model": weights, "epoch": 3}, path)),
        ("w.pt", lambda weights, path: torch.save({f"module.{k}": v for k, v in weights.items()}, path)),
    ],
)
def test_weights_load_from_files_as_people_save_them(tmp_path, name, save, compiled):
    weights = {key: value + 1 for key, value in tied_model().state_dict().items()}
    save(weights, tmp_path / name)
    model = tied_model()
    start_from(torch.compile(model, backend="eager") if compiled else model, str(tmp_path / name), S3())
    assert_same_bits(dict(model.state_dict()), weights)


def test_a_file_with_two_copies_of_the_model_is_refused(tmp_path):
    weights = tied_model().state_dict()
    torch.save(
        {f"{copy}.{name}": weights[name] for copy in ("net", "ema") for name in weights}, tmp_path / "w.pt"
    )
    with pytest.raises(ConfigError, match=r"more than once: under net\. and ema\."):
        start_from(tied_model(), str(tmp_path / "w.pt"), S3())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_is_never_run_and_a_misfit_is_named(tmp_path):
    torch.save({"weight": Trap(tmp_path / "ran")}, tmp_path / "trap.pt")
    with pytest.raises(ConfigError, match="holds more than tensors"):
        start_from(tied_model(), str(tmp_path / "trap.pt"), S3())
    assert not (tmp_path / "ran").exists()

    torch.save({"other": torch.ones(1)}, tmp_path / "other.pt")
    with pytest.raises(ConfigError, match=r"(?s)does not fit the model.*0\.weight"):
        start_from(tied_model(), str(tmp_path / "other.pt"), S3())


def test_another_run_gives_the_start_and_is_ignored_once_there_is_a_checkpoint(make_run):
    origin = make_run(steps=8)
    origin.fit()
    run = make_run(steps=2, train={"init_from": origin.folder.url, "seed": 5, "optimizer": {"lr": 0}})
    run.fit()
    weights = origin.state()["model"]["embed.weight"]
    assert_same_bits(run.state()["model"]["embed.weight"], weights)

    origin.change(train={"duration": "12 steps"})
    origin.fit()
    run.change(train={"duration": "4 steps"})
    run.fit()
    assert_same_bits(run.state()["model"]["embed.weight"], weights)


def test_a_copy_of_the_model_starts_from_the_same_weights_or_is_named(make_run, tmp_path):
    task, run = (
        Tokens(),
        make_run(steps=2, train={"init_from": str(tmp_path / "w.pt"), "ema": 0.9, "optimizer": {"lr": 0}}),
    )
    task.average, loose = AveragedModel(task.model), task.model[0].weight.detach().clone()
    task.state_dict = lambda: {"loose": loose}
    torch.save(
        weights := {key: value + 1 for key, value in tied_model().state_dict().items()}, tmp_path / "w.pt"
    )
    run.fit_task(task)

    assert_same_bits(dict(task.average.module.state_dict()), weights)
    assert_same_bits(read_weights(run.folder.url, S3(), "key"), weights)
    assert [event["message"].split()[1] for event in run.events("task")] == ["task/loose"]


def test_a_hugging_face_folder_may_have_obsolete_buffers_but_no_other_weights(tmp_path):
    model, weights = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2).state_dict()
    safetensors.torch.save_file(weights | {"rotary.inv_freq": torch.ones(1)}, tmp_path / "model.safetensors")
    start_from(model, str(tmp_path), S3())
    assert_same_bits(model.state_dict(), weights)
    safetensors.torch.save_file(weights | {"third.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=r"third\.weight"):
        start_from(model, str(tmp_path), S3())


def test_a_run_gives_its_checkpoint_even_if_an_export_lies_in_its_folder(make_run):
    (run := make_run(steps=2)).fit()
    safetensors.torch.save_file({"stale": torch.ones(1)}, f"{run.folder.url}/model.safetensors")
    start_from(model := Probe().model, run.folder.url, S3())
    assert_same_bits(dict(model.state_dict()), run.state()["model"])


def test_a_hugging_face_folder_in_a_bucket_is_read_by_range(moto_bucket):
    model, weights = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2).state_dict()
    open_storage(folder := f"{moto_bucket.url}/model").write(
        "model.safetensors", safetensors.torch.save(weights)
    )
    start_from(model, folder, S3())
    assert_same_bits(model.state_dict(), weights)
