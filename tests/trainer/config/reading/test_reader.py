from pathlib import Path

import pytest

from tests.support.spec_files import SMALLEST, refusal, spec_file
from trainer.config import Config
from trainer.config.reading.reader import config_from, read_config
from trainer.errors import ConfigError

VALUES = {"name": "run", "task": "tasks:Demo", "train": {"duration": "10 steps", "batch_size": 8}}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("  sead: 1", "train.sead: unknown key; did you mean 'seed'?"),
        ("  learning_rate: 1", "did you mean 'train.optimizer.lr'?"),
        ("gpus: 1", "did you mean 'resources.gpus'?"),
        ("kubernets: {}", "did you mean 'kubernetes'?"),
        ("resources: {gpus:1}", "with a space after the colon"),
        ("resources: 4", "must be a group of `key: value` pairs"),
        ("  seed: true", "must be a number"),
        ("  seed: 1.5", "must be a whole number"),
        ("  seed:", "has no value"),
        ("  bitwise: maybe", "must be true or false"),
        ("  optimizer: adamm", "did you mean 'adam'?"),
        ("  optimizer: {lr: .nan}", "finite"),
        ("  clip_grad_norm: inf", "finite"),
        ("args: {x: [.inf]}", "args.x.0: must be a finite number"),
        ("  micro_batch_size: 9", "use at most 8"),
        ("  optimizer: {name: sgd, nesterov: true}", "needs momentum"),
        ("  optimizer: {momentum: 0.9}", "adamw has no such option"),
        ("  optimizer: {name: sgd, betas: [0.5, 0.9]}", "sgd has no such option"),
        ("  optimizer: {groups: [{match: a, muon: true}]}", "needs `name: muon`"),
        ("  schedule: {name: cosine, decay: 10%}", "is only for `name: wsd`"),
        ("  ema: 1", "must be less than 1"),
        ("  schedule: {floor: 2}", "must be at most 1"),
        ("  schedule: {warmup: 11 steps}", "warmup: is longer than the whole run (10 steps)"),
        ("  compile: true\n  bitwise: true", "cannot go with `bitwise`"),
        ("  init_from: gone.pt", "there is no file gone.pt"),
        ("resources: {gpus: 2, workers: 3}", "use at most 2"),
        ("validation: {every: 1 epoch, early_stop: {patience: 1}}", "add `best:"),
        ("validation: {best: [{metric: a, mode: max}], early_stop: {patience: 1}}", "add `every:"),
        ("validation: {best: [{metric: a, mode: max}, {metric: a, mode: min}]}", "listed twice"),
        ("validation: {best: [{metric: a}]}", "validation.best.0.mode: is missing"),
        ("metrics: {port: 70000}", "at most 65535"),
        ("storage: gs://bucket", "gs:// is not supported"),
        ("storage: s3://", "needs a bucket's name"),
        ("storage: spec.yaml", "is a file"),
        ("s3: {endpoint: 'localhost:9000'}", "http:// or https://"),
        ("env: {A: [1]}", "env.A: must be text or a number"),
    ],
)
def test_a_mistake_gets_one_line_with_its_place_and_remedy(tmp_path, line, message):
    (problem,) = refusal(tmp_path, SMALLEST + line).splitlines()
    assert problem.startswith("spec.yaml:6: ")
    assert message in problem


@pytest.mark.parametrize("name", ["../up", "a/b", ".hidden", "-rf", "two words", "x" * 101, "''"])
def test_a_name_must_be_safe_as_a_folder(tmp_path, name):
    assert "must be safe as a folder's name" in refusal(tmp_path, overrides=[f"name={name}"])


def test_every_problem_is_listed_at_once_in_the_order_of_the_file(tmp_path):
    text = SMALLEST.replace("tasks:", "gone.py:").replace("duration", "duraton")
    problems = refusal(tmp_path, text + "  micro_batch_size: 9\nname: again", ["train.seed=-1"]).splitlines()
    places = [problem.partition(": ")[0] for problem in problems]
    assert places == ["spec.yaml:2", "spec.yaml:4", "spec.yaml:6", "spec.yaml:7", "--set train.seed=-1"]


def test_paths_are_relative_to_the_spec_and_args_are_left_alone(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "task.py").write_text("from elsewhere import Demo")
    (tmp_path / "start.pt").touch()
    spec_file(folder, SMALLEST.replace("tasks:", "task.py:") + "  init_from: ../start.pt\nargs: {root: data}")
    monkeypatch.chdir(tmp_path)
    config = read_config(Path("project/spec.yaml"))
    assert config.run_url == f"{folder}/runs/run"
    assert config.task == f"{folder}/task.py:Demo"
    assert config.train.init_from == f"{tmp_path}/start.pt"
    assert config.args == {"root": "data"}


@pytest.mark.parametrize(("storage", "url"), [("~/r", "/home/me/r/run"), ("S3://b/p/", "s3://b/p/run")])
def test_storage_may_be_under_home_or_on_s3(tmp_path, monkeypatch, storage, url):
    monkeypatch.setenv("HOME", "/home/me")
    assert read_config(spec_file(tmp_path), [f"storage={storage}"]).run_url == url


def test_launcher_keys_and_empty_sections_change_nothing_for_the_trainer(tmp_path):
    extended = read_config(spec_file(tmp_path, SMALLEST + "image: a\nslurm: {any: 1}\nvalidation:\nargs:\n"))
    assert extended == read_config(spec_file(tmp_path))


def test_python_callers_may_pass_paths_tuples_and_numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = config_from(VALUES | {"storage": Path("out"), "args": {"x": (Path("a"), 1)}, "env": {"N": 1}})
    assert (config.storage, config.args, config.env) == (f"{tmp_path}/out", {"x": ["a", 1]}, {"N": "1"})
    assert Config.model_validate(config.stored()) == config


def test_python_callers_get_the_same_advice():
    with pytest.raises(ConfigError) as caught:
        config_from(VALUES | {"args": {"x": {1}}, "storge": "out"})
    assert str(caught.value).splitlines() == [
        "args.x: a set cannot be stored; pass text, numbers, lists and dicts",
        "storge: unknown key; did you mean 'storage'?",
    ]
