"""Bases and variables."""

import json

import pytest
import yaml

from launcher.freezing.freezer import freeze
from launcher.freezing.selection import may_hold_secrets
from launcher.schedulers.containers import node_variables
from launcher.spec.model import load_spec, locate_run
from tests.support.commands import invoke
from tests.support.spec_files import SMALLEST, refusal, spec_file, write
from trainer.config.credentials import secret_masker
from trainer.config.reading.reader import config_from
from trainer.errors import ConfigError

BASE = """\
task: task.py:Demo
storage: out
args: {sizes: [1, 2], nested: {a: 1, b: 2}}
train:
  duration: 10 steps
  batch_size: 8
  optimizer: sgd
validation: {every: 5 steps}
docker: {mounts: [data, {source: more, path: /more}]}
slurm: {log_dir: logs}
"""
TASK = "class Demo:\n    def __init__(self, **arguments): ...\n"


def test_mappings_merge_the_rest_replaces_and_paths_follow_their_file(tmp_path):
    own = "extends: [../../base.yaml, ../middle.yaml]\nname: run\nargs: {sizes: [3], nested: {b: 4}}\n"
    own += "train: {optimizer: {lr: 0.5}, init_from: w.pt}\nvalidation: null\n"
    files = {"base.yaml": BASE, "task.py": TASK, "a/middle.yaml": "train: {batch_size: 16}", "a/b/w.pt": ""}
    write(tmp_path, files | {"a/b/spec.yaml": own})
    spec = load_spec(tmp_path / "a/b/spec.yaml", ["train.seed=3"])
    assert spec.args == {"sizes": [3], "nested": {"a": 1, "b": 4}}
    train = spec.train
    assert (train.batch_size, train.seed, train.optimizer.name, train.optimizer.lr) == (16, 3, "sgd", 0.5)
    assert spec.validation.every is None and "extends" not in spec.stored()
    paths = [
        spec.task,
        spec.storage,
        *(one.source for one in spec.docker.mounts),
        spec.slurm.log_dir,
        train.init_from,
    ]
    assert paths == [
        f"{tmp_path}/{name}" for name in ("task.py:Demo", "out", "data", "more", "logs", "a/b/w.pt")
    ]
    assert locate_run(tmp_path / "a/b/spec.yaml", ["storage=here"])[0] == f"{tmp_path}/a/b/here/run"


def test_errors_name_the_file_and_the_line_that_gave_the_value(tmp_path):
    write(tmp_path, {"bases/base.yaml": SMALLEST + "  sead: 1\n  ema: 7\nenv: {A: 1, A: 2}"})
    assert refusal(
        tmp_path, "extends: bases/base.yaml\ntrain:\n  ema: 0.9\n  batch_size: 0"
    ).splitlines() == [
        "bases/base.yaml:6: train.sead: unknown key; did you mean 'seed'?",
        "bases/base.yaml:8: env.A: is given twice (first on line 8); keep one",
        "spec.yaml:4: train.batch_size (got 0): must be more than 0",
    ]


@pytest.mark.parametrize(
    ("base", "words"),
    [
        (
            "extends: spec.yaml",
            "base.yaml:1: extends: leads in a cycle: spec.yaml extends base.yaml extends spec",
        ),
        ("\nextends: bse.yaml", "base.yaml:2: extends: there is no file bse.yaml; did you mean 'base.yaml'?"),
        ("extends: {a: b}", "base.yaml:1: extends: must be the path of another spec"),
        ("extends: ${env:NOT_SET_AT_ALL}", "base.yaml:1: extends: NOT_SET_AT_ALL is not set"),
        ("a: [", "base.yaml:"),
    ],
)
def test_a_base_that_cannot_be_read_is_named(tmp_path, base, words):
    assert refusal(write(tmp_path, {"base.yaml": base}), "extends: base.yaml").startswith(words)


def test_bases_that_multiply_are_refused_quickly(tmp_path):
    write(
        tmp_path,
        {f"{n}.yaml": f"extends: [{n + 1}.yaml, {n + 1}.yaml]" for n in range(40)} | {"40.yaml": "a: 1"},
    )
    assert "more than 50 files" in refusal(tmp_path, "extends: 0.yaml")


def test_variables_are_read_as_if_typed_but_not_in_shell_lines(tmp_path, monkeypatch):
    for name, value in {"SCRATCH": "/scratch/a b", "N": "3", "EMPTY": "", "ODD": "x: [${env:N}"}.items():
        monkeypatch.setenv(name, value)
    text = SMALLEST + '  seed: ${env:N}\nstorage: ${env:SCRATCH}/runs\nsetup: ["echo ${env:N}"]\n'
    text += (
        'slurm: {setup: "${env:N}"}\nargs:\n  n: ${env:N}\n  text: "${env:N}"\n  empty: ${env:EMPTY,full}\n'
    )
    text += "  other: ${env:NOT_SET_AT_ALL, a,b}\n  kept: $${env:N}\n  odd: ${env:ODD}\n"
    spec = load_spec(spec_file(tmp_path, text), ["name=run-${env:N}"])
    assert (spec.run_url, spec.train.seed) == ("/scratch/a b/runs/run-3", 3)
    assert (spec.setup, spec.slurm.setup) == (("echo ${env:N}",), ("${env:N}",))
    assert spec.args == {
        "n": 3,
        "text": "3",
        "empty": "",
        "other": "a,b",
        "kept": "${env:N}",
        "odd": "x: [${env:N}",
    }


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (
            "  seed: ${env:NOT_SET_AT_ALL}",
            "spec.yaml:6: train.seed: NOT_SET_AT_ALL is not set; export it, or",
        ),
        ("storage: ${env:}/runs", "spec.yaml:6: storage: write ${env:NAME}"),
        ("args: {a: ${env:HOME}}", "put quotes around a value with ${env:NAME}"),
        ("args:\n  a: ${env:MY_TOKEN}", "spec.yaml:7: args.a: MY_TOKEN looks like a secret"),
        (
            'storage: ${env:HOOK}\nnotify: {webhook: "${env:HOOK}"}',
            "spec.yaml:6: storage: HOOK looks like a secret",
        ),
        ("notify: {webhook: hooks.example/unguessable}", "must be an http:// or https:// URL"),
    ],
)
def test_a_mistake_with_a_variable_is_one_error_that_shows_no_secret(tmp_path, monkeypatch, line, words):
    monkeypatch.setenv("MY_TOKEN", "unguessable")
    monkeypatch.setenv("HOOK", "http://127.0.0.1/unguessable")
    (error,) = refusal(tmp_path, SMALLEST + line).splitlines()
    assert words in error and "unguessable" not in error


def test_a_variable_that_is_missing_elsewhere_hides_no_run(tmp_path):
    assert (
        locate_run(spec_file(tmp_path, SMALLEST + "  seed: ${env:NOT_SET_AT_ALL}"))[0]
        == f"{tmp_path}/runs/run"
    )


def test_a_secrets_value_stays_one_under_any_name(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "unguessable")
    text = (
        SMALLEST
        + 'env: {HEADER: "Bearer ${env:MY_TOKEN}", PLAIN: 1}\nnotify: {webhook: "http://h/unguessable"}'
    )
    spec = load_spec(path := spec_file(tmp_path, text))
    assert spec.secrets() == {"HEADER": "Bearer unguessable", "LAUNCHER_WEBHOOK": "http://h/unguessable"}
    plain, secret = node_variables(spec)
    printed = invoke("validate", path, "--print").stdout
    assert "unguessable" not in json.dumps([spec.stored(), plain, repr(spec), printed])
    assert spec.secrets().items() <= secret.items()
    assert yaml.safe_load(printed)["env"]["PLAIN"] == "1"
    monkeypatch.delenv("MY_TOKEN")
    for name, value in spec.env.items():
        monkeypatch.setenv(name, value)
    assert secret_masker()("sent Bearer unguessable") == "sent ***"


@pytest.mark.parametrize(
    ("text", "is_left_out"),
    [
        ("env: {HF_TOKEN: hf_abc}", True),
        ("notify: {webhook: http://h/x}", True),
        ("extends: base.yaml\nargs: {a: 1}", True),
        ("env: {name: CartPole}\ntrain: {steps: 1}", False),
        ("extends: other\nrules: {}", False),
    ],
)
def test_a_base_with_a_secret_is_not_frozen_and_a_tasks_own_yaml_is(tmp_path, text, is_left_out):
    assert may_hold_secrets(tmp_path / "file.yaml", text.encode()) == is_left_out


def test_a_bare_variable_gets_a_warning_with_the_remedy(tmp_path):
    text = SMALLEST + 'storage: ${SCRATCH}/runs\nenv: {A: "${HOME}/a", B: 5$, MY_TOKEN: "${unguessable}"}'
    assert [
        line.partition("spec.yaml:")[2]
        for line in invoke("validate", spec_file(tmp_path, text)).stderr.splitlines()
    ] == [
        f"{place}: ${{{name}}} stays as it is written; for the variable's value, write ${{env:{name}}}"
        for place, name in (("6: storage", "SCRATCH"), ("7: env.A", "HOME"), ("7: env.MY_TOKEN", "NAME"))
    ]


def test_what_validate_prints_is_a_spec_with_the_same_settings(tmp_path):
    write(
        tmp_path, {"base.yaml": BASE, "task.py": TASK, "a/spec.yaml": "extends: ../base.yaml\nname: '1.10'"}
    )
    printed = invoke(
        "validate", tmp_path / "a/spec.yaml", "--print", "--set", "train.optimizer.lr=1e-5"
    ).stdout
    expected = load_spec(tmp_path / "a/spec.yaml", ["train.optimizer.lr=1e-5"])
    assert load_spec(spec_file(tmp_path, printed)).stored() == expected.stored()


def test_a_sweep_is_not_trained_as_one_run_by_torchrun(tmp_path):
    assert "is a sweep" in refusal(tmp_path, SMALLEST + "sweep: {grid: {train.seed: [1, 2]}}")
    with pytest.raises(ConfigError, match="extends: is only for"):
        config_from(yaml.safe_load(SMALLEST) | {"extends": "base.yaml"})


def test_null_takes_a_bases_value_away_but_is_a_value_in_args(tmp_path):
    write(tmp_path, {"base.yaml": SMALLEST + "  seed: 3\nenv: {A: 1, B: 2}\nargs: {x: 1}"})
    spec = load_spec(
        spec_file(tmp_path, "extends: base.yaml\ntrain: {seed: null}\nenv: {A: null}\nargs: {x: null}")
    )
    assert (spec.train.seed, spec.env, spec.args) == (0, {"B": "2"}, {"x": None})


def test_what_a_base_or_its_spec_hides_is_hidden_everywhere(tmp_path, monkeypatch):
    write(
        tmp_path,
        {
            "a.yaml": SMALLEST + "env: {LAUNCHER_HIDDEN: DSN, DSN: unguessable}",
            "b.yaml": "env: {LICENCE: unguessable}",
        },
    )
    path = spec_file(tmp_path, "extends: [a.yaml, b.yaml]\nenv: {LAUNCHER_HIDDEN: LICENCE}")
    assert (spec := load_spec(path)).secrets().keys() == {"DSN", "LICENCE"}
    assert b"unguessable" not in freeze(spec, tmp_path, nodes_see_workdir=False).archive
    monkeypatch.setenv("DSN", "unguessable")
    with pytest.raises(ConfigError, match="DSN looks like a secret"):
        load_spec(path, ["args.x=${env:DSN}"])
